"""`fuse` and `unfuse`."""

import copy

import pytest
import torch
from dropin import BOTH, NEITHER, image, kernel_calls
from routes import needs_extension
from torch import nn

from soag_kernels import FusedSoAG, SoAG, fuse, unfuse

directions = pytest.mark.parametrize(("old", "convert", "new"), [(SoAG, fuse, FusedSoAG), (FusedSoAG, unfuse, SoAG)])


def network(kind):
    shared = kind(6, 20)
    return nn.Sequential(shared, nn.Sequential(nn.Conv2d(6, 6, 1), kind(6, 8, norm_layer=nn.LayerNorm)), shared)


@directions
def test_conversion_keeps_parameters_hooks_modes_and_sharing(old, convert, new):
    model, calls = network(old), []
    model[0].register_forward_hook(lambda *_: calls.append("layer"))
    model[0].proj_a.register_forward_hook(lambda *_: calls.append("projection"))
    model[1].eval()
    before = dict(model.named_parameters())

    assert convert(model) is model
    assert type(model[0]) is type(model[1][1]) is new and model[0] is model[2]
    assert model[0].training and not model[1][1].training
    assert [(name, id(value)) for name, value in model.named_parameters()] == [(n, id(v)) for n, v in before.items()]
    model(image())
    assert calls == ["projection", "layer"] * 2


@needs_extension
@directions
def test_an_optimiser_carries_on_across_a_conversion(old, convert, new):
    def train(model, midway):
        optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for step in range(4):
            optimiser.zero_grad()
            with kernel_calls() as seen:
                (midway(model) if step == 2 else model)(x).square().mean().backward()
            optimiser.step()
        return model.state_dict(), seen

    model, x = network(old).double(), image().double()
    want, _ = train(copy.deepcopy(model), lambda model: model)
    got, seen = train(model, convert)
    assert seen == (BOTH if new is FusedSoAG else NEITHER)
    torch.testing.assert_close(got, want, rtol=1e-10, atol=1e-12)


@directions
def test_a_lone_layer_is_converted_and_a_subclass_is_not(old, convert, new):
    subclass = type("Custom", (old,), {})
    assert type(convert(old(4))) is new
    assert type(convert(subclass(4))) is subclass
