"""The moments form's two passes over `x`. `contract_kernels.py` says what `stats` and `dstats` hold."""

import torch
import triton
import triton.language as tl

from ...operands import Problem, precise
from . import tiles
from .blocks import add_row_sums, divide, dot, fp16_unit, load_matrix, locate, row_sums, span_of, store_dx
from .contract_kernels import contract, load_mean, plan_contract, plan_contract_backward, store_symmetric
from .launch import Chain
from .masks import is_real, load_share, survey
from .sum_kernels import parts_of, plan_sum
from .tiles import cdiv

SAVED = "stats"


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    batch, channels, *_ = problem.image
    return (batch, channels + 2, channels), precise(problem.dtype)


@triton.jit
def _sample_shift(
    x_ptr: tl.tensor,
    sample: tl.tensor,
    channel: tl.tensor,
    position: tl.tensor,
    found: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PRECISE: tl.constexpr,
) -> tl.tensor:
    """For each channel, the one of the `found` pixels that is nearest their mean, so that no outlier is chosen."""
    offsets, inside = locate(sample, position[None, :], channel[:, None], 0, pixels, CHANNELS, CHANNELS_LAST)
    count, found = tl.sum(found.to(tl.int32), 0), found[None, :]
    values = tl.load(x_ptr + offsets, mask=inside & found, other=0.0).to(PRECISE)
    mean = tl.sum(values, 1) / tl.maximum(count, 1).to(PRECISE)
    distance = tl.where(found, tl.abs(values - mean[:, None]), float("inf"))
    shift = tl.max(tl.where(distance > tl.min(distance, 1)[:, None], -float("inf"), values), 1)
    if x_ptr.dtype.element_ty != PRECISE:
        # Shifted values are rounded to 16 bits again. That is exact close to the shift, and elsewhere needs no shift.
        close = tl.abs(values - shift[:, None]) <= tl.abs(shift)[:, None] / 2
        shift = tl.where(8 * tl.sum(close.to(tl.int32), 1) >= 7 * count, shift, 0.0)
    return shift


