"""The streamed form on CPUs. The products are torch's, and the projections are kept: recomputing them is slower.

Both projections are one product with the stacked weights [A; B], which gives [U; V]. In backward, [U; V] ⊙ dz is
the gradient of [V; U], so it meets the weights stacked the other way, and the halves never have to change places.
"""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _C
from .backend import Weights, precise
from .passes import memory_format

# Without a backward pass, projections are made for as many samples at a time as fit in this many elements.
CHUNK_ELEMENTS = 2**21


@functools.cache
def product_type(dtype: torch.dtype) -> torch.dtype:
    """fp16 has too little range for `dz / pixels`, and bf16 products are slow without instructions for them."""
    native = torch.cpu._is_avx512_bf16_supported()
    return dtype if dtype == torch.bfloat16 and native else precise(dtype)


def as_image(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.flatten(2, -2).to(dtype)


def stack(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.cat((first.flatten(1), second.flatten(1))).to(dtype)[:, :, None, None]


def project(image: Tensor, stacked: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(image, stacked, bias).contiguous(memory_format=memory_format(image))


def stream(x: Tensor, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
    dtype, batch, width = product_type(x.dtype), x.shape[0], weights.weight_a.shape[0]
    stacked, bias = stack(weights.weight_a, weights.weight_b, dtype), None
    if weights.bias_a is not None or weights.bias_b is not None:
        bias = torch.cat([stacked.new_zeros(width) if b is None else b for b in weights[2:]]).to(dtype)
    z = x.new_empty((batch, width), dtype=precise(dtype))
    step = batch if keep else max(1, CHUNK_ELEMENTS // (2 * width * math.prod(x.shape[2:])))
    for start in range(0, batch, step):
        projections = project(as_image(x[start : start + step], dtype), stacked, bias)
        _C.pool_product(projections, z[start : start + step])
    size = projections.numel() // batch
    return z, projections.as_strided((batch, size), (size, 1)) if keep else None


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
    image = as_image(x, kept.dtype)
    (batch, _, rows, columns), width = image.shape, dz.shape[1]
    swapped = torch.empty(
        (batch, 2 * width, rows, columns), dtype=kept.dtype, device="cpu", memory_format=memory_format(image)
    )
    _C.scale(kept.as_strided(swapped.shape, swapped.stride()), dz.repeat(1, 2) / (rows * columns), 0.0, None, swapped)
    need_bias = need_weights and (weights.bias_a is not None or weights.bias_b is not None)
    stacked = stack(weights.weight_b, weights.weight_a, kept.dtype)
    dimage, dstacked, dbias = torch.ops.aten.convolution_backward(
        swapped,
        image,
        stacked,
        [2 * width],
        [1, 1],
        [0, 0],
        [1, 1],
        False,
        [0, 0],
        1,
        [need_input, need_weights, need_bias],
    )
    dx = grads = None
    if need_input:
        dx = dimage.to(x.dtype).contiguous(memory_format=memory_format(image)).as_strided(x.shape, x.stride())
        if dy is not None:
            _C.scale(dy, gate, 1.0, dx, dx)
    if need_weights:
        grads = weights.empty_like()
        for grad, both, start in zip(grads, (dstacked, dstacked, dbias, dbias), (width, 0, width, 0), strict=True):
            if grad is not None:
                grad.copy_(both[start : start + width].view_as(grad))
    return dx, grads
