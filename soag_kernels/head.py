"""The pooling head."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from . import children
from .base import PoolBase
from .engine import autograd, route
from .engine.plain import autocast_off, mean_product, picture
from .operands import autocast_enabled, is_recorded

# `torch.fx` keeps a function whole only in the modules that ask it to.
torch.fx.wrap("picture")
torch.fx.wrap("mean_product")


class SecondOrderPool(PoolBase):
    """Replaces global average pooling before a classifier: `norm(mean over positions of proj_a(x) * proj_b(x))`.

    It takes what `FusedSoAG` takes, and returns [batch, width] in the type of `x`, or under autocast in its own.
    """

    def __init__(
        self,
        channels: int,
        width: int = 512,
        *,
        bias: bool = True,
        norm_layer: Callable[[int], nn.Module] | None = nn.BatchNorm1d,
        channel_dim: int = 1,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, width, bias, norm_layer, channel_dim, {"device": device, "dtype": dtype})

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._as_drawn(x, mask)
        else:  # TorchScript compiles only the branch above.
            weights = children.read(self, False)[0]
            plan = route.choose(x, mask, self.channel_dim, weights)
            if is_recorded(x):
                return self._as_drawn(x, mask)
            z, dtype = autograd.pool_of(self, plan, x, mask, weights)
            if not autocast_enabled(z):
                return self.norm(z.to(dtype))
            with autocast_off(z):
                return self.norm(z.to(next(self.parameters()).dtype))

    def _as_drawn(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        image = picture(x, mask, self.channel_dim)
        u = self.proj_a(image)
        return self.norm(mean_product(u, self.proj_b(image), mask, True).to(u.dtype))
