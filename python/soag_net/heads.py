"""What a network can put between its last stage and its classifier, in place of the average over pixels."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from soag_kernels import SecondOrderPool


class FirstOrderPool(SecondOrderPool):
    """A control: the head without the covariance term, so z = (A μ + a) ⊙ (B μ + b). Its parameters are the same."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]  # It takes no mask.
        return self.norm(product_of_means(self.proj_a, self.proj_b, x))


def product_of_means(proj_a: nn.Conv2d, proj_b: nn.Conv2d, x: Tensor) -> Tensor:
    """In the parameters' type under autocast, as the kernels' `z` is, so that only the covariance differs."""
    with torch.autocast(x.device.type, enabled=False):
        mean = x.mean((2, 3), keepdim=True, dtype=proj_a.weight.dtype)
        return (proj_a(mean) * proj_b(mean)).flatten(1)


class RootNorm(nn.BatchNorm1d):
    """BatchNorm after the signed square root of bilinear pooling, softened so that its gradient at zero is finite."""

    def forward(self, z: Tensor) -> Tensor:
        return super().forward(z * (z.abs() + 1e-2).rsqrt())


def conv_head(channels: int, width: int, norm_layer: object = None) -> nn.Module:
    """A control: the usual way to widen a classifier's input. It has its own norm, before the ReLU."""
    conv = nn.Conv2d(channels, width, 1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())


HEADS: dict[str, Callable[..., nn.Module]] = {
    "second-order": SecondOrderPool,
    "first-order": FirstOrderPool,
    "conv": conv_head,
}


def build_head(name: str, channels: int, width: int, norm_layer: type[nn.Module] | None) -> nn.Module:
    """Its norm starts with the length of `channels` unit features. At that of `width`, SGD's first steps overshoot."""
    head = HEADS[name](channels, width, norm_layer=norm_layer)
    for module in head.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.LayerNorm) and module.weight is not None:
            nn.init.constant_(module.weight, (channels / width) ** 0.5)
    return head
