"""What people would use in place of the kernels, in plain PyTorch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from soag_kernels import SecondOrderPool, SoAG
from soag_kernels.testing import reference_of

K_LIMIT = 2**22  # The most entries of K, width × channels², that `Algebra` builds.


class Algebra(SoAG):
    """The moments identity for unmasked images, in the input's type, with none of the library's care for digits."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        a, b, pixels = self.proj_a.weight.flatten(1), self.proj_b.weight.flatten(1), x.flatten(2)
        mean = pixels.mean(2)
        centred = pixels - mean[:, :, None]
        covariance = centred @ centred.mT / pixels.shape[2]
        # Both orders take the same multiply-adds. Their element-wise work is width × channels × (channels or batch).
        if a.numel() * self.channels <= K_LIMIT and self.channels <= len(x):
            second = F.linear(covariance.flatten(1), (a[:, :, None] * b[:, None, :]).flatten(1))
        else:
            second = (F.linear(covariance, b) * a.T).sum(1)
        z = second + F.linear(mean, a, self.proj_a.bias) * F.linear(mean, b, self.proj_b.bias)
        return x * self._factor(z).to(x.dtype)[:, :, None, None]


class PlainHead(SecondOrderPool):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._as_drawn(x, mask)


def plain(model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A copy in which every layer and head is the reference."""
    twin = reference_of(model, dtype)
    for module in twin.modules():
        if type(module) is SecondOrderPool:
            module.__class__ = PlainHead
    return twin
