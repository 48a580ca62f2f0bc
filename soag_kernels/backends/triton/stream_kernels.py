"""The streamed form: `u = A x + a` and `v = B x + b` a tile at a time.

The backward of a narrow input recomputes them in registers. A wide input would recompute them for every tile of
channels, so its backward reads `uv`, [batch, pixels, 2, width] in the type of `x`. The forward keeps that where it is
no larger than `x`, and otherwise the backward writes it first.

In the backward, side 0 is `A`, whose gradients come from `dz v`, and side 1 is `B`, whose come from `dz u`.
"""

from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operands import Weights, empty_like, precise
from . import tiles
from .blocks import (
    add_row_sums,
    divide,
    dot,
    fp16_unit,
    load_bias,
    load_matrix,
    load_vector,
    load_weight,
    locate,
    span_of,
    store_dx,
)
from .launch import image_sizes, launch
from .tiles import NARROW, SUM_TILE, cdiv


def _keeps(channels: int, width: int) -> bool:
    return channels > NARROW and 2 * width <= channels


def kept_shape(x: Tensor, width: int) -> tuple[int, ...]:
    return (x.shape[0], prod(x.shape[2:]), 2, width) if _keeps(x.shape[1], width) else (0,)


def _allows_tf32(x: Tensor) -> bool:
    return x.dtype == torch.float32 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _rounded(weights: Weights, dtype: torch.dtype) -> Weights:
    """Cast the matrices once, for kernels that read them again and again."""
    weight_a, weight_b, bias_a, bias_b = weights
    return weights if weight_a.dtype == dtype else Weights(weight_a.to(dtype), weight_b.to(dtype), bias_a, bias_b)


