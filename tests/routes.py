"""Every route that this machine can run, and the checks that hold a route to the reference."""

import importlib
import importlib.util
import itertools
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from soag_kernels import explain, second_order_pool, use_backend
from soag_kernels.testing import assert_accurate, reference_of, results

_C = importlib.import_module("soag_kernels._C") if importlib.util.find_spec("soag_kernels._C") else None
HAS_TRITON = importlib.util.find_spec("triton") is not None
HAS_CUDA = torch.cuda.is_available()
FORMS = ("moments", "streamed")
TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
needs_extension = pytest.mark.skipif(_C is None, reason="the C++ extension is not built")
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="needs a GPU")


@dataclass(frozen=True)
class Target:
    backend: str
    form: str
    device: str = "cpu"
    isa: str | None = None

    def __str__(self):
        return "-".join(filter(None, (self.backend, self.isa, self.form, self.device if self.device != "cpu" else "")))

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def serves(self, dtype):
        # The interpreter multiplies bf16 wrongly, so fp16 stands in for it there. On a GPU, fp64 has no kernel.
        return self.backend != "triton" or dtype != (torch.bfloat16 if self.interpreted else torch.float64)

    @contextmanager
    def forced(self):
        before = self.isa and _C.instruction_set()
        try:
            if self.isa:
                _C.set_instruction_set(self.isa)
            with use_backend(self.backend, self.form):
                yield
        finally:
            if before:
                _C.set_instruction_set(before)


DEVICE = "cuda" if HAS_CUDA else "cpu"
CPU = [Target("cpu", form, isa=isa) for isa in (_C.instruction_sets() if _C else ()) for form in FORMS]
TRITON = [Target("triton", form, DEVICE) for form in FORMS if HAS_TRITON]
PLAIN = [Target("reference", form, DEVICE) for form in FORMS]
ATEN = [Target("aten", form, DEVICE) for form in FORMS]
KERNELS = CPU[:2] + TRITON + ATEN  # Each backend and form once, with the best instruction set.
ALL = CPU + TRITON + ATEN + PLAIN


def case(target, *values):
    return pytest.param(target, *values, marks=[pytest.mark.gpu] * (target in TRITON or target.device == "cuda"))


def over(targets, types=None):
    """Parametrises a test over `target`, and with `types` over each `dtype` that the target serves."""
    if types is None:
        return pytest.mark.parametrize("target", [case(target) for target in targets], ids=str)
    cases = [case(target, dtype) for target in targets for dtype in types if target.serves(dtype)]
    return pytest.mark.parametrize(("target", "dtype"), cases, ids=lambda value: str(value).removeprefix("torch."))


def crossed(targets, types, cases):
    """Parametrises a test over `target`, `dtype`, `channels_last` and `case`.

    The interpreter is slow, so there each case takes both layouts, and the types take turns.
    """
    rows = []
    for target in targets:
        served = [dtype for dtype in types if target.serves(dtype)]
        for (index, value), channels_last in itertools.product(enumerate(cases), (False, True)):
            turn = [served[(2 * index + channels_last) % len(served)]]
            rows += [case(target, dtype, channels_last, value) for dtype in (turn if target.interpreted else served)]
    names = {True: "channels_last", False: "contiguous"}
    return pytest.mark.parametrize(
        ("target", "dtype", "channels_last", "case"),
        rows,
        ids=lambda value: names[value] if isinstance(value, bool) else str(value).removeprefix("torch."),
    )


def in_layout(x, channels_last):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()


def sample(shape, dtype=torch.float32, device="cpu", channels_last=False):
    """Like activations: channels that are correlated, and whose means are not zero."""
    x = torch.randn(shape) + 0.5 * torch.randn(shape[0], 1, *shape[2:]) + 0.3
    return in_layout(x.to(device, dtype), channels_last)


def zeroed(tensor, mask, channel_dim):
    return tensor if mask is None else tensor.where(mask.unsqueeze(channel_dim), 0)


