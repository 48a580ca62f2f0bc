"""What the moments form loses beside plain PyTorch, where filters cancel a signal and tensor cores round."""

import math

import pytest
import torch
from routes import HAS_CUDA

pytest.importorskip("triton")

from triton_interpreter import tensor_cores, tf32

from soag_kernels.backends import triton as backend
from soag_kernels.operands import Image, Problem, Weights, problem_of
from soag_kernels.testing import relative_error

interpreted = pytest.mark.skipif(HAS_CUDA, reason="the interpreter emulates the rounding")
TYPES = {"tf32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def errors(rounding, ratio, form="moments", pixels=1024):
    """Ours and plain PyTorch's, in `z`, and the precisions of our dots."""
    dtype = TYPES.get(rounding, torch.float32)
    x = (torch.randn(2, 16, pixels) + ratio * torch.randn(2, 1, pixels)).to(dtype)
    a, b = (weight - weight.mean(1, keepdim=True) for weight in torch.randn(2, 32, 16) / 4)
    weights, want = Weights(a, b, None, None), ((a.double() @ x.double()) * (b.double() @ x.double())).mean(2)
    with tensor_cores() as precisions:
        ours, _ = backend.plan(problem_of(x, None, 1, weights, rounding, form)).pool(x, None, weights, False)

    def operand(tensor):
        return torch.from_numpy(tf32(tensor.numpy())) if rounding == "tf32" else tensor.to(dtype).float()

    u, v = ((operand(weight) @ operand(x)).to(dtype).float() for weight in (a, b))
    return relative_error(ours, want), relative_error((u * v).mean(2), want), precisions


@interpreted
@pytest.mark.parametrize(
    ("rounding", "ratio"), [(name, ratio) for name in TYPES for ratio in (3, 30)] + [("bfloat16", 1000)]
)
def test_plain_pytorch_loses_more_than_the_moments_form(rounding, ratio):
    ours, plain, precisions = errors(rounding, ratio)
    assert ours < plain
    assert precisions == {"tf32x3"}


@interpreted
@pytest.mark.parametrize("rounding", ["tf32", "float16"])
@pytest.mark.parametrize("ratio", [100, 1000])
def test_beside_eleven_bits_it_then_loses_under_three_times_as_much(rounding, ratio):
    ours, plain, _ = errors(rounding, ratio)
    assert ours < 3 * plain


@interpreted
@pytest.mark.parametrize(("rounding", "precision"), [("none", "tf32x3"), ("tf32", "tf32")])
def test_the_streamed_form_follows_the_problem_and_no_switch(monkeypatch, rounding, precision):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", rounding == "none")
    ours, plain, precisions = errors(rounding, 30, "streamed", pixels=64)
    assert precisions == {precision}
    assert ours <= (2e-5 if rounding == "none" else 2 * plain)


@pytest.mark.parametrize(
    ("dtype", "rounding", "allowed"),
    [(torch.float32, "none", False), (torch.float32, "tf32", True), (torch.bfloat16, "none", True)],
)
def test_the_moments_form_is_ruled_out_where_plain_pytorch_is_exact(dtype, rounding, allowed):
    problem = Problem(Image(128, 16, 1024, True, False), 512, dtype, torch.device("cuda"), rounding, "moments")
    moments, streamed = backend.costs(problem)
    assert moments < streamed if allowed else streamed < moments == math.inf
