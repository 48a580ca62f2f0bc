"""The reference layer, which the kernels are held to."""

import torch
from torch import Tensor

from .base import SoAGBase
from .checks import check_input, is_recorded


@torch.fx.wrap
def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """[batch, channels] values, shaped to broadcast against `x`."""
    return values.unflatten(1, [-1] + [1] * (x.dim() - 2))


class SoAG(SoAGBase):
    """Second-order attention guidance, in plain PyTorch as the paper draws it.

    Chen, Wang, Sun, Liu, Zhang and Zhang, "Second-order Attention Guided Convolutional Activations for Visual
    Recognition", ICPR 2020.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a block with this bare condition)
            if not is_recorded(x):
                check_input(x, self.channels)
        return self._as_drawn(x)

    def _as_drawn(self, x: Tensor) -> Tensor:
        image = x.flatten(2, -2)  # A clip's frames, one above the other.
        z = (self.proj_a(image) * self.proj_b(image)).mean((2, 3))
        gate = torch.sigmoid(self.fc2(self.act(self.fc1(self.norm(z)))))
        return x + per_channel(gate.to(x.dtype), x) * x
