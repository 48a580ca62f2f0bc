"""Picks the cheaper form from shapes, type and backend."""

from typing import NamedTuple

import torch

from .backend import Form


class Costs(NamedTuple):
    """The time of forward plus backward, in picoseconds for each unit of work. Only differences matter."""

    covariance: float  # Moments: batch × pixels × channels².
    contraction: float  # Moments: batch × width × channels².
    building_k: float  # Moments: width × channels².
    packing: float  # Moments: batch × channels².
    projection: float  # Streamed: batch × pixels × width × channels.
    product: float  # Streamed: batch × pixels × width.
    extra_traffic: float  # Streamed, beyond moments: batch × pixels × channels.
    extra_calls: float  # Streamed, beyond moments: once.


# Least squares over 600 random shapes near the crossover, on two Zen 5 cores.
CPU = Costs(7.8, 8.3, 71, 390, 33, 1390, 780, 5e7)
CPU_BF16 = Costs(4.0, 7.7, 81, 400, 19.4, 435, 260, 11e7)
PLAIN = Costs(3, 3, 0, 0, 3, 100, 0, -4e6)


def choose_form(backend: str, batch: int, channels: int, pixels: int, width: int, dtype: torch.dtype) -> Form:
    costs = PLAIN if backend == "reference" else CPU_BF16 if dtype == torch.bfloat16 else CPU
    covariance, contraction, building_k, packing, projection, product, extra_traffic, extra_calls = costs
    moments = channels * channels * (batch * (pixels * covariance + width * contraction + packing) + width * building_k)
    streamed = batch * pixels * (width * (channels * projection + product) + channels * extra_traffic) + extra_calls
    return "moments" if moments <= streamed else "streamed"
