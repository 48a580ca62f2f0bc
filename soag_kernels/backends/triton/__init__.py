"""The Triton passes, for NVIDIA GPUs of compute capability 8.0 and later. Fits `protocol.Backend`."""

import torch
from torch import Tensor

from ...operands import Weights, precise
from .. import aten
from ..protocol import Passes, Problem
from .blocks import INTERPRETED as _INTERPRETED
from .contract_kernels import contract, contract_backward
from .moments_kernels import moments, moments_backward, stats_shape
from .stream_kernels import kept_shape, stream, stream_backward

INTERPRETED: bool = _INTERPRETED.value
# The tiles are not sized for fp64 on a GPU. In the interpreter it serves gradcheck.
DTYPES = (torch.float32, torch.bfloat16, torch.float16) + ((torch.float64,) if INTERPRETED else ())


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in DTYPES:
        return f"the Triton kernels do not take {dtype}"
    if device.type == "cpu":
        return None if INTERPRETED else "Triton takes CPU tensors only under TRITON_INTERPRET=1"
    # A graph may be traced with fake CUDA tensors on a machine that has no GPU.
    if torch.version.hip or (torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return None


def costs(problem: Problem) -> tuple[float, float]:
    """Both forms' tensor-core work on padded tiles, reasoned from the compiled kernels. Not yet timed on a GPU."""
    (batch, channels, pixels, *_), width = problem.image, problem.width
    padded = 16 if channels <= 16 else 32 if channels <= 32 else -(-channels // 64) * 64
    half = problem.dtype.itemsize == 2
    moments = padded * padded * (4 * width * (2 * batch + max(batch, 32)) + (3.5 if half else 8) * batch * pixels)
    products = 10 if channels <= 64 else 6 if 2 * width <= channels else 8
    return moments, (1 if half else 4) * batch * -(-pixels // 64) * 64 * width * (products * padded + 150) + 6e8


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    if problem.image.masked:
        return aten.saved_spec(problem)
    if problem.form == "moments":
        return stats_shape(*problem.image[:2]), precise(problem.dtype)
    return kept_shape(torch.empty(problem.image[:3], device="meta"), problem.width), problem.dtype


class Kernels(Passes):
    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        if self.problem.form == "streamed":
            return stream(self.as_rows(x), weights, keep)
        stats = moments(self.as_rows(x))
        return contract(stats, weights), stats if keep else None

    def pool_backward(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: Weights,
        saved: Tensor,
        dz: Tensor,
        need_input: bool,
        need_weights: bool,
        dy: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> tuple[Tensor | None, Weights | None]:
        rows, gate = self.as_rows(x), None if factor is None else factor - 1
        dy = None if dy is None else self.as_rows(dy)
        if self.problem.form == "streamed":
            dx, grads = stream_backward(rows, saved, weights, dz, dy, gate, need_input, need_weights)
        else:
            dstats, grads = contract_backward(saved, weights, dz, need_input, need_weights)
            dx = None if dstats is None else moments_backward(rows, saved, dstats, dy, gate)
        return None if dx is None else dx.as_strided(x.shape, x.stride()), grads


def plan(problem: Problem) -> Passes:
    return aten.plan(problem) if problem.image.masked else Kernels(problem)
