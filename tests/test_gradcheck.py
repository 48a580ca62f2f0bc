"""The hand-written backward passes against finite differences."""

import pytest
import torch
from routes import KERNELS, over, sample
from torch import nn
from torch.autograd import gradcheck, gradgradcheck

from soag_kernels import FusedSoAG, routing

FP64 = [target for target in KERNELS if target.serves(torch.float64)]
gates = pytest.mark.parametrize(
    "gate", [{}, {"norm_layer": nn.LayerNorm}, {"act_layer": nn.Tanh}], ids=["stock", "after a norm", "as modules"]
)
BACKWARD_PASSES = {
    "moments": {"scale_backward", "contract_backward", "moments_backward"},
    "streamed": {"scale_backward", "stream_backward"},
}


def layer_as_function(channels_last, gate):
    layer = FusedSoAG(3, 5, rd_channels=4, dtype=torch.float64, **gate)
    names = [name for name, _ in layer.named_parameters()]
    x = sample((2, 3, 3, 2), torch.float64, channels_last=channels_last).requires_grad_()

    def call(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    return call, (x, *layer.parameters())


@over(FP64)
@gates
@pytest.mark.parametrize("channels_last", [False, True])
def test_gradcheck_passes_through_the_kernels(target, channels_last, gate, monkeypatch):
    backend, called = routing.kernels(target.backend), set()
    for name in BACKWARD_PASSES[target.form]:
        kernel = getattr(backend, name)
        monkeypatch.setattr(backend, name, lambda *args, name=name, kernel=kernel: called.add(name) or kernel(*args))
    with target.forced():
        assert gradcheck(*layer_as_function(channels_last, gate), fast_mode=target.interpreted, check_batched_grad=True)
    assert called == BACKWARD_PASSES[target.form]


@over(FP64)
@gates
def test_second_derivatives_are_right(target, gate):
    with target.forced():
        assert gradgradcheck(*layer_as_function(False, gate), fast_mode=target.interpreted)
