"""The passes in C++, with any wide products left to torch. Fits `protocol.Backend`."""

import torch

from ... import _C
from ...operands import precise
from ..costs import Costs
from ..protocol import Passes, Problem
from .moments import Moments
from .streamed import Streamed, product_type

# Least squares over hundreds of random shapes near the crossover, on two Zen 5 cores.
FP32 = Costs(9.0, 270, 29, 10.3, 120, 40, 1480, 1150, 1580, 5e7)
BF16 = Costs(6.6, 340, 20, 7.6, 65, 18, 260, 415, 0, 12e7)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def costs(problem: Problem) -> tuple[float, float]:
    moments, streamed = (BF16 if dtype == torch.bfloat16 else FP32 for dtype in (problem.dtype, product_type(problem)))
    return moments.of(problem)[0], streamed.of(problem)[1]


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    batch, channels, pixels, *_ = problem.image
    if problem.form == "moments":
        return (batch, _C.stats_size(int(channels))), precise(problem.dtype)
    return (batch * pixels, 2 * problem.width), product_type(problem)


def plan(problem: Problem) -> Passes:
    return Moments(problem) if problem.form == "moments" else Streamed(problem)
