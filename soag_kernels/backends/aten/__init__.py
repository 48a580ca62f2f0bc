"""The passes in torch's operators, for every device that has no kernels of ours. Fits `protocol.Backend`."""

import torch

from .. import protocol
from ..costs import in_torch
from ..protocol import Problem
from .moments import Moments, statistics_type
from .streamed import Streamed

costs = in_torch


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    batch, channels, pixels, *_ = problem.image
    if problem.form == "moments":
        return (batch, channels + 1, channels), statistics_type(problem)
    return (2, batch, pixels, problem.width), problem.product_type


def plan(problem: Problem) -> protocol.Passes:
    return Moments(problem) if problem.form == "moments" else Streamed(problem)
