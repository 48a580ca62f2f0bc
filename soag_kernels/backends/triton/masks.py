"""What the kernels need of a mask: which pixels are real, how many, and where to find a few.

`x` is always loaded whole and cleaned afterwards. A load that waited for the mask could not be vectorised.
`share`, [batch], is 1 over a sample's real pixels, or 0 if it has none. The pool's forward pass saves it.
"""

import torch
import triton
import triton.language as tl

from .blocks import divide
from .launch import Chain
from .tiles import CENSUS_TILE, SHORT_MASK

_ROWS, _PARTS = tl.constexpr(CENSUS_TILE.pixels), tl.constexpr(CENSUS_TILE.width)
_NO_ROW = tl.constexpr(2**31 - 1)


@triton.jit
def is_real(mask_ptr: tl.tensor, sample: tl.tensor, start: tl.tensor, pixel: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    """Whether each `start + pixel` exists, and any mask is True there."""
    start = tl.cast(start, tl.int64)
    real = pixel < tl.minimum(pixels - start, 1 << 30).to(tl.int32)
    if mask_ptr is not None:
        real = tl.load(mask_ptr + (tl.cast(sample, tl.int64) * pixels + start) + pixel, mask=real, other=0) != 0
    return real


@triton.jit
def load_share(share_ptr: tl.tensor, sample: tl.tensor, pixels: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    return 1 / tl.cast(pixels, PRECISE) if share_ptr is None else tl.load(share_ptr + sample)


@triton.jit
def _scattered(size: tl.tensor) -> tl.tensor:
    """16 numbers below `size`. Golden-ratio steps do not line up with the image's rows, as equal steps would."""
    return ((tl.arange(1, 17) * 40503) % 65536).to(tl.int64) * size // 65536


@triton.jit
def _tally(mask_ptr: tl.tensor, sample: tl.tensor, first: tl.tensor, end: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    """Reads the mask as rows of 16. Gives each column's real pixels, and the least XOR of their rows with a target."""
    row, column = tl.arange(0, _ROWS)[:, None], tl.arange(0, 16)[None, :]
    target = _scattered(tl.cdiv(pixels, 16)).to(tl.int32)[None, :]
    counts, nearest = tl.zeros((_ROWS, 16), tl.int32), tl.full((_ROWS, 16), _NO_ROW, tl.int32)
    for start in range(first, end, _ROWS):
        real = is_real(mask_ptr, sample, tl.cast(start, tl.int64) * 16, row * 16 + column, pixels)
        counts += real.to(tl.int32)
        nearest = tl.minimum(nearest, tl.where(real, (start + row) ^ target, _NO_ROW))
    return tl.sum(counts, 0), tl.min(nearest, 0)


@triton.jit
def _census_kernel(mask_ptr: tl.tensor, census_ptr: tl.tensor, pixels: tl.tensor) -> None:
    """`_tally` of a long mask, [batch, parts, 2, 16]. A program owns one part of one sample."""
    sample, part = divide(tl.program_id(0), _PARTS)
    rows = tl.cast(tl.cdiv(pixels, 16), tl.int32)
    span = tl.cdiv(rows, _PARTS * _ROWS) * _ROWS
    counts, nearest = _tally(mask_ptr, sample, part * span, tl.minimum(part * span + span, rows), pixels)
    census_ptr += tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 16)
    tl.store(census_ptr, counts)
    tl.store(census_ptr + 16, nearest)


@triton.jit
def survey(
    mask_ptr: tl.tensor, census_ptr: tl.tensor, sample: tl.tensor, pixels: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """A sample's `share`, 16 scattered pixels, and which of those are real. Some are, if any pixel is."""
    if mask_ptr is None:
        share, position, found = 1 / tl.cast(pixels, PRECISE), _scattered(pixels), tl.full((16,), 1, tl.int1)
    else:
        rows = tl.cast(tl.cdiv(pixels, 16), tl.int32)
        if census_ptr is None:
            counts, nearest = _tally(mask_ptr, sample, 0, rows, pixels)
        else:
            parts = census_ptr + (sample * _PARTS + tl.arange(0, _PARTS)[:, None]) * 32 + tl.arange(0, 16)[None, :]
            counts, nearest = tl.sum(tl.load(parts), 0), tl.min(tl.load(parts + 16), 0)
        count, found = tl.sum(counts.to(tl.int64), 0), counts > 0
        share = tl.where(count > 0, 1 / tl.maximum(count, 1).to(PRECISE), 0.0)
        position = tl.where(found, (nearest.to(tl.int64) ^ _scattered(rows)) * 16 + tl.arange(0, 16), 0)
    return share, position, found


def plan_census(chain: Chain) -> None:
    """Each program surveys a short mask for itself. A long one is read once, in a launch of its own."""
    batch, _, pixels, _, masked = chain.problem.image
    if masked and pixels > SHORT_MASK:
        chain.temporary("census", batch, _PARTS.value, 2, 16, dtype=torch.int32)
        chain.add(_census_kernel, batch * _PARTS.value, CENSUS_TILE)
