"""The moments form's two passes over `x`.

`stats` is [batch, channels + 2, channels]. With `x' = x − shift`, its rows are the mean of `x' x'ᵀ`, then `drift`, the
mean of `x'`, then `shift`. So `μ = shift + drift` and `S = mean(x' x'ᵀ) − drift driftᵀ`, and the statistics of split
pixels simply add up.

`dstats` is [batch, rows, channels]: the symmetric `G`, twice the gradient of `S`, then rows that add up to `g`, the
gradient of `μ`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operands import precise
from . import tiles
from .blocks import add_row_sums, divide, dot, fp16_unit, load_matrix, load_vector, locate, span_of, store_dx
from .launch import image_sizes, launch
from .tiles import cdiv


def stats_shape(batch: int, channels: int) -> tuple[int, ...]:
    return batch, channels + 2, channels


@triton.jit
def load_drift(stats_ptr: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return load_vector(stats_ptr + CHANNELS * CHANNELS, channel, CHANNELS)


@triton.jit
def load_mean(stats_ptr: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    shift = load_vector(stats_ptr + (CHANNELS + 1) * CHANNELS, channel, CHANNELS)
    return shift.to(TYPE) + load_drift(stats_ptr, channel, CHANNELS).to(TYPE)


@triton.jit
def store_symmetric(
    pointer: tl.tensor, tile: tl.tensor, row: tl.tensor, column: tl.tensor, mirror: tl.tensor, CHANNELS: tl.constexpr
) -> None:
    """Store a tile of a symmetric matrix, and with `mirror` its image across the diagonal."""
    row, column = row[:, None].to(tl.int64), column[None, :].to(tl.int64)
    mask = (row < CHANNELS) & (column < CHANNELS)
    tl.store(pointer + row * CHANNELS + column, tile, mask=mask)
    if mirror:
        tl.store(pointer + column * CHANNELS + row, tile, mask=mask)


@triton.jit
def _sample_shift(
    x_ptr: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """For each channel, the one of 16 scattered pixels that is nearest their mean, so that no outlier is chosen."""
    # Golden-ratio steps do not line up with the image's rows, as equal steps would.
    position = ((tl.arange(1, 17) * 40503) % 65536).to(tl.int64) * pixels // 65536
    offsets, mask = locate(sample, position[None, :], channel[:, None], 0, pixels, CHANNELS, CHANNELS_LAST)
    values = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(PRECISE)
    distance = tl.abs(values - tl.sum(values, 1)[:, None] / 16)
    shift = tl.max(tl.where(distance > tl.min(distance, 1)[:, None], -float("inf"), values), 1)
    if x_ptr.dtype.element_ty != PRECISE:
        # Shifted values are rounded to 16 bits again. That is exact close to the shift, and elsewhere needs no shift.
        close = tl.abs(values - shift[:, None]) <= tl.abs(shift)[:, None] / 2
        shift = tl.where(tl.sum(close.to(tl.int32), 1) >= 14, shift, 0.0)
    return shift


@triton.jit
def _load_half_shifted(pointers: tl.tensor, mask: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """`(x − shift) / 2` in the type of `x`. The whole difference could overflow fp16."""
    x = tl.load(pointers, mask=mask, other=0.0)
    return tl.where(mask, x.to(shift.dtype) * 0.5 - shift[:, None] * 0.5, 0.0).to(x.dtype)


@triton.jit(do_not_specialize=["span"])
def _moments_kernel(
    x_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Each split's share of `stats`. A program owns one tile, on or above the diagonal, for one split."""
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    index, block = divide(tl.program_id(0), BLOCKS * BLOCKS)
    i, j = divide(block, BLOCKS)
    if i > j:
        return
    sample, first, end = span_of(index, pixels, span, BLOCK_P)
    row, column = i * BLOCK_C + tl.arange(0, BLOCK_C), j * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = tl.arange(0, BLOCK_P)[None, :]
    shift = _sample_shift(x_ptr, sample, row, pixels, CHANNELS, CHANNELS_LAST, PRECISE)
    if BLOCKS > 1:
        column_shift = _sample_shift(x_ptr, sample, column, pixels, CHANNELS, CHANNELS_LAST, PRECISE)

    products, sums = tl.zeros((BLOCK_C, BLOCK_C), PRECISE), tl.zeros((BLOCK_C, 16), PRECISE)
    for start in range(first, end, BLOCK_P):
        offsets, mask = locate(sample, start, row[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
        left = _load_half_shifted(x_ptr + offsets, mask, shift)
        right = left
        if BLOCKS > 1:
            offsets, mask = locate(sample, start, column[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            right = _load_half_shifted(x_ptr + offsets, mask, column_shift)
        products = dot(left, tl.trans(right), products, False)
        sums = add_row_sums(left, sums, False)

    stats_ptr += index.to(tl.int64) * (CHANNELS + 2) * CHANNELS
    share = 2 / tl.cast(pixels, PRECISE)
    store_symmetric(stats_ptr, products * (2 * share), row, column, i != j, CHANNELS)
    if i == j:
        tl.store(stats_ptr + CHANNELS * CHANNELS + row, tl.max(sums, 1) * share, mask=row < CHANNELS)
        tl.store(stats_ptr + (CHANNELS + 1) * CHANNELS + row, tl.where(first == 0, shift, 0.0), mask=row < CHANNELS)


def moments(x: Tensor) -> Tensor:
    batch, channels, pixels, channels_last = image_sizes(x)
    device = x.get_device()
    tile = tiles.choose_for_sum("moments", x.itemsize, channels, batch, pixels, device)
    blocks = cdiv(channels, tile.channels)
    splits, span = tiles.divide(batch * blocks * (blocks + 1) // 2, cdiv(pixels, tile.pixels), tile.pixels, device)
    shape = stats_shape(batch, channels)
    stats = x.new_empty(shape if splits == 1 else (batch, splits, *shape[1:]), dtype=precise(x.dtype))
    launch(_moments_kernel, batch * splits * blocks**2, tile, (x, stats), pixels, span, channels, channels_last)
    return stats if splits == 1 else stats.sum(1)


@triton.jit
def _load_split(
    dstats_ptr: tl.tensor, row: tl.tensor, inner: tl.tensor, unit: tl.tensor, CHANNELS: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """A tile of `G / unit` in the type of `x`, and what that rounding left over.

    16 bits alone are too few where `G` cancels a signal that the channels share.
    """
    tile = load_matrix(dstats_ptr, row[:, None], inner[None, :], CHANNELS, CHANNELS) * (1 / unit)[:, None]
    high = tile.to(TYPE)
    return high, (tile - high.to(tile.dtype)).to(TYPE)


@triton.jit(do_not_specialize=["span", "rows"])
def _moments_input_kernel(
    x_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    dstats_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """`dx = (G (x − μ) + g) / pixels + dy (1 + gate)`. A program owns some channels of one split."""
    TYPE: tl.constexpr = x_ptr.dtype.element_ty
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    sample, first, end = span_of(index, pixels, span, BLOCK_P)
    stats_ptr += sample * (CHANNELS + 2) * CHANNELS
    dstats_ptr += sample * rows * CHANNELS
    lane, pixel = tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_P)[None, :]
    row = block * BLOCK_C + lane

    unit = tl.full((BLOCK_C,), 1, PRECISE)
    if tl.float16 == TYPE:
        largest = tl.zeros((BLOCK_C,), PRECISE)
        for k in range(0, CHANNELS, BLOCK_C):
            tile = load_matrix(dstats_ptr, row[:, None], k + lane[None, :], CHANNELS, CHANNELS)
            largest = tl.maximum(largest, tl.max(tl.abs(tile), 1))
        unit = fp16_unit(largest / 16384)
    constant = tl.zeros((BLOCK_C,), PRECISE)
    for k in range(CHANNELS, rows, 16):
        constant += tl.sum(load_matrix(dstats_ptr, k + tl.arange(0, 16)[:, None], row[None, :], rows, CHANNELS), 0)
    if TYPE != PRECISE:
        # Centring a 16-bit `x` would round it. Subtract `G μ` instead, with `G` just as the dots see it.
        for k in range(0, CHANNELS, BLOCK_C):
            upper, lower = _load_split(dstats_ptr, row, k + lane, unit, CHANNELS, TYPE)
            rounded = upper.to(PRECISE) + lower.to(PRECISE)
            constant -= unit * tl.sum(rounded * load_mean(stats_ptr, k + lane, CHANNELS, PRECISE)[None, :], 1)
    if CHANNELS <= BLOCK_C:
        high, low = _load_split(dstats_ptr, row, lane, unit, CHANNELS, TYPE)
        mean = load_mean(stats_ptr, lane, CHANNELS, PRECISE)
    share = 1 / tl.cast(pixels, PRECISE)

    for start in range(first, end, BLOCK_P):
        dx, rest = tl.zeros((BLOCK_C, BLOCK_P), PRECISE), tl.zeros((BLOCK_C, BLOCK_P), PRECISE)
        for k in range(0, CHANNELS, BLOCK_C):
            if CHANNELS > BLOCK_C:
                high, low = _load_split(dstats_ptr, row, k + lane, unit, CHANNELS, TYPE)
                mean = load_mean(stats_ptr, k + lane, CHANNELS, PRECISE)
            offsets, mask = locate(sample, start, k + lane[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
            if TYPE == PRECISE:
                x -= mean[:, None]
            else:
                rest = dot(low, x, rest, False)
            dx = dot(high, x, dx, False)
        if TYPE != PRECISE:
            dx += rest
        dx = dx * (unit * share)[:, None] + (constant * share)[:, None]
        offsets, mask = locate(sample, start, row[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
        store_dx(dx_ptr, dy_ptr, gate_ptr, dx, offsets, mask, sample, row, CHANNELS, 1)


def moments_backward(x: Tensor, stats: Tensor, dstats: Tensor, dy: Tensor | None, gate: Tensor | None) -> Tensor:
    batch, channels, pixels, channels_last = image_sizes(x)
    tile = tiles.choose_for_image("moments_input", x.itemsize, channels, pixels, channels_last)
    programs = batch * cdiv(channels, tile.channels)
    splits, span = tiles.divide(programs, cdiv(pixels, tile.pixels), tile.pixels, x.get_device())
    dx = torch.empty_like(x)
    scalars = (pixels, span, dstats.shape[1], channels, channels_last)
    launch(_moments_input_kernel, programs * splits, tile, (x, stats, dstats, dy, gate, dx), *scalars)
    return dx
