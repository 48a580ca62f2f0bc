"""The CPU backend: allocates each pass's outputs, and calls the C++ kernels. `backend.Backend` describes the passes."""

import torch
from torch import Tensor

from ... import _C
from ...operands import Weights, empty_like, precise
from .. import aten
from ..costs import Costs
from ..protocol import Passes, Problem
from .streamed import product_type, stream, stream_backward

# Least squares over hundreds of random shapes near the crossover, on two Zen 5 cores.
FP32 = Costs(9.0, 270, 29, 10.3, 120, 40, 1480, 1150, 1580, 5e7)
BF16 = Costs(6.6, 340, 20, 7.6, 65, 18, 260, 415, 0, 12e7)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def costs(problem: Problem) -> tuple[float, float]:
    return (BF16 if problem.dtype == torch.bfloat16 else FP32).of(problem)


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    batch, channels, pixels, _, masked = problem.image
    if masked:
        return aten.saved_spec(problem)
    if problem.form == "moments":
        return (batch, _C.stats_size(int(channels))), precise(problem.dtype)
    return (batch * pixels, 2 * problem.width), product_type(problem.dtype)


def moments(x: Tensor) -> Tensor:
    shape, dtype = (x.shape[0], _C.stats_size(x.shape[1])), precise(x.dtype)
    stats = x.new_empty(shape, dtype=dtype)
    _C.moments(x, stats)
    return stats


def contract(stats: Tensor, weights: Weights) -> Tensor:
    z = stats.new_empty((stats.shape[0], weights.weight_a.shape[0]))
    _C.contract(stats, weights, z)
    return z


def contract_backward(
    stats: Tensor, weights: Weights, dz: Tensor, need_input: bool, need_weights: bool
) -> tuple[Tensor | None, Weights | None]:
    dstats = torch.empty_like(stats) if need_input else None
    grads = empty_like(weights) if need_weights else None
    _C.contract_backward(stats, weights, dz, dstats, grads)
    return dstats, grads


def moments_backward(x: Tensor, stats: Tensor, dstats: Tensor, dy: Tensor | None, gate: Tensor | None) -> Tensor:
    dx = torch.empty_like(x)
    _C.moments_backward(x, stats, dstats, dy, gate, dx)
    return dx


def scale(x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    dtype = precise(x.dtype)
    gate, y = torch.sigmoid(logits if logits.dtype == dtype else logits.to(dtype)), torch.empty_like(x)
    _C.scale(x, gate, 1.0, None, y)
    return y, gate


def scale_backward(x: Tensor, dy: Tensor, gate: Tensor) -> Tensor:
    dlogits = torch.empty_like(gate)
    _C.scale_backward(x, dy, gate, dlogits)
    return dlogits


def linear(rows: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
    """`F.linear` on precise rows, and then ReLU if `relu`. Only this backend has the gate's passes."""
    out = rows.new_empty(rows.shape[0], weight.shape[0])
    _C.linear(rows, weight.contiguous(), bias.contiguous(), relu, out)
    return out


def linear_backward(
    rows: Tensor, weight: Tensor, bias: Tensor, after_relu: bool, upstream: Tensor, need_weights: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of `rows`, or of the input of the ReLU that made them, and of `weight` and `bias`."""
    rows, weight, bias = rows.contiguous(), weight.contiguous(), bias.contiguous()
    drows = torch.empty_like(rows)
    dweight, dbias = (torch.empty_like(weight), torch.empty_like(bias)) if need_weights else (None, None)
    _C.linear_backward(rows, weight, bias, after_relu, upstream, drows, dweight, dbias)
    return drows, dweight, dbias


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
