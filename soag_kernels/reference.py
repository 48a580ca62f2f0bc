"""The reference layer, which the kernels are held to."""

import torch
from torch import Tensor

from .base import SoAGBase
from .engine.plain import mean_product, picture, scaled
from .operands import is_recorded

# `torch.fx` keeps a function whole only in the modules that ask it to.
torch.fx.wrap("picture")
torch.fx.wrap("mean_product")
torch.fx.wrap("scaled")


class SoAG(SoAGBase):
    """Second-order attention guidance, in plain PyTorch as the paper draws it.

    Chen, Wang, Sun, Liu, Zhang and Zhang, "Second-order Attention Guided Convolutional Activations for Visual
    Recognition", ICPR 2020.
    """

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a block with this bare condition)
            if not is_recorded(x):
                self._check(x, mask)
        return self._as_drawn(x, mask)

    def _as_drawn(self, x: Tensor, mask: Tensor | None) -> Tensor:
        image = picture(x, mask, self.channel_dim)
        z = mean_product(self.proj_a(image), self.proj_b(image), mask, False)
        return scaled(x, self._factor(z), mask, self.channel_dim)