def random_mask(x, channel_dim=1):
    """Padding in the first sample, holes in the second, nothing real in the third, and so on."""
    mask = torch.rand(x.select(channel_dim, 0).shape) < 0.7
    rows = mask.view(len(x), -1)
    rows[0::4], rows[2::4], rows[3::4] = torch.arange(rows.shape[1]) <= rows.shape[1] * 0.6, False, True
    return mask.to(x.device)


class Pool(nn.Module):
    """`second_order_pool` with its weights as parameters. A fresh gate would hide an error in `z`."""

    def __init__(self, channels, width, biases=(True, True), channel_dim=1):
        super().__init__()
        self.weight_a, self.weight_b = (nn.Parameter(torch.randn(width, channels) / channels**0.5) for _ in "ab")
        self.bias_a, self.bias_b = (nn.Parameter(torch.randn(width) / 2) if on else None for on in biases)
        self.channel_dim = channel_dim

    def forward(self, x, mask=None):
        weights = self.weight_a, self.weight_b, self.bias_a, self.bias_b
        return second_order_pool(x, *weights, mask=mask, channel_dim=self.channel_dim)

    def as_drawn(self, x, mask=None, project=nn.functional.linear):
        pixels = zeroed(x, mask, self.channel_dim).movedim(self.channel_dim, -1).flatten(1, -2)
        products = project(pixels, self.weight_a, self.bias_a) * project(pixels, self.weight_b, self.bias_b)
        if mask is None:
            return products.mean(1)
        real = mask.flatten(1)[:, :, None]
        return (products * real).mean(1) * (real.shape[1] / real.sum(1).clamp(min=1).double()).to(x.dtype)


def convolve(pixels, weight, bias):
    return nn.functional.conv2d(pixels.mT[..., None], weight[:, :, None, None], bias)[..., 0].mT


def check_pool(target, pool, x, dz=None, mask=None):
    if dz is None:
        dz = torch.randn(x.shape[0], pool.weight_a.shape[0]).to(x)

    def as_drawn(dtype):
        # This route is torch's convolution, whose bf16 weight gradient loses more than `linear`'s on AVX2.
        convolves = (target.backend, target.form, dtype) == ("reference", "streamed", torch.bfloat16)
        twin, project = reference_of(pool, dtype), convolve if convolves else nn.functional.linear
        return results(twin, x.to(dtype), dz, lambda x: twin.as_drawn(x, mask, project))

    with target.forced():
        got = results(pool, x, dz, lambda x: pool(x, mask))
    assert got["y"].dtype == (torch.float64 if x.dtype == torch.float64 else torch.float32)
    assert_accurate(got, as_drawn(torch.float64), x.dtype, lambda: as_drawn(x.dtype))
    return got


def check_layer(target, layer, x, dy=None, mask=None):
    """Also compares any running statistics after the call."""
    if dy is None:
        dy = torch.randn_like(x)

    def outcome(model, x):
        return results(model, x, dy, lambda x: model(x, mask)) | dict(model.named_buffers())

    exact, plain = reference_of(layer), reference_of(layer, x.dtype)
    with target.forced():
        assert explain(layer, x, mask)[:2] == (target.backend, target.form)
        got = outcome(layer, x)
    assert got["y"].dtype == got["dx"].dtype == x.dtype
    assert_accurate(got, outcome(exact, x.double()), x.dtype, lambda: outcome(plain, x))
    return got


def off_the_kink(layer):
    """Puts each ReLU's input far to one side of zero, where rounding alone would switch a gradient."""
    with torch.no_grad():
        layer.fc1.bias.copy_(6 - 12 * (torch.arange(layer.hidden) % 3 == 1))
        layer.fc2.weight /= 4
    return layer


def same_order(a, b):
    """Whether two tensors of one shape have the same strides, on the axes where strides matter."""
    return all(size == 1 or left == right for size, left, right in zip(a.shape, a.stride(), b.stride(), strict=True))
