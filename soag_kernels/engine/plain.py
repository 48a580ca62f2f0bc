"""The pool and the scale in plain, differentiable PyTorch: the reference's parts, for calls that reach no backend.

TorchScript compiles `picture`, `mean_product` and `scaled`. `torch.fx` keeps them whole: a recorded mask may be None.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backends import algebra
from ..backends.gate import cast
from ..operands import Form, Weights, autocast_enabled, precise
from ..torch_internals import has_fp64


def autocast_off(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocast_enabled(x) else nullcontext()


def picture(x: Tensor, mask: Tensor | None, channel_dim: int) -> Tensor:
    """`x` as a `Conv2d` takes it, with zeros where it is masked. A clip's frames go one above the other."""
    if mask is not None:
        x = torch.where(mask.unsqueeze(channel_dim), x, 0.0)
    if channel_dim != 1:
        x = x.movedim(-1, 1)
    return x.transpose(1, 2).unsqueeze(1).permute(0, 3, 1, 2) if x.dim() == 3 else x.flatten(2, -2)


def mean_product(u: Tensor, v: Tensor, mask: Tensor | None, widen: bool) -> Tensor:
    """`z` from both projections of a `picture`. fp16 has too little range for their product, unless we `widen` it."""
    product = (u.float() if widen and u.dtype == torch.float16 else u) * v
    if mask is None:
        return product.mean((2, 3))
    real = mask.flatten(1).unsqueeze(1)
    total = torch.where(real, product.flatten(2), 0.0).sum(2, dtype=torch.promote_types(product.dtype, torch.float32))
    return (total / real.sum(2).clamp(min=1)).to(product.dtype)


def scaled(x: Tensor, factor: Tensor, mask: Tensor | None, channel_dim: int) -> Tensor:
    """`x` times `factor`, [batch, channels], where it is not masked."""
    ones = [1] * (x.dim() - 2)
    factor = factor.to(x.dtype).unflatten(1, [-1] + ones if channel_dim == 1 else ones + [-1])  # noqa: RUF005
    if mask is None:
        return x * factor
    # Masking the factor, and not the product, keeps the layout of `x`, and keeps its NaNs out of the factor's gradient.
    return x * torch.where(mask.unsqueeze(channel_dim), factor, 1.0)


def project(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    filters = weight.flatten(1)[:, :, None, None].to(image.dtype)
    return F.conv2d(image, filters, None if bias is None else bias.to(image.dtype))


@torch.fx.wrap
def pool_streamed(x: Tensor, mask: Tensor | None, channel_dim: int, *weights: Any) -> Tensor:
    image = picture(x, mask, channel_dim)
    z = mean_product(project(image, *weights[::2]), project(image, *weights[1::2]), mask, True)
    return z.to(torch.promote_types(z.dtype, torch.float32))


def pool(x: Tensor, mask: Tensor | None, channel_dim: int, weights: Weights, form: Form) -> Tensor:
    if form == "streamed":
        return pool_streamed(x, mask, channel_dim, *weights)
    dtype = torch.float64 if has_fp64(x.device) else torch.float32
    real = None if mask is None else mask.flatten(1)[:, None]
    with nullcontext() if dtype == torch.float64 else autocast_off(x):
        mean, covariance = algebra.statistics(x.movedim(channel_dim, 1).flatten(2).to(dtype), real)
        return algebra.contract(mean, covariance, cast(weights, dtype), real).to(precise(x.dtype))
