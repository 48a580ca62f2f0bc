"""The cost model of the backends whose times have been fitted."""

import math
from typing import NamedTuple

import torch

from ..operands import Problem
from ..torch_internals import has_fp64, products_round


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

    def of(self, problem: Problem) -> tuple[float, float]:
        (batch, channels, pixels, *_), width = problem.image, problem.width
        contraction = min(batch * self.through_s, batch * self.through_k + self.building_k)
        moments = channels * channels * (batch * (pixels * self.covariance + self.packing) + width * contraction)
        per_pixel = width * (channels * self.projection + self.product) + channels * self.traffic
        return moments, batch * pixels * per_pixel + width * channels * self.weights + self.calls


# Fitted on two Zen 5 cores, then shaded towards the streamed form, which does the reference's own work.
IN_TORCH = Costs(37, 1600, 60, 30, 6800, 30, 3000, 0, -6000, -4e8)
FP64_STATISTICS, HALF_PRODUCTS = 2.0, 0.35  # The time of each form in that type, over its time in fp32.


def in_torch(problem: Problem) -> tuple[float, float]:
    """Both forms in torch's operators: the aten backend, and plain PyTorch."""
    moments, streamed = IN_TORCH.of(problem)
    if problem.exact or products_round(problem.device):
        # The statistics need more digits than the input has, and than a rounded product keeps.
        moments *= FP64_STATISTICS if problem.dtype != torch.float64 and has_fp64(problem.device) else math.inf
    return moments, streamed * (HALF_PRODUCTS if problem.product_type.itemsize == 2 else 1)
