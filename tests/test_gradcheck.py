"""The hand-written backward passes against finite differences."""

import pytest
import torch
from dropin import BOTH, kernel_calls
from routes import KERNELS, over, random_mask, sample
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

from soag_kernels import FusedSoAG, SecondOrderPool

FP64 = [target for target in KERNELS if target.serves(torch.float64)]
LAYERS = {
    "stock": lambda **place: FusedSoAG(3, 5, rd_channels=4, **place),
    "batch norm": lambda **place: FusedSoAG(3, 5, norm_layer=nn.BatchNorm1d, gain=(0, 2), **place),
    "layer norm": lambda **place: FusedSoAG(3, 5, norm_layer=nn.LayerNorm, act_layer=nn.SiLU, **place),
    "as modules": lambda **place: FusedSoAG(3, 5, act_layer=nn.Tanh, **place),
    "head": lambda **place: SecondOrderPool(3, 5, **place),
}
layers = pytest.mark.parametrize("name", LAYERS)


def layer_as_function(name, masked_tokens):
    layer = LAYERS[name](dtype=torch.float64, channel_dim=-1 if masked_tokens else 1)
    names = [name for name, _ in layer.named_parameters()]
    x = sample((3, 5, 3) if masked_tokens else (3, 3, 3, 2), torch.float64).requires_grad_()
    mask = random_mask(x, -1) if masked_tokens else None

    def call(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), (x, mask))

    return call, (x, *layer.parameters())


@over(FP64)
@layers
@pytest.mark.parametrize("masked_tokens", [False, True])
def test_gradcheck_passes_through_the_kernels(target, masked_tokens, name):
    with target.forced(), kernel_calls() as seen:
        assert gradcheck(*layer_as_function(name, masked_tokens), fast_mode=target.interpreted, check_batched_grad=True)
    assert seen == BOTH


@over([target for target in FP64 if not target.interpreted])
@layers
def test_second_derivatives_are_right(target, name):
    """They are plain PyTorch's, whichever backend ran the forward pass."""
    with target.forced():
        assert gradgradcheck(*layer_as_function(name, target.form == "moments"), fast_mode=True)
