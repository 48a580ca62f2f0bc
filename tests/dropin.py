"""Does the same thing to a fused layer and to the reference, and compares everything that comes of it."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from routes import sample
from torch import nn

from soag_kernels import FusedSoAG, routing
from soag_kernels.testing import assert_accurate, reference_of

BOTH, FORWARD, NEITHER = {"forward", "backward"}, {"forward"}, set()
PASSES = {"moments": "forward", "stream": "forward", "contract_backward": "backward", "stream_backward": "backward"}
DEFAULTS = {"act_layer": nn.SiLU}  # No kink for rounding to fall either side of.
layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])


def small(channels=6, width=20, **options):
    return FusedSoAG(channels, width, **DEFAULTS | options)


def image(**options):
    return sample((3, 6, 5, 4), **options)


def large_enough_for_moments(**options):
    """A layer and an input for which the plan picks the moments form even in plain PyTorch."""
    return small(4, 128), sample((3, 4, 32, 32), **options)


@contextmanager
def kernel_calls(backend="cpu"):
    """Collects the directions in which the pool's kernels run."""
    kernels, seen = routing.kernels(backend), set()

    def spy(name, kernel):
        return lambda *arguments: seen.add(PASSES[name]) or kernel(*arguments)

    with ExitStack() as stack:
        for name in PASSES:
            stack.enter_context(mock.patch.object(kernels, name, spy(name, getattr(kernels, name))))
        yield seen


def upstream(y):
    """A random gradient that depends only on the shape."""
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu", dtype=torch.float32).to(y)


def outcome(action, model, x):
    """What `action(model, x)` returns, and every gradient after a backward pass from that."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = action(model, x)
    if isinstance(y, torch.Tensor) and y.requires_grad:
        y.backward(upstream(y))
    found = {"dx": x.grad} | {f"d{name}": parameter.grad for name, parameter in model.named_parameters()}
    found |= y if isinstance(y, dict) else {"y": y}
    return {name: value.detach() for name, value in found.items() if value is not None}


def call(model, x):
    return model(x)


def with_input_gradient(model, x):
    y = model(x)
    return {"y": y, "dx": torch.autograd.grad(y, x, y)[0]}


def check(action=call, model=None, x=None, *, kernels=BOTH, baseline=None, limit=None):
    """Holds `action` on the fused model to `baseline`, or else to `action`, on the reference in float64."""
    model, x = small() if model is None else model, image() if x is None else x
    want = outcome(baseline or action, reference_of(model), x.double())
    with kernel_calls("triton" if x.is_cuda or routing.forced.backend == "triton" else "cpu") as seen:
        got = outcome(action, model, x)
    assert seen == kernels
    assert got.keys() == want.keys()
    assert_accurate(got, want, limit or x.dtype)
    return got
