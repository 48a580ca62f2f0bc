"""The pooling head."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .base import build
from .functional import second_order_pool


class SecondOrderPool(nn.Module):
    """Replaces global average pooling before a classifier: `norm(mean over pixels of proj_a(x) * proj_b(x))`."""

    def __init__(
        self,
        channels: int,
        width: int = 512,
        *,
        bias: bool = True,
        norm_layer: Callable[[int], nn.Module] | None = nn.BatchNorm1d,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.proj_a = nn.Conv2d(channels, width, 1, bias=bias, **place)
        self.proj_b = nn.Conv2d(channels, width, 1, bias=bias, **place)
        self.norm = nn.Identity() if norm_layer is None else build("norm_layer", norm_layer, place, width)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.proj_a, self.proj_b
        return self.norm(second_order_pool(x, a.weight, b.weight, a.bias, b.bias))
