"""The Triton passes, for NVIDIA GPUs of compute capability 8.0 and later. Fits `protocol.Backend`."""

import math

import torch

from ...operands import Problem
from ...torch_internals import has_gpu, has_tf32
from ..protocol import Passes
from .blocks import INTERPRETED as _INTERPRETED
from .launch import build_failure
from .passes import Kernels, WholeLayer, saved_spec
from .tiles import gate_is_small

__all__ = ["costs", "plan", "refusal", "saved_spec"]

INTERPRETED: bool = _INTERPRETED.value
# The tiles are not sized for fp64 on a GPU. In the interpreter it serves gradcheck.
DTYPES = (torch.float32, torch.bfloat16, torch.float16) + ((torch.float64,) if INTERPRETED else ())


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in DTYPES:
        return f"the Triton kernels do not take {dtype}"
    if device.type == "cpu":
        return None if INTERPRETED else "Triton takes CPU tensors only under TRITON_INTERPRET=1"
    if not has_tf32(device.index or 0):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return build_failure(device) if has_gpu(device.index or 0) and not INTERPRETED else None


def costs(problem: Problem) -> tuple[float, float]:
    """Both forms' tensor-core work on padded tiles, reasoned from the compiled kernels. Not yet timed on a GPU."""
    (batch, channels, pixels, *_), width = problem.image, problem.width
    padded = 16 if channels <= 16 else 32 if channels <= 32 else -(-channels // 64) * 64
    half = problem.dtype.itemsize == 2
    moments = padded * padded * (4 * width * (2 * batch + max(batch, 32)) + (3.5 if half else 8) * batch * pixels)
    if problem.exact:  # Its fp32 statistics lose digits that exact products keep, where the filters cancel a signal.
        moments = math.inf
    products = 10 if channels <= 64 else 6 if 2 * width <= channels else 8
    return moments, (1 if half else 4) * batch * -(-pixels // 64) * 64 * width * (products * padded + 150) + 6e8


def plan(problem: Problem) -> Passes:
    whole = problem.rule and gate_is_small(*problem.image[:2], problem.width, problem.hidden)
    return WholeLayer(problem) if whole else Kernels(problem)