@triton.jit
def _locate_uv(
    sample: tl.tensor, start: tl.tensor, n: tl.tensor, pixel: tl.tensor, pixels: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Where `u[n, start + pixel]` is in `uv`. `v` is `width` further on."""
    offsets, mask = locate(sample, start, n, pixel, pixels, 2 * width, True)
    return offsets, mask & (n < width)


@triton.jit
def _load_other_bias(
    bias_a_ptr: tl.tensor, bias_b_ptr: tl.tensor, side: tl.tensor, n: tl.tensor, width: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    return tl.where(side == 0, load_bias(bias_b_ptr, n, width, PRECISE), load_bias(bias_a_ptr, n, width, PRECISE))


@triton.jit(do_not_specialize=["span"])
def _stream_kernel(
    x_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    z_ptr: tl.tensor,
    uv_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`z = Σ (A x + a)(B x + b) / pixels`, [batch, splits, width]. A program owns some `n` of one split."""
    TYPE: tl.constexpr = x_ptr.dtype.element_ty
    PRECISE: tl.constexpr = z_ptr.dtype.element_ty
    index, block = divide(tl.program_id(0), tl.cdiv(width, BLOCK_N))
    sample, first, end = span_of(index, pixels, span, BLOCK_P)
    n = block * BLOCK_N + tl.arange(0, BLOCK_N)
    lane, pixel = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_P)[None, :]
    bias_a, bias_b = load_bias(bias_a_ptr, n, width, PRECISE), load_bias(bias_b_ptr, n, width, PRECISE)
    if CHANNELS <= BLOCK_C:
        a = load_weight(weight_a_ptr, n, lane, width, CHANNELS, TYPE)
        b = load_weight(weight_b_ptr, n, lane, width, CHANNELS, TYPE)

    z = tl.zeros((BLOCK_N,), PRECISE)
    for start in range(first, end, BLOCK_P):
        u, v = tl.zeros((BLOCK_N, BLOCK_P), PRECISE), tl.zeros((BLOCK_N, BLOCK_P), PRECISE)
        for k in range(0, CHANNELS, BLOCK_C):
            if CHANNELS > BLOCK_C:
                a = load_weight(weight_a_ptr, n, k + lane, width, CHANNELS, TYPE)
                b = load_weight(weight_b_ptr, n, k + lane, width, CHANNELS, TYPE)
            offsets, mask = locate(sample, start, k + lane[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
            u, v = dot(a, x, u, TF32), dot(b, x, v, TF32)
        u, v = u + bias_a[:, None], v + bias_b[:, None]
        z += tl.sum(tl.where(pixel < (end - start).to(tl.int32), u * v, 0.0), 1)
        if uv_ptr is not None:
            offsets, mask = _locate_uv(sample, start, n[:, None], pixel, pixels, width)
            tl.store(uv_ptr + offsets, u, mask=mask)
            tl.store(uv_ptr + width + offsets, v, mask=mask)
    tl.store(z_ptr + index.to(tl.int64) * width + n, z / tl.cast(pixels, PRECISE), mask=n < width)


def _launch_stream(x: Tensor, weights: Weights, uv: Tensor | None) -> Tensor:
    """`z`, or its shares [batch, splits, width] if the pixels were split."""
    batch, channels, pixels, channels_last = image_sizes(x)
    width = weights.weight_a.shape[0]
    tile = tiles.choose_for_image("stream", x.itemsize, channels, pixels, channels_last)
    programs = batch * cdiv(width, tile.width)
    splits, span = tiles.divide(programs, cdiv(pixels, tile.pixels), tile.pixels, x.get_device())
    z = x.new_empty((batch, width) if splits == 1 else (batch, splits, width), dtype=precise(x.dtype))
    scalars = (pixels, span, width, channels, channels_last, _allows_tf32(x))
    launch(_stream_kernel, programs * splits, tile, (x, *weights, z, uv), *scalars)
    return z


def stream(x: Tensor, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
    channels, width = x.shape[1], weights.weight_a.shape[0]
    kept = x.new_empty(kept_shape(x, width)) if keep else None
    if channels > NARROW:
        weights = _rounded(weights, x.dtype)
    z = _launch_stream(x, weights, kept if _keeps(channels, width) else None)
    return z if z.dim() == 2 else z.sum(1), kept


@triton.jit
def _stream_input_kernel(
    x_ptr: tl.tensor,
    uv_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dx = (Aᵀ(dz v) + Bᵀ(dz u)) / pixels + dy (1 + gate)`. A program owns one tile, pixels by channels."""
    TYPE: tl.constexpr = x_ptr.dtype.element_ty
    PRECISE: tl.constexpr = dz_ptr.dtype.element_ty
    index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    sample, start, _ = span_of(index, pixels, 1, BLOCK_P)
    channel = block * BLOCK_C + tl.arange(0, BLOCK_C)
    lane, pixel = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_P)[:, None]
    offsets, mask = locate(sample, start, channel[None, :], pixel, pixels, CHANNELS, CHANNELS_LAST)
    dz_ptr += sample * width
    if uv_ptr is None:
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0)

    unit = tl.full((), 1, PRECISE)
    if tl.float16 == TYPE:
        largest = tl.zeros((BLOCK_N,), PRECISE)
        for k in range(0, width, BLOCK_N):
            largest = tl.maximum(largest, tl.abs(load_vector(dz_ptr, k + lane, width)))
        unit = fp16_unit(tl.max(largest))

    dx = tl.zeros((BLOCK_P, BLOCK_C), PRECISE)
    for step in range(2 * tl.cdiv(width, BLOCK_N)):
        side, n = step % 2, step // 2 * BLOCK_N + lane
        if uv_ptr is None:
            other_ptr = tl.where(side == 0, weight_b_ptr, weight_a_ptr)
            weight = load_matrix(other_ptr, n[None, :], channel[:, None], width, CHANNELS)
            other = dot(x, weight, tl.zeros((BLOCK_P, BLOCK_N), PRECISE), TF32)
            other += _load_other_bias(bias_a_ptr, bias_b_ptr, side, n, width, PRECISE)[None, :]
        else:
            uv_offsets, uv_mask = _locate_uv(sample, start, n[None, :], pixel, pixels, width)
            other = tl.load(uv_ptr + (1 - side) * width + uv_offsets, mask=uv_mask, other=0.0).to(PRECISE)
        gradient = (other * (load_vector(dz_ptr, n, width) * (1 / unit))[None, :]).to(TYPE)
        own = load_weight(tl.where(side == 0, weight_a_ptr, weight_b_ptr), n, channel, width, CHANNELS, TYPE)
        dx = dot(gradient, own, dx, TF32)
    dx *= unit / tl.cast(pixels, PRECISE)
    store_dx(dx_ptr, dy_ptr, gate_ptr, dx, offsets, mask, sample, channel, CHANNELS, 0)


@triton.jit(do_not_specialize=["batch", "span"])
def _stream_weights_kernel(
    x_ptr: tl.tensor,
    uv_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    batch: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dA = Σ (dz v) xᵀ / pixels` and `da = Σ dz v / pixels`; `dB` and `db` likewise.

    `shares` is [splits, 2, width × channels + width]. A program owns one tile of one side, for one split of all the
    samples' pixel tiles.
    """
    TYPE: tl.constexpr = x_ptr.dtype.element_ty
    PRECISE: tl.constexpr = dz_ptr.dtype.element_ty
    index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    index, width_block = divide(index, tl.cdiv(width, BLOCK_N))
    split, side = divide(index, 2)
    n, channel = width_block * BLOCK_N + tl.arange(0, BLOCK_N), block * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = tl.arange(0, BLOCK_P)
    steps = tl.cast(tl.cdiv(pixels, BLOCK_P), tl.int32)
    first = split * span
    end = tl.minimum(first + span, batch * steps)
    if uv_ptr is None:
        weight = load_weight(tl.where(side == 0, weight_b_ptr, weight_a_ptr), n, channel, width, CHANNELS, TYPE)
        bias = _load_other_bias(bias_a_ptr, bias_b_ptr, side, n, width, PRECISE)

    unit = tl.full((BLOCK_N,), 1, PRECISE)
    if tl.float16 == TYPE:
        largest = tl.zeros((BLOCK_N,), PRECISE)
        for k in range(first // steps, tl.cdiv(end, steps)):
            largest = tl.maximum(largest, tl.abs(load_vector(dz_ptr + tl.cast(k, tl.int64) * width, n, width)))
        unit = fp16_unit(largest)

    dweight, dbias = tl.zeros((BLOCK_N, BLOCK_C), PRECISE), tl.zeros((BLOCK_N, 16), PRECISE)
    for step in range(first, end):
        sample, start = tl.cast(step // steps, tl.int64), tl.cast(step % steps, tl.int64) * BLOCK_P
        offsets, mask = locate(sample, start, channel[None, :], pixel[:, None], pixels, CHANNELS, CHANNELS_LAST)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
        uv_offsets, uv_mask = _locate_uv(sample, start, n[:, None], pixel[None, :], pixels, width)
        if uv_ptr is None:
            other = dot(weight, tl.trans(x), tl.zeros((BLOCK_N, BLOCK_P), PRECISE), TF32)
            other = tl.where(uv_mask, other + bias[:, None], 0.0)
        else:
            other = tl.load(uv_ptr + (1 - side) * width + uv_offsets, mask=uv_mask, other=0.0).to(PRECISE)
        gradient = (other * (load_vector(dz_ptr + sample * width, n, width) * (1 / unit))[:, None]).to(TYPE)
        dweight = dot(gradient, x, dweight, TF32)
        dbias = add_row_sums(gradient, dbias, TF32)

    unit /= tl.cast(pixels, PRECISE)
    shares_ptr += index.to(tl.int64) * width * (CHANNELS + 1)
    pointers = shares_ptr + n[:, None].to(tl.int64) * CHANNELS + channel[None, :]
    tl.store(pointers, dweight * unit[:, None], mask=(n[:, None] < width) & (channel[None, :] < CHANNELS))
    tl.store(shares_ptr + tl.cast(width, tl.int64) * CHANNELS + n, tl.max(dbias, 1) * unit, (n < width) & (block == 0))


@triton.jit(do_not_specialize=["splits"])
def _sum_shares_kernel(
    shares_ptr: tl.tensor,
    dweight_a_ptr: tl.tensor,
    dweight_b_ptr: tl.tensor,
    dbias_a_ptr: tl.tensor,
    dbias_b_ptr: tl.tensor,
    splits: tl.tensor,
    matrix_size: tl.tensor,
    side_size: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Add up `shares` in a fixed order, into the four gradients. A program owns some entries of one side."""
    block, side = divide(tl.program_id(0), 2)
    entry = block.to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)
    totals = tl.zeros((BLOCK_P, BLOCK_C), shares_ptr.dtype.element_ty)
    for start in range(0, splits, BLOCK_P):
        row = 2 * (start + tl.arange(0, BLOCK_P)) + side
        totals += load_matrix(shares_ptr, row[:, None], entry[None, :], 2 * splits, side_size)
    total = tl.sum(totals, 0)
    tl.store(tl.where(side == 0, dweight_a_ptr, dweight_b_ptr) + entry, total, mask=entry < matrix_size)
    is_bias = (entry >= matrix_size) & (entry < side_size)
    if dbias_a_ptr is not None:
        tl.store(dbias_a_ptr + (entry - matrix_size), total, mask=is_bias & (side == 0))
    if dbias_b_ptr is not None:
        tl.store(dbias_b_ptr + (entry - matrix_size), total, mask=is_bias & (side == 1))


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
    batch, channels, pixels, channels_last = image_sizes(x)
    width = dz.shape[1]
    rounded = _rounded(weights, x.dtype)
    uv = kept if _keeps(channels, width) else None
    if uv is None and channels > NARROW:
        uv = x.new_empty((batch, pixels, 2, width))
        _launch_stream(x, rounded, uv)
    inputs, layout = (x, uv, *rounded, dz), (width, channels, channels_last, _allows_tf32(x))

    dx = gradients = None
    if need_input:
        tile = tiles.choose_for_image("stream_input", x.itemsize, channels, pixels, channels_last)
        if channels <= NARROW and batch * cdiv(pixels, tile.pixels) < tiles.multiprocessors(x.get_device()):
            tile = tile.half_the_pixels()
        dx = torch.empty_like(x)
        programs = batch * cdiv(pixels, tile.pixels) * cdiv(channels, tile.channels)
        launch(_stream_input_kernel, programs, tile, (*inputs, dy, gate, dx), pixels, *layout)
    if need_weights:
        tile = tiles.choose_for_image("stream_weights", x.itemsize, channels, pixels, channels_last)
        programs = 2 * cdiv(width, tile.width) * cdiv(channels, tile.channels)
        steps = batch * cdiv(pixels, tile.pixels)
        splits, span = tiles.divide(programs, steps, min(pixels, tile.pixels), x.get_device())
        side_size = width * (channels + 1)
        shares, gradients = dz.new_empty((splits, 2, side_size)), empty_like(weights)
        launch(_stream_weights_kernel, programs * splits, tile, (*inputs, shares), batch, pixels, span, *layout)
        programs = 2 * cdiv(side_size, SUM_TILE.channels)
        launch(_sum_shares_kernel, programs, SUM_TILE, (shares, *gradients), splits, width * channels, side_size)
    return dx, gradients
