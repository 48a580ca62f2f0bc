"""The scale, `y = x * (1 + sigmoid(logits))`, and the gradient of its logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...operands import precise
from . import tiles
from .blocks import divide, load_vector, locate, span_of
from .launch import image_sizes, launch
from .tiles import cdiv

_ROWS = 16  # A contiguous input takes the tile for this many channels, which has long runs of pixels.


@triton.jit
def _scale_kernel(
    x_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    y_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    pixels: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """`gate = sigmoid(logits)`, [batch, channels], and `y = x (1 + gate)`. A program owns one tile of one sample."""
    index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    sample, start, _ = span_of(index, pixels, 1, BLOCK_P)
    channel = block * BLOCK_C + tl.arange(0, BLOCK_C)
    pixel = tl.arange(0, BLOCK_P)[None, :]
    offsets, mask = locate(sample, start, channel[:, None], pixel, pixels, CHANNELS, CHANNELS_LAST)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
    gate = tl.sigmoid(load_vector(logits_ptr + sample * CHANNELS, channel, CHANNELS).to(gate_ptr.dtype.element_ty))
    tl.store(y_ptr + offsets, x.to(gate.dtype) * (1 + gate)[:, None], mask=mask)
    if start == 0:
        tl.store(gate_ptr + sample * CHANNELS + channel, gate, mask=channel < CHANNELS)


def scale(x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    batch, channels, pixels, channels_last = image_sizes(x)
    tile = tiles.choose("scale", x.itemsize, channels if channels_last else _ROWS)
    y, gate = torch.empty_like(x), x.new_empty((batch, channels), dtype=precise(x.dtype))
    programs = batch * cdiv(pixels, tile.pixels) * cdiv(channels, tile.channels)
    launch(_scale_kernel, programs, tile, (x, logits, y, gate), pixels, channels, channels_last)
    return y, gate


@triton.jit(do_not_specialize=["span"])
def _scale_logits_kernel(
    x_ptr: tl.tensor,
    dy_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    dlogits_ptr: tl.tensor,
    pixels: tl.tensor,
    span: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """`dlogits = gate (1 − gate) Σ dy x`, [batch, splits, channels]. A program owns some channels of one split."""
    index, block = divide(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    sample, first, end = span_of(index, pixels, span, BLOCK_P)
    channel, pixel = block * BLOCK_C + tl.arange(0, BLOCK_C), tl.arange(0, BLOCK_P)
    gate = load_vector(gate_ptr + sample * CHANNELS, channel, CHANNELS)
    total = tl.zeros((BLOCK_C, BLOCK_P), gate.dtype)
    for start in range(first, end, BLOCK_P):
        offsets, mask = locate(sample, start, channel[:, None], pixel[None, :], pixels, CHANNELS, CHANNELS_LAST)
        x = tl.load(x_ptr + offsets, mask=mask, other=0.0)
        dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0)
        total += x.to(gate.dtype) * dy.to(gate.dtype)
    dlogits = gate * (1 - gate) * tl.sum(total, 1)
    tl.store(dlogits_ptr + index.to(tl.int64) * CHANNELS + channel, dlogits, mask=channel < CHANNELS)


def scale_backward(x: Tensor, dy: Tensor, gate: Tensor) -> Tensor:
    batch, channels, pixels, channels_last = image_sizes(x)
    device = x.get_device()
    rows = channels if channels_last else min(channels, _ROWS)
    tile = tiles.choose("scale_logits", x.itemsize, rows)
    blocks = cdiv(channels, tile.channels)
    tile = tiles.choose_for_sum("scale_logits", x.itemsize, tile.channels, batch * blocks, pixels, device)
    programs = batch * cdiv(channels, tile.channels)
    splits, span = tiles.divide(programs, cdiv(pixels, tile.pixels), tile.pixels, device)
    dlogits = gate.new_empty((batch, channels) if splits == 1 else (batch, splits, channels))
    tensors = (x, dy, gate, dlogits)
    launch(_scale_logits_kernel, programs * splits, tile, tensors, pixels, span, channels, channels_last)
    return dlogits if splits == 1 else dlogits.sum(1)
