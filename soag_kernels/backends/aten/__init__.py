"""The passes in torch's operators, for every device that has no kernels of ours. Fits `protocol.Backend`."""

import math

import torch

from ...torch_internals import products_round
from .. import protocol
from ..costs import Costs
from ..protocol import Problem
from .moments import Moments, has_fp64, statistics_type
from .streamed import Streamed, product_type

# Fitted on two Zen 5 cores, then shaded towards the streamed form, which does the reference's own work.
FP32 = Costs(37, 1600, 60, 30, 6800, 30, 3000, 0, -6000, -4e8)
FP64_STATISTICS, HALF_PRODUCTS = 2.0, 0.35  # The time of each form in that type, over its time in fp32.


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def costs(problem: Problem) -> tuple[float, float]:
    moments, streamed = FP32.of(problem)
    if problem.exact or products_round(problem.device):
        # The statistics need more digits than the input has, and than a rounded product keeps.
        moments *= FP64_STATISTICS if problem.dtype != torch.float64 and has_fp64(problem.device) else math.inf
    return moments, streamed * (HALF_PRODUCTS if product_type(problem).itemsize == 2 else 1)


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    batch, channels, pixels, *_ = problem.image
    if problem.form == "moments":
        return (batch, channels + 1, channels), statistics_type(problem)
    return (batch, 2 * problem.width * pixels), product_type(problem)


def plan(problem: Problem) -> protocol.Passes:
    return Moments(problem) if problem.form == "moments" else Streamed(problem)
