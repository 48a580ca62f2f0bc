"""The CPU backend: allocates each pass's outputs, and calls the C++ kernels. `backend.Backend` describes the passes."""

import math

import torch
from torch import Tensor

from . import _C
from .backend import Form, Weights, precise
from .cpu_streamed import product_type, stream, stream_backward

__all__ = ["stream", "stream_backward"]


def saved_spec(x: Tensor, width: int, form: Form) -> tuple[tuple[int, ...], torch.dtype]:
    if form == "moments":
        return (x.shape[0], _C.stats_size(int(x.shape[1]))), precise(x.dtype)
    return (x.shape[0] * math.prod(x.shape[2:]), 2 * width), product_type(x.dtype)


def moments(x: Tensor) -> Tensor:
    shape, dtype = saved_spec(x, 0, "moments")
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
    grads = weights.empty_like() if need_weights else None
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
