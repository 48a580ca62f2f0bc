"""Does the same thing to a fused layer and to the reference, and compares everything that comes of it."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from routes import sample
from torch import nn

from soag_kernels import FusedSoAG, SecondOrderPool
from soag_kernels.engine import passes, route
from soag_kernels.testing import assert_accurate, reference_of

BOTH, FORWARD, NEITHER = {"forward", "backward"}, {"forward"}, set()
PASSES = {"pool": "forward", "layer": "forward", "pool_backward": "backward", "layer_backward": "backward"}
DEFAULTS = {}
layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])


def small(channels=6, width=20, **options):
    return FusedSoAG(channels, width, **DEFAULTS | options)


class Masked(nn.Module):
    """The layer and then the head, where a position is real if its first channel is above a threshold."""

    def __init__(self, channel_dim=1):
        super().__init__()
        self.layer = small(channel_dim=channel_dim, gain=(0, 2))
        self.head = SecondOrderPool(6, 10, norm_layer=None, channel_dim=channel_dim)

    def forward(self, x):
        mask = x.select(self.layer.channel_dim, 0) > -0.3
        return self.head(self.layer(x, mask), mask)


def image(**options):
    return sample((3, 6, 5, 4), **options)


def large_enough_for_moments(**options):
    """A layer and an input for which the plan picks the moments form even in plain PyTorch."""
    return small(4, 128), sample((3, 4, 32, 32), **options)


@contextmanager
def kernel_calls():
    """Collects the directions in which a backend's passes run. A backward pass needs its forward pass in here too."""
    seen, planned = set(), passes.planned

    class Spy:
        def __init__(self, *arguments):
            self.passes = planned(*arguments)
            self.problem = self.passes.problem

        def __getattr__(self, name):
            seen.update([PASSES[name]] if name in PASSES else [])
            return getattr(self.passes, name)

    with mock.patch.object(passes, "planned", Spy), mock.patch.object(route, "plans", {}):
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
    with kernel_calls() as seen:
        got = outcome(action, model, x)
    assert seen == kernels
    assert got.keys() == want.keys()
    assert_accurate(got, want, limit or x.dtype)
    return got
