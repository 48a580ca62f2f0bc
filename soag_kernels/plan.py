"""Picks the cheaper form from shapes, type and backend."""

from typing import NamedTuple

import torch

from .backend import Form


class Costs(NamedTuple):
    """The time of forward plus backward for each unit of work, in picoseconds. Only ratios within a row matter."""

    # The moments form. Its contraction takes the cheaper of two ways.
    covariance: float  # batch × pixels × channels²
    packing: float  # batch × channels²
    through_s: float  # batch × width × channels²
    through_k: float  # batch × width × channels²
    building_k: float  # width × channels²
    # The streamed form. The last three are what it spends beyond the moments form.
    projection: float  # batch × pixels × width × channels
    product: float  # batch × pixels × width
    traffic: float  # batch × pixels × channels
    weights: float  # width × channels
    calls: float  # once


# Least squares over hundreds of random shapes near the crossover, on two Zen 5 cores.
CPU = Costs(9.0, 270, 29, 10.3, 120, 40, 1480, 1150, 1580, 5e7)
CPU_BF16 = Costs(6.6, 340, 20, 7.6, 65, 18, 260, 415, 0, 12e7)
# Fitted likewise, then shaded towards the streamed form, which is the reference's own and so never loses to it.
PLAIN = Costs(37, 1600, 60, 30, 6800, 30, 3000, 0, -6000, -4e8)


def triton_costs(batch: int, channels: int, pixels: int, width: int, dtype: torch.dtype) -> tuple[float, float]:
    """Both forms' tensor-core work on padded tiles, reasoned from the compiled kernels. Not yet timed on a GPU."""
    padded = 16 if channels <= 16 else 32 if channels <= 32 else -(-channels // 64) * 64
    half = dtype.itemsize == 2
    moments = padded * padded * (4 * width * (2 * batch + max(batch, 32)) + (3.5 if half else 8) * batch * pixels)
    products = 10 if channels <= 64 else 6 if 2 * width <= channels else 8
    return moments, (1 if half else 4) * batch * -(-pixels // 64) * 64 * width * (products * padded + 150) + 6e8


def fitted_costs(
    backend: str, batch: int, channels: int, pixels: int, width: int, dtype: torch.dtype
) -> tuple[float, float]:
    cost = PLAIN if backend == "reference" else CPU_BF16 if dtype == torch.bfloat16 else CPU
    contraction = min(batch * cost.through_s, batch * cost.through_k + cost.building_k)
    moments = channels * channels * (batch * (pixels * cost.covariance + cost.packing) + width * contraction)
    per_pixel = width * (channels * cost.projection + cost.product) + channels * cost.traffic
    streamed = batch * pixels * per_pixel + width * channels * cost.weights + cost.calls
    return moments, streamed


def choose_form(backend: str, batch: int, channels: int, pixels: int, width: int, dtype: torch.dtype) -> Form:
    moments, streamed = (
        triton_costs(batch, channels, pixels, width, dtype)
        if backend == "triton"
        else fitted_costs(backend, batch, channels, pixels, width, dtype)
    )
    return "moments" if moments <= streamed else "streamed"
