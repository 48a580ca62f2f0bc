"""The order of the pool's passes, for any backend, and the dense tensors that they need."""

import torch
from torch import Tensor

from .backend import Backend, Form, Weights


def memory_format(x: Tensor) -> torch.memory_format:
    """The dense layout that is nearest to that of `x`."""
    if x.is_contiguous() or x.stride(1) != 1:
        return torch.contiguous_format
    return torch.channels_last if x.dim() == 4 else torch.channels_last_3d


def dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else x.contiguous(memory_format=memory_format(x))


def laid_out(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    """Naming the usual layout would take four times as long."""
    return tensor.contiguous() if layout is torch.contiguous_format else tensor.contiguous(memory_format=layout)


def contiguous(weights: Weights) -> Weights:
    for tensor in weights:
        if tensor is not None and not tensor.is_contiguous():
            return Weights(*[None if each is None else each.contiguous() for each in weights])  # type: ignore[arg-type]
    return weights


def pool_forward(backend: Backend, form: Form, x: Tensor, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
    """`z` for a dense `x`, and with `keep` what `pool_backward` needs beyond the inputs."""
    weights = contiguous(weights)
    with torch._C._DisableAutocast():
        if form == "streamed":
            return backend.stream(x, weights, keep)
        stats = backend.moments(x)
        return backend.contract(stats, weights), stats


def pool_backward(
    backend: Backend,
    form: Form,
    layout: torch.memory_format,
    x: Tensor,
    weights: Weights,
    saved: Tensor,
    dz: Tensor,
    need_input: bool,
    need_weights: bool,
    dy: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor | None, Weights | None]:
    """`dx`, with the scale's share if `dy` and `gate` are given, and the weights' gradients.

    `layout` is the forward pass's: an offloading hook may have returned any saved tensor in another.
    """
    x, weights, saved, dz = laid_out(x, layout), contiguous(weights), saved.contiguous(), dz.contiguous()
    if dy is not None:
        dy = laid_out(dy, layout)
    with torch._C._DisableAutocast():
        if form == "streamed":
            return backend.stream_backward(x, saved, weights, dz, dy, gate, need_input, need_weights)
        dstats, grads = backend.contract_backward(saved, weights, dz, need_input, need_weights)
        return None if dstats is None else backend.moments_backward(x, saved, dstats, dy, gate), grads
