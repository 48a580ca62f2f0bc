"""The scale, `y = x * factor`, and the gradient of `factor`. Each kernel can also run the gate's last layer.

Where one program takes a whole sample, it does both. Otherwise that layer is a launch of the same kernel with no `x`.
"""

from typing import Any

import triton
import triton.language as tl

from . import tiles
from .blocks import divide, load_vector, locate, span_of
from .gate_kernels import fc2, fc2_backward
from .launch import Chain
from .masks import is_real
from .sum_kernels import parts_of, plan_sum
from .tiles import cdiv

_ROWS = 16  # A contiguous input takes the tile for this many channels, which has long runs of pixels.
_NO_IMAGE: dict[str, Any] = {"x": None, "mask": None, "y": None, "dy": None, "pixels": 1, "span": 1}


@triton.jit(do_not_specialize=["span", "blocks"])
def _scale_kernel(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    bias1_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    bias2_ptr: tl.tensor,
    before_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    y_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    blocks: tl.tensor,
    hidden: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`y = x factor`. A program owns some channels of one split.

    Given `weight2`, there is one split, and it first makes `factor = low + (high − low) sigmoid(logits)` and `slope`.
    """
    PRECISE: tl.constexpr = factor_ptr.dtype.element_ty
    index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    sample, first, end = span_of(index, pixels, span, BLOCK_P)
    channel, pixel = block * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_P)[None, :]
    if weight2_ptr is None:
        factor = load_vector(factor_ptr + sample * CHANNELS, channel, CHANNELS)
    else:
        logits = fc2(
            terms_ptr, bias1_ptr, weight2_ptr, bias2_ptr, before_ptr,
            sample, channel, block == 0, blocks, hidden, CHANNELS, ACTIVATION, BLOCK_N,
        )  # fmt: skip
        rise = (tl.full((), high, PRECISE) - tl.full((), low, PRECISE)) * tl.sigmoid(logits)
        factor = tl.full((), low, PRECISE) + rise
        tl.store(factor_ptr + sample * CHANNELS + channel, factor, mask=channel < CHANNELS)
        tl.store(slope_ptr + sample * CHANNELS + channel, rise * tl.sigmoid(-logits), mask=channel < CHANNELS)
    if x_ptr is not None:
        for start in range(first, end, BLOCK_P):
            offsets, inside = locate(sample, start, channel[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(PRECISE)
            y = x * factor[:, None]
            if mask_ptr is not None:
                y = tl.where(is_real(mask_ptr, sample, start, pixel, pixels), y, x)
            tl.store(y_ptr + offsets, y, mask=inside)


def plan_scale(chain: Chain, terms: int = 0) -> None:
    """With the number of `terms` that `fc1` left, it makes `factor` too."""
    (batch, channels, pixels, channels_last, _), itemsize = chain.problem.image, chain.problem.dtype.itemsize
    if terms:
        tile = tiles.choose("fc2_scale", itemsize, channels)
        if tiles.sample_is_small(channels, pixels):
            return chain.add(_scale_kernel, batch, tile, span=cdiv(pixels, tile.pixels), blocks=terms)
        chain.add(_scale_kernel, batch * cdiv(channels, tile.channels), tile, blocks=terms, **_NO_IMAGE)
    tile = tiles.choose("scale", itemsize, channels if channels_last else _ROWS)
    programs = batch * cdiv(pixels, tile.pixels) * cdiv(channels, tile.channels)
    chain.add(_scale_kernel, programs, tile, weight2=None, span=1, blocks=0)


@triton.jit(do_not_specialize=["span"])
def _scale_backward_kernel(
    x_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    weight2_ptr: tl.tensor,
    before_ptr: tl.tensor,
    dfactor_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    dbefore_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    hidden: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`dfactor = Σ dy x`, [batch, splits, channels]. A program owns some channels of one split.

    Given `weight2`, it owns a whole sample, and goes on to `dlogits` and `dbefore`.
    """
    PRECISE: tl.constexpr = dfactor_ptr.dtype.element_ty
    if x_ptr is not None:
        index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
        sample, first, end = span_of(index, pixels, span, BLOCK_P)
        channel, pixel = block * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_P)[None, :]
        total = tl.zeros((BLOCK_C, BLOCK_P), PRECISE)
        for start in range(first, end, BLOCK_P):
            offsets, inside = locate(sample, start, channel[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
            x = tl.load(x_ptr + offsets, mask=inside, other=0.0).to(PRECISE)
            products = x * tl.load(dy_ptr + offsets, mask=inside, other=0.0).to(PRECISE)
            if mask_ptr is not None:
                products = tl.where(is_real(mask_ptr, sample, start, pixel, pixels), products, 0.0)
            total += products
        tl.store(dfactor_ptr + index.to(tl.int64) * CHANNELS + channel, tl.sum(total, 1), mask=channel < CHANNELS)
    if weight2_ptr is not None:
        tl.debug_barrier()
        fc2_backward(
            dfactor_ptr, slope_ptr, weight2_ptr, before_ptr, dlogits_ptr, dbefore_ptr,
            tl.program_id(0), hidden, CHANNELS, ACTIVATION, BLOCK_C, BLOCK_N,
        )  # fmt: skip


def plan_scale_backward(chain: Chain, through_fc2: bool = False) -> None:
    (batch, channels, pixels, channels_last, _), itemsize = chain.problem.image, chain.problem.dtype.itemsize
    whole = tiles.choose("fc2_scale", itemsize, channels)
    if through_fc2:
        for name, size in (("dfactor", channels), ("dlogits", channels), ("dbefore", chain.problem.hidden)):
            chain.temporary(name, batch, size)
        if tiles.sample_is_small(channels, pixels):
            return chain.add(_scale_backward_kernel, batch, whole, span=cdiv(pixels, whole.pixels))
    tile = tiles.choose("scale_backward", itemsize, channels if channels_last else min(channels, _ROWS))
    programs = batch * cdiv(channels, tile.channels)
    tile = tiles.choose_for_sum("scale_backward", itemsize, tile.channels, programs, pixels, chain.multiprocessors)
    programs = batch * cdiv(channels, tile.channels)
    splits, span = tiles.divide(programs, cdiv(pixels, tile.pixels), tile.pixels, chain.multiprocessors)
    parts = parts_of(chain, "dfactor", splits, channels)
    chain.add(_scale_backward_kernel, programs * splits, tile, weight2=None, dfactor=parts, span=span)
    plan_sum(chain, "dfactor", splits, channels)
    if through_fc2:
        chain.add(_scale_backward_kernel, batch, whole, **_NO_IMAGE)