@triton.jit
def _load_half_shifted(pointers: tl.tensor, inside: tl.tensor, real: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """`(x − shift) / 2` in the type of `x`, at real pixels. The whole difference could overflow fp16."""
    x = tl.load(pointers, mask=inside, other=0.0)
    return tl.where(real, x.to(shift.dtype) * 0.5 - shift[:, None] * 0.5, 0.0).to(x.dtype)


@triton.jit(do_not_specialize=["span"])
def _moments_kernel(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    census_ptr: tl.tensor,
    weight_a_ptr: tl.tensor,
    weight_b_ptr: tl.tensor,
    bias_a_ptr: tl.tensor,
    bias_b_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    share_ptr: tl.tensor,
    z_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each split's part of `stats`. A program owns one tile, on or above the diagonal, for one split.

    Given `z`, it owns a whole sample, and goes on to contract it.
    """
    PRECISE: tl.constexpr = stats_ptr.dtype.element_ty
    BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    index, block = divide(tl.program_id(0), BLOCKS * BLOCKS)
    i, j = divide(block, BLOCKS)
    if i > j:
        return
    sample, first, end = span_of(index, pixels, span, BLOCK_P)
    row, column = i * BLOCK_C + tl.arange(0, BLOCK_C), j * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = tl.arange(0, BLOCK_P)[None, :]
    share, position, found = survey(mask_ptr, census_ptr, sample, pixels, PRECISE)
    shift = _sample_shift(x_ptr, sample, row, position, found, pixels, CHANNELS, CHANNELS_LAST, PRECISE)
    if BLOCKS > 1:
        column_shift = _sample_shift(x_ptr, sample, column, position, found, pixels, CHANNELS, CHANNELS_LAST, PRECISE)

    products, sums = tl.zeros((BLOCK_C, BLOCK_C), PRECISE), tl.zeros((BLOCK_C, 16), PRECISE)
    for start in range(first, end, BLOCK_P):
        real = is_real(mask_ptr, sample, start, pixel, pixels)
        offsets, inside = locate(sample, start, row[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
        left = _load_half_shifted(x_ptr + offsets, inside, real, shift)
        right = left
        if BLOCKS > 1:
            offsets, inside = locate(sample, start, column[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            right = _load_half_shifted(x_ptr + offsets, inside, real, column_shift)
        products = dot(left, tl.trans(right), products, False)
        sums = add_row_sums(left, sums, False)

    stats_ptr += index.to(tl.int64) * (CHANNELS + 2) * CHANNELS
    store_symmetric(stats_ptr, products * (4 * share), row, column, i != j, CHANNELS)
    if i == j:
        tl.store(stats_ptr + CHANNELS * CHANNELS + row, row_sums(sums) * (2 * share), mask=row < CHANNELS)
        tl.store(stats_ptr + (CHANNELS + 1) * CHANNELS + row, tl.where(first == 0, shift, 0.0), mask=row < CHANNELS)
    if share_ptr is not None:
        tl.store(share_ptr + sample, share, mask=(block == 0) & (first == 0))
    if z_ptr is not None:
        tl.debug_barrier()
        for k in tl.range(0, width, BLOCK_N, num_stages=1):
            contract(
                stats_ptr, share_ptr, weight_a_ptr, weight_b_ptr, bias_a_ptr, bias_b_ptr, z_ptr,
                sample, k + tl.arange(0, BLOCK_N), width, CHANNELS, BLOCK_C,
            )  # fmt: skip


def plan_pool(chain: Chain) -> None:
    (batch, channels, pixels, *_), itemsize = chain.problem.image, chain.problem.dtype.itemsize
    if tiles.sample_is_small(channels, pixels) and chain.problem.width <= tiles.SHORT_CONTRACTION:
        tile = tiles.choose("moments_contract", itemsize, channels)
        return chain.add(_moments_kernel, batch, tile, span=cdiv(pixels, tile.pixels))
    tile = tiles.choose_for_sum("moments", itemsize, channels, batch, pixels, chain.multiprocessors)
    blocks, size = cdiv(channels, tile.channels), (channels + 2) * channels
    programs = batch * blocks * (blocks + 1) // 2
    splits, span = tiles.divide(programs, cdiv(pixels, tile.pixels), tile.pixels, chain.multiprocessors)
    parts = parts_of(chain, "stats", splits, size)
    chain.add(_moments_kernel, batch * splits * blocks**2, tile, stats=parts, z=None, span=span)
    plan_sum(chain, "stats", splits, size)
    plan_contract(chain)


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
    mask_ptr: tl.tensor,
    share_ptr: tl.tensor,
    stats_ptr: tl.tensor,
    dstats_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    rows: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """`dx = (G (x − μ) + g) share + dy factor`. A program owns some channels of one split."""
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
    share = load_share(share_ptr, sample, pixels, PRECISE)

    for start in range(first, end, BLOCK_P):
        dx, rest = tl.zeros((BLOCK_C, BLOCK_P), PRECISE), tl.zeros((BLOCK_C, BLOCK_P), PRECISE)
        for k in range(0, CHANNELS, BLOCK_C):
            if CHANNELS > BLOCK_C:
                high, low = _load_split(dstats_ptr, row, k + lane, unit, CHANNELS, TYPE)
                mean = load_mean(stats_ptr, k + lane, CHANNELS, PRECISE)
            offsets, inside = locate(sample, start, k + lane[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            x = tl.load(x_ptr + offsets, mask=inside, other=0.0)
            if TYPE == PRECISE:
                x -= mean[:, None]
            else:
                rest = dot(low, x, rest, False)
            dx = dot(high, x, dx, False)
        if TYPE != PRECISE:
            dx += rest
        dx = dx * (unit * share)[:, None] + (constant * share)[:, None]
        offsets, inside = locate(sample, start, row[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
        real = None if mask_ptr is None else is_real(mask_ptr, sample, start, pixel, pixels)
        store_dx(dx_ptr, dy_ptr, factor_ptr, dx, offsets, inside, real, sample, row, CHANNELS, 1)


def plan_pool_backward(chain: Chain) -> None:
    (batch, channels, pixels, channels_last, masked), rows = chain.problem.image, plan_contract_backward(chain)
    tile = tiles.choose_for_image("moments_input", chain.problem.dtype.itemsize, channels, pixels, channels_last)
    if masked and tile.pixels > 64 and channels > tiles.NARROW:  # The mask needs the last registers of sm_80.
        tile = tile.half_the_pixels()
    programs = batch * cdiv(channels, tile.channels)
    splits, span = tiles.divide(programs, cdiv(pixels, tile.pixels), tile.pixels, chain.multiprocessors)
    chain.add(_moments_input_kernel, programs * splits, tile, only_for=("dx",), span=span, rows=rows)
