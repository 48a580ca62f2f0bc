"""Every tuning constant, and how work is divided among programs."""

from functools import cache
from typing import NamedTuple

import torch


class Tile(NamedTuple):
    """A kernel's block sizes, 0 where it has none, then its warps and pipeline stages."""

    channels: int  # Hidden units in the gate's kernels.
    pixels: int  # Samples in the kernels that do not read `x`.
    width: int  # Hidden units in `fc2_scale`.
    warps: int
    stages: int
    entry: tuple[str, int, int] | None = None  # Its place in `TILES`.

    def blocks(self) -> dict[str, int]:
        channels, pixels, width = self[:3]
        return {"BLOCK_C": channels, "BLOCK_H": channels, "BLOCK_P": pixels, "BLOCK_S": pixels, "BLOCK_N": width}

    def half_the_pixels(self) -> "Tile":
        return self._replace(pixels=max(16, self.pixels // 2))


NARROW = 64  # Up to here one tile holds all channels, so projections never leave the registers.
WIDE = 2**31  # Any number of channels.

# (kernel, bytes an element) -> {most channels: Tile's fields}. `bench/tile_sweep.py` prints this table for a card.
# These tiles are sized from hardware limits, not timings: no spilled registers on sm_80 and sm_90, and at most the
# 101,376 bytes of shared memory that consumer cards allow. fp32 tiles are smaller as `tf32x3` holds operands twice.
TILES: dict[tuple[str, int], dict[int, tuple[int, ...]]] = {
    ("moments", 2): {
        16: (16, 128, 0, 2, 4),
        32: (32, 128, 0, 4, 3),
        64: (64, 64, 0, 4, 4),
        WIDE: (128, 16, 0, 8, 4),
    },
    ("moments", 4): {
        16: (16, 32, 0, 1, 4),
        32: (32, 32, 0, 1, 4),
        64: (64, 32, 0, 4, 4),
        WIDE: (64, 16, 0, 4, 4),
    },
    ("moments_contract", 2): {
        16: (16, 256, 128, 4, 3),
        32: (32, 128, 128, 4, 3),
        64: (64, 64, 32, 8, 2),
    },
    ("moments_contract", 4): {
        16: (16, 64, 128, 4, 4),
        32: (32, 64, 128, 4, 3),
        64: (64, 32, 32, 8, 2),
    },
    ("moments_input", 2): {
        16: (16, 256, 0, 4, 3),
        32: (32, 128, 0, 4, 3),
        64: (64, 32, 0, 4, 3),
        WIDE: (64, 128, 0, 8, 3),
    },
    ("moments_input", 4): {
        16: (16, 128, 0, 4, 3),
        32: (32, 64, 0, 4, 3),
        64: (64, 32, 0, 4, 3),
        WIDE: (64, 32, 0, 8, 2),
    },
    ("contract", 4): {
        16: (16, 0, 128, 4, 1),
        32: (32, 0, 128, 4, 1),
        WIDE: (32, 0, 64, 4, 3),
    },
    ("contract_stats", 4): {
        16: (16, 0, 32, 2, 4),
        32: (32, 0, 32, 4, 4),
        WIDE: (64, 0, 32, 4, 3),
    },
    ("contract_weights", 4): {
        16: (16, 32, 32, 4, 4),
        32: (32, 32, 64, 4, 4),
        64: (64, 32, 64, 8, 3),
        WIDE: (64, 32, 32, 8, 3),
    },
    ("stream", 2): {
        16: (16, 64, 64, 4, 3),
        32: (32, 64, 64, 4, 3),
        64: (64, 64, 64, 4, 3),
        WIDE: (64, 128, 64, 8, 3),
    },
    ("stream", 4): {
        16: (16, 32, 64, 4, 2),
        32: (32, 32, 64, 4, 2),
        64: (64, 32, 64, 8, 2),
        WIDE: (16, 32, 128, 8, 4),
    },
    ("stream_input", 2): {
        16: (16, 128, 64, 4, 3),
        32: (32, 128, 64, 4, 3),
        64: (64, 64, 64, 4, 3),
        WIDE: (128, 128, 32, 8, 4),
    },
    ("stream_input", 4): {
        16: (16, 64, 32, 4, 2),
        32: (32, 64, 32, 4, 2),
        64: (64, 64, 16, 4, 2),
        WIDE: (64, 64, 32, 4, 3),
    },
    ("stream_weights", 2): {
        16: (16, 64, 64, 4, 3),
        32: (32, 64, 64, 4, 3),
        64: (64, 64, 64, 4, 3),
        WIDE: (128, 32, 128, 8, 4),
    },
    ("stream_weights", 4): {
        16: (16, 32, 64, 4, 2),
        32: (32, 32, 64, 4, 2),
        64: (64, 16, 64, 4, 2),
        WIDE: (64, 32, 128, 8, 2),
    },
    ("fc1", 4): {
        WIDE: (64, 32, 64, 4, 2),
    },
    ("gate_backward", 4): {
        WIDE: (32, 64, 16, 4, 3),
    },
    ("fc2_scale", 2): {
        16: (16, 512, 256, 8, 1),
        32: (32, 256, 256, 8, 1),
        WIDE: (64, 64, 128, 8, 1),
    },
    ("fc2_scale", 4): {
        16: (16, 256, 256, 8, 1),
        32: (32, 128, 256, 8, 1),
        WIDE: (64, 64, 128, 8, 1),
    },
    ("scale", 2): {
        16: (16, 128, 0, 4, 1),
        32: (32, 64, 0, 4, 1),
        WIDE: (64, 32, 0, 4, 1),
    },
    ("scale", 4): {
        16: (16, 128, 0, 4, 1),
        32: (32, 64, 0, 4, 1),
        WIDE: (64, 32, 0, 4, 1),
    },
    ("scale_backward", 2): {
        8: (8, 512, 0, 4, 1),
        16: (16, 256, 0, 4, 1),
        32: (32, 128, 0, 4, 1),
        WIDE: (64, 64, 0, 4, 1),
    },
    ("scale_backward", 4): {
        8: (8, 512, 0, 8, 1),
        16: (16, 256, 0, 8, 1),
        32: (32, 128, 0, 8, 1),
        WIDE: (64, 64, 0, 8, 1),
    },
}

SUM_TILE = Tile(128, 32, 0, 4, 1)  # Entries by partial sums.
CENSUS_TILE = Tile(0, 64, 32, 4, 1)  # Rows of 16 pixels in a step, and the programs that share a long mask.
LAYER_NORM_TILE = Tile(0, 8, 0, 4, 1)
NORM_STEP = 64  # Entries of a line that a norm reads at a time.
SHORT_MASK = 2048  # Pixels up to which each program counts a mask itself, in two steps, and so saves a launch.
SMALL_SAMPLE = 2**15  # Elements that one program walks in 8 steps or so, which should cost about what a launch does.
SHORT_CONTRACTION = 1024  # The widest `z` that the program with a small sample's moments also contracts.
SMALL_IMAGE = 1024  # Pixels up to which sharing out channels is cheaper than a launch to add up split pixels.
LONGEST_SUM = 8192  # Pixels in one running fp32 sum. Tensor cores truncate, so their error grows with the length.
SHORTEST_SPAN = 4  # Tiles that a program needs to fill its pipeline.
WAVES = 4  # Programs for each multiprocessor, where there is enough work, to hide latency and even out the tail.


def cdiv(size: int, block: int) -> int:
    """`triton.cdiv` without its wrapper, which costs more than a launcher's other arithmetic together."""
    return -(-size // block)


@cache
def multiprocessors(device: int) -> int:
    """Of a CUDA device. Elsewhere an H100's, so that the interpreter divides work as that card does."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device >= 0 else 132


def sample_is_small(channels: int, pixels: int) -> bool:
    """Whether one program should take a whole sample, and go on to the next step without another launch."""
    return channels <= NARROW and max(channels, 16) * pixels <= SMALL_SAMPLE


def gate_is_small(batch: int, channels: int, width: int, hidden: int) -> bool:
    """Whether launches outweigh the gate's products. Past here cuBLAS has more to gain than its launches cost.

    Our kernels read the norm's lines once for each tile, and `fc2` once for each sample.
    """
    return batch <= 1024 and width <= 2048 and width * hidden <= 2**18 and channels * hidden <= 2**16


def choose(kernel: str, itemsize: int, channels: int) -> Tile:
    for most, tile in TILES[kernel, min(itemsize, 4)].items():
        if channels <= most:
            return Tile._make((*tile, (kernel, min(itemsize, 4), most)))
    raise ValueError(f"channels is {channels}, expected at most {WIDE}")


def choose_for_image(kernel: str, itemsize: int, channels: int, pixels: int, channels_last: bool) -> Tile:
    """A wide input takes half the pixels if they cover the image, or if unaligned loads need the registers."""
    tile = choose(kernel, itemsize, channels)
    unaligned = channels % 16 or (pixels % 16 and not channels_last)
    if channels > NARROW and (unaligned or 2 * pixels <= tile.pixels):
        return tile.half_the_pixels()
    return tile


def choose_for_sum(kernel: str, itemsize: int, channels: int, batch: int, pixels: int, processors: int) -> Tile:
    """For a sum over pixels: half the channels a program, when that fills the card and saves splitting the pixels."""
    tile = choose(kernel, itemsize, channels)
    if pixels <= SMALL_IMAGE and batch * cdiv(channels, tile.channels) < processors:
        return choose(kernel, itemsize, tile.channels // 2)
    return tile


def divide(programs: int, tiles: int, tile_pixels: int, processors: int) -> tuple[int, int]:
    """Split the `tiles` that each of `programs` would walk. Returns the number of splits, and the tiles in each."""
    to_fill = cdiv(processors, programs)
    to_saturate = min(cdiv(WAVES * processors, programs), tiles // SHORTEST_SPAN)
    span = max(1, min(tiles // max(to_fill, to_saturate), LONGEST_SUM // tile_pixels))
    return cdiv(tiles, span), span
