"""The streamed form on CPUs. The products are torch's, and the projections are kept: recomputing them is slower.

Pixel rows times the stacked weights [A; B] give both projections, [U V]. In backward,
[U V] ⊙ dz is the gradient of [V U], so it meets the weights stacked the other way, and the halves never change places.
"""

import functools
import math

import torch
from torch import Tensor

from ... import _C
from ...operands import Weights, empty_like, precise
from .products import linear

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


def project(rows: Tensor, matrices: list[Tensor], biases: list[Tensor | None]) -> Tensor:
    """[U V]. Joining either the weights or the results costs a copy, so it joins the smaller."""
    if rows.shape[0] < rows.shape[1]:
        return torch.cat([linear(rows, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)], 1)
    bias = torch.cat([rows.new_zeros(len(matrices[0])) if half is None else half for half in biases])
    return linear(rows, torch.cat(matrices), bias)


def stream(x: Tensor, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
    dtype, batch, width = product_type(x.dtype), x.shape[0], weights.weight_a.shape[0]
    matrices = [weight.flatten(1).to(dtype) for weight in weights[:2]]
    biases = [None if bias is None else bias.to(dtype) for bias in weights[2:]]
    z = x.new_empty((batch, width), dtype=precise(dtype))
    step = batch if keep else max(1, CHUNK_ELEMENTS // (2 * width * math.prod(x.shape[2:])))
    for samples, out in zip(x.split(step), z.split(step), strict=True) if step < batch else ((x, z),):
        projections = project(to_rows(samples, dtype), matrices, biases)
        _C.pool_product(as_samples(projections, out.shape[0]), out)
    return z, projections if keep else None


def input_gradient(x: Tensor, swapped: Tensor, weights: Weights) -> Tensor:
    b, a = (weight.flatten(1).to(swapped.dtype) for weight in (weights.weight_b, weights.weight_a))
    if swapped.shape[0] < x.shape[1] // 2:  # Splitting the gradients copies less than joining the weights.
        dv, du = (half.contiguous() for half in swapped.chunk(2, 1))
        rows = linear(dv, b.T).add_(linear(du, a.T)).to(x.dtype)
    else:
        rows = linear(swapped, torch.cat((b, a)).T).to(x.dtype)
    if not x.is_contiguous():
        return rows.as_strided(x.shape, x.stride())
    dx = torch.empty_like(x)
    _C.swap_layout(as_samples(rows, x.shape[0]), dx)
    return dx


def weight_gradients(x: Tensor, swapped: Tensor, weights: Weights) -> Weights:
    grads, rows = empty_like(weights), to_rows(x, swapped.dtype)
    products, sums = linear(swapped.T, rows.T).chunk(2), swapped.sum(0).chunk(2)
    for grad, value in zip(grads, (products[1], products[0], sums[1], sums[0]), strict=True):
        if grad is not None:
            grad.copy_(value.view_as(grad))
    return grads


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
    batch, swapped = dz.shape[0], torch.empty_like(kept)
    _C.scale(as_samples(kept, batch), torch.cat((dz, dz), 1).mul_(batch / kept.shape[0]), 0.0, None, swapped)
    dx = input_gradient(x, swapped, weights) if need_input else None
    if dx is not None and dy is not None:
        _C.scale(dy, gate, 1.0, dx, dx)
    return dx, weight_gradients(x, swapped, weights) if need_weights else None
