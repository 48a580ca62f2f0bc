"""The Triton passes, for NVIDIA GPUs of compute capability 8.0 and later. This module fits `backend.Backend`."""

import torch
from torch import Tensor

from ..backend import Form, precise
from .blocks import INTERPRETED as _INTERPRETED
from .contract_kernels import contract, contract_backward
from .moments_kernels import moments, moments_backward, stats_shape
from .scale_kernels import scale, scale_backward
from .stream_kernels import kept_shape, stream, stream_backward

__all__ = [
    "DTYPES",
    "INTERPRETED",
    "contract",
    "contract_backward",
    "moments",
    "moments_backward",
    "saved_spec",
    "scale",
    "scale_backward",
    "stream",
    "stream_backward",
]

INTERPRETED: bool = _INTERPRETED.value
# The tiles are not sized for fp64 on a GPU. In the interpreter it serves gradcheck.
DTYPES = (torch.float32, torch.bfloat16, torch.float16) + ((torch.float64,) if INTERPRETED else ())


def saved_spec(x: Tensor, width: int, form: Form) -> tuple[tuple[int, ...], torch.dtype]:
    if form == "moments":
        return stats_shape(x.shape[0], x.shape[1]), precise(x.dtype)
    return kept_shape(x, width), x.dtype
