"""The streamed form on CPUs. The products are torch's, and the projections are kept: recomputing them is slower.

Both projections are one product of pixel rows with the stacked weights [A; B], which gives [U V]. In backward,
[U V] ⊙ dz is the gradient of [V U], so it meets the weights stacked the other way, and the halves never change places.
"""

import functools
import math

import torch
from torch import Tensor

from . import _C
from .backend import Weights, precise
from .cpu_products import linear

# Without a backward pass, projections are made for as many samples at a time as fit in this many elements.
CHUNK_ELEMENTS = 2**21


@functools.cache
def product_type(dtype: torch.dtype) -> torch.dtype:
    """fp16 has too little range for `dz / pixels`, and bf16 products are slow without instructions for them."""
    return dtype if dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported() else precise(dtype)


def to_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch × pixels, channels]."""
    channels = x.shape[1]
    shape = x.numel() // channels, channels
    if not x.is_contiguous():
        return x.as_strided(shape, (channels, 1)).to(dtype)
    rows = x.new_empty(shape)
    _C.swap_layout(x, rows)
    return rows.to(dtype)


def as_samples(rows: Tensor, batch: int) -> Tensor:
    """A channels-last view of rows: [batch, channels, pixels]."""
    return rows.view(batch, -1, rows.shape[1]).mT


def stack(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.cat((first.flatten(1), second.flatten(1))).to(dtype)


def stream(x: Tensor, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
    dtype, batch, width = product_type(x.dtype), x.shape[0], weights.weight_a.shape[0]
    stacked, bias = stack(weights.weight_a, weights.weight_b, dtype), None
    if weights.bias_a is not None or weights.bias_b is not None:
        bias = torch.cat([stacked.new_zeros(width) if half is None else half for half in weights[2:]]).to(dtype)
    z = x.new_empty((batch, width), dtype=precise(dtype))
    step = batch if keep else max(1, CHUNK_ELEMENTS // (2 * width * math.prod(x.shape[2:])))
    for samples, out in zip(x.split(step), z.split(step), strict=True) if step < batch else ((x, z),):
        projections = linear(to_rows(samples, dtype), stacked, bias)
        _C.pool_product(as_samples(projections, out.shape[0]), out)
    return z, projections if keep else None


def stream_backward(
    x: Tensor,
    kept: Tensor,
    weights: Weights,
    dz: Tensor,
    dy: Tensor | None,
    gate: Tensor | None,
    need_input: bool,
    need_weights: bool,
) -> tuple[Tensor | None, Weights | None]:
    batch, width = dz.shape
    swapped, dx, grads = torch.empty_like(kept), None, None
    _C.scale(as_samples(kept, batch), torch.cat((dz, dz), 1).mul_(batch / kept.shape[0]), 0.0, None, swapped)
    if need_input:
        rows = linear(swapped, stack(weights.weight_b, weights.weight_a, kept.dtype).T).to(x.dtype)
        if x.is_contiguous():
            dx = torch.empty_like(x)
            _C.swap_layout(as_samples(rows, batch), dx)
        else:
            dx = rows.as_strided(x.shape, x.stride())
        if dy is not None:
            _C.scale(dy, gate, 1.0, dx, dx)
    if need_weights:
        grads = weights.empty_like()
        stacked = linear(swapped.T, to_rows(x, kept.dtype).T)
        grads.weight_b.view(width, -1).copy_(stacked[:width])
        grads.weight_a.view(width, -1).copy_(stacked[width:])
        for grad, half in ((grads.bias_b, swapped[:, :width]), (grads.bias_a, swapped[:, width:])):
            if grad is not None:
                grad.copy_(half.sum(0))
    return dx, grads
