"""The streamed form: `u = A x + a` and `v = B x + b` a tile at a time.

The backward of a narrow input recomputes them in registers. A wide input would recompute them for every tile of
channels, so its backward reads `uv`, [batch, pixels, 2, width] in the type of `x`. The forward keeps that where it is
no larger than `x`, and otherwise the backward writes it first.

In the backward, side 0 is `A`, whose gradients come from `dz v`, and side 1 is `B`, whose come from `dz u`.
"""

import torch
import triton
import triton.language as tl

from ...operands import Problem, precise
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
    row_sums,
    span_of,
    store_dx,
)
from .launch import Chain
from .masks import is_real, load_share, survey
from .sum_kernels import add_up, parts_of, plan_sum
from .tiles import NARROW, SUM_TILE, cdiv

SAVED = "uv"


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    (batch, channels, pixels, *_), width = problem.image, problem.width
    if channels > NARROW and 2 * width <= channels:
        return (batch, pixels, 2, width), problem.dtype
    return (0,), precise(problem.dtype) if problem.image.masked else problem.dtype


@triton.jit
def _locate_uv(
    sample: tl.tensor, start: tl.tensor, n: tl.tensor, pixel: tl.tensor, pixels: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Where `u[n, start + pixel]` is in `uv`. `v` is `width` further on."""
    offsets, inside = locate(sample, start, n, pixel, pixels, 2 * width, True)
    return offsets, inside & (n < width)


@triton.jit
def _load_other_bias(
    bias_a_ptr: tl.tensor, bias_b_ptr: tl.tensor, side: tl.tensor, n: tl.tensor, width: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    return tl.where(side == 0, load_bias(bias_b_ptr, n, width, PRECISE), load_bias(bias_a_ptr, n, width, PRECISE))


@triton.jit(do_not_specialize=["span"])
def _stream_kernel(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    census_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    z_ptr: tl.tensor,
    share_ptr: tl.tensor,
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
    """Any `z = share Σ u v`, [batch, splits, width], and any `uv`. A program owns some `n` of one split."""
    TYPE: tl.constexpr = x_ptr.dtype.element_ty
    PRECISE: tl.constexpr = tl.float64 if tl.float64 == TYPE else tl.float32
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
            offsets, inside = locate(sample, start, k + lane[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            x = tl.load(x_ptr + offsets, mask=inside, other=0.0)
            u, v = dot(a, x, u, TF32), dot(b, x, v, TF32)
        u, v = u + bias_a[:, None], v + bias_b[:, None]
        real = is_real(mask_ptr, sample, start, pixel, pixels)
        z += tl.sum(tl.where(real, u * v, 0.0), 1)
        if uv_ptr is not None:
            if mask_ptr is not None:
                u, v = tl.where(real, u, 0.0), tl.where(real, v, 0.0)
            offsets, inside = _locate_uv(sample, start, n[:, None], pixel, pixels, width)
            tl.store(uv_ptr + offsets, u, mask=inside)
            tl.store(uv_ptr + width + offsets, v, mask=inside)
    if z_ptr is not None:
        share = survey(mask_ptr, census_ptr, sample, pixels, PRECISE)[0]
        tl.store(z_ptr + index.to(tl.int64) * width + n, z * share, mask=n < width)
        if share_ptr is not None:
            tl.store(share_ptr + sample, share, mask=(block == 0) & (first == 0))


def plan_pool(chain: Chain, only_uv: bool = False) -> None:
    (batch, channels, pixels, channels_last, _), width = chain.problem.image, chain.problem.width
    tile = tiles.choose_for_image("stream", chain.problem.dtype.itemsize, channels, pixels, channels_last)
    programs = batch * cdiv(width, tile.width)
    splits, span = tiles.divide(programs, cdiv(pixels, tile.pixels), tile.pixels, chain.multiprocessors)
    if only_uv:
        return chain.add(_stream_kernel, programs * splits, tile, only_for=("dx", "dweight_a"), z=None, span=span)
    chain.add(_stream_kernel, programs * splits, tile, z=parts_of(chain, "z", splits, width), span=span)
    plan_sum(chain, "z", splits, width)


@triton.jit
def _stream_input_kernel(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    share_ptr: tl.tensor,
    uv_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    factor_ptr: tl.tensor,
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
    """`dx = (Aᵀ(dz v) + Bᵀ(dz u)) share + dy factor`. A program owns one tile, pixels by channels."""
    TYPE: tl.constexpr = x_ptr.dtype.element_ty
    PRECISE: tl.constexpr = dz_ptr.dtype.element_ty
    index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    sample, start, _ = span_of(index, pixels, 1, BLOCK_P)
    channel = block * BLOCK_C + tl.arange(0, BLOCK_C)
    lane, pixel = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_P)[:, None]
    offsets, inside = locate(sample, start, channel[None, :], pixel, pixels, CHANNELS, CHANNELS_LAST)
    dz_ptr += sample * width
    if uv_ptr is None:
        x = tl.load(x_ptr + offsets, mask=inside, other=0.0)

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
            weight = load_matrix(other_ptr, n[None, :], channel[:, None], width, CHANNELS).to(TYPE)
            other = dot(x, weight, tl.zeros((BLOCK_P, BLOCK_N), PRECISE), TF32)
            other += _load_other_bias(bias_a_ptr, bias_b_ptr, side, n, width, PRECISE)[None, :]
        else:
            uv_offsets, uv_inside = _locate_uv(sample, start, n[None, :], pixel, pixels, width)
            other = tl.load(uv_ptr + (1 - side) * width + uv_offsets, mask=uv_inside, other=0.0).to(PRECISE)
        gradient = (other * (load_vector(dz_ptr, n, width) * (1 / unit))[None, :]).to(TYPE)
        own = load_weight(tl.where(side == 0, weight_a_ptr, weight_b_ptr), n, channel, width, CHANNELS, TYPE)
        dx = dot(gradient, own, dx, TF32)
    dx *= unit * load_share(share_ptr, sample, pixels, PRECISE)
    real = None if mask_ptr is None else is_real(mask_ptr, sample, start, pixel, pixels)
    store_dx(dx_ptr, dy_ptr, factor_ptr, dx, offsets, inside, real, sample, channel, CHANNELS, 0)


@triton.jit(do_not_specialize=["batch", "span", "splits"])
def _stream_weights_kernel(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    share_ptr: tl.tensor,
    uv_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    dz_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    batch: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dA = Σ share (dz v) xᵀ` and `da = Σ share dz v`; `dB` and `db` likewise.

    `parts` is [2, splits, width × channels + width]. A program owns one tile of one side, for one split of all the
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
            dz = load_vector(dz_ptr + tl.cast(k, tl.int64) * width, n, width)
            largest = tl.maximum(largest, tl.abs(dz) * load_share(share_ptr, k, pixels, PRECISE))
        unit = fp16_unit(largest)

    dweight, dbias = tl.zeros((BLOCK_N, BLOCK_C), PRECISE), tl.zeros((BLOCK_N, 16), PRECISE)
    for step in range(first, end):
        sample, start = tl.cast(step // steps, tl.int64), tl.cast(step % steps, tl.int64) * BLOCK_P
        offsets, inside = locate(sample, start, channel[None, :], pixel[:, None], pixels, CHANNELS, CHANNELS_LAST)
        x = tl.load(x_ptr + offsets, mask=inside, other=0.0)
        if mask_ptr is not None:
            x = tl.where(is_real(mask_ptr, sample, start, pixel[:, None], pixels), x.to(PRECISE), 0.0).to(TYPE)
        if uv_ptr is None:
            other = dot(weight, tl.trans(x), tl.zeros((BLOCK_N, BLOCK_P), PRECISE), TF32)
            other = tl.where(is_real(mask_ptr, sample, start, pixel[None, :], pixels), other + bias[:, None], 0.0)
        else:
            uv_offsets, uv_inside = _locate_uv(sample, start, n[:, None], pixel[None, :], pixels, width)
            other = tl.load(uv_ptr + (1 - side) * width + uv_offsets, mask=uv_inside, other=0.0).to(PRECISE)
        dz = load_vector(dz_ptr + sample * width, n, width) * load_share(share_ptr, sample, pixels, PRECISE)
        gradient = (other * (dz * (1 / unit))[:, None]).to(TYPE)
        dweight = dot(gradient, x, dweight, TF32)
        dbias = add_row_sums(gradient, dbias, TF32)

    parts_ptr += (side * splits + split).to(tl.int64) * width * (CHANNELS + 1)
    pointers = parts_ptr + n[:, None].to(tl.int64) * CHANNELS + channel[None, :]
    tl.store(pointers, dweight * unit[:, None], mask=(n[:, None] < width) & (channel[None, :] < CHANNELS))
    tl.store(parts_ptr + tl.cast(width, tl.int64) * CHANNELS + n, row_sums(dbias) * unit, (n < width) & (block == 0))


@triton.jit(do_not_specialize=["splits"])
def _sum_weights_kernel(
    parts_ptr: tl.tensor,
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
    """Add up `parts` in a fixed order, into the four gradients. A program owns some entries of one side."""
    block, side = divide(tl.program_id(0), 2)
    entry = block.to(tl.int64) * BLOCK_C + tl.arange(0, BLOCK_C)
    total = add_up(parts_ptr + side.to(tl.int64) * splits * side_size, entry, splits, side_size, BLOCK_P)
    tl.store(tl.where(side == 0, dweight_a_ptr, dweight_b_ptr) + entry, total, mask=entry < matrix_size)
    is_bias = (entry >= matrix_size) & (entry < side_size)
    if dbias_a_ptr is not None:
        tl.store(dbias_a_ptr + (entry - matrix_size), total, mask=is_bias & (side == 0))
    if dbias_b_ptr is not None:
        tl.store(dbias_b_ptr + (entry - matrix_size), total, mask=is_bias & (side == 1))


def plan_pool_backward(chain: Chain) -> None:
    (batch, channels, pixels, channels_last, _), width = chain.problem.image, chain.problem.width
    sizes = chain.problem.dtype.itemsize, channels, pixels, channels_last
    if channels > NARROW and "uv" not in chain.buffers:
        chain.temporary("uv", batch, pixels, 2, width, dtype=chain.problem.dtype)
        plan_pool(chain, only_uv=True)

    tile = tiles.choose_for_image("stream_input", *sizes)
    if channels <= NARROW and batch * cdiv(pixels, tile.pixels) < chain.multiprocessors:
        tile = tile.half_the_pixels()
    programs = batch * cdiv(pixels, tile.pixels) * cdiv(channels, tile.channels)
    chain.add(_stream_input_kernel, programs, tile, only_for=("dx",))

    tile, needed = tiles.choose_for_image("stream_weights", *sizes), ("dweight_a",)
    programs, steps = 2 * cdiv(width, tile.width) * cdiv(channels, tile.channels), batch * cdiv(pixels, tile.pixels)
    splits, span = tiles.divide(programs, steps, min(pixels, tile.pixels), chain.multiprocessors)
    matrix, side = width * channels, width * (channels + 1)
    chain.temporary("parts", 2, splits, side)
    chain.add(_stream_weights_kernel, programs * splits, tile, needed, span=span, splits=splits)
    programs = 2 * cdiv(side, SUM_TILE.channels)
    chain.add(_sum_weights_kernel, programs, SUM_TILE, needed, splits=splits, matrix_size=matrix, side_size=side)
