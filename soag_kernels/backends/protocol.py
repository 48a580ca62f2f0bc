"""What a backend provides: what it supports, what each form costs, and the passes.

Callers guarantee, so that no pass checks it again:

- `x` is dense as its `Image` says, with no size of zero. Its shape and strides say nothing more, and a pass reads
  neither. `dy` has its type and memory order. Outputs like `x` come from `torch.empty_like(x)`.
- Every other tensor is contiguous, and on the device of `x`. The weights share one type. So do the tensors of the
  gate's linear layers, and so do those of its norm. fp64 never mixes with another type.
- `z`, `factor` and their gradients are *precise*: fp32, or fp64 for an fp64 `x`.
- Autocast is off, and nothing is recorded for autograd.

A pass writes to no argument but the running statistics. A parameter's gradient comes from `torch.empty_like`, or has
the strides that it would give, as DistributedDataParallel expects.

`mask` is True at real pixels. The pool is a mean over those alone, or 0 for a sample that has none. At the others,
`y = x` and `dx = dy` (or 0 from the pool alone), and what `x` and `dy` hold there, NaN included, reaches nothing else.
"""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor

from ..operands import Gate, Problem, Running, Weights, precise
from . import gate as in_torch


class Passes(ABC):
    """The passes for one problem. `__init__` works out all that follows from it, and a call changes nothing.

    Only the pool is a backend's own. The rest is here in torch's operators, for it to replace where it is faster.
    The shapes and types of what is saved depend on the problem alone.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.precise = problem, precise(problem.dtype)

    @abstractmethod
    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        """`z`, [batch, width], and with `keep` the contiguous tensor that `saved_spec` describes."""

    @abstractmethod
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
        """`dx` and the weights' gradients, each None unless needed. Given `dy`, `dx` includes `dy * factor`."""

    def gate(self, z: Tensor, gate: Gate, running: Running, momentum: float) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`factor`, [batch, channels], and what `gate_backward` needs."""
        assert self.problem.rule
        return in_torch.forward(self.problem.rule, z, gate, running, momentum)

    def gate_backward(
        self, gate: Gate, running: Running, kept: tuple[Tensor, ...], dfactor: Tensor, need_gate: bool
    ) -> tuple[Tensor, Gate | None]:
        """`dz`, and the gate's gradients if they are needed. `running` is empty unless the norm is "running"."""
        assert self.problem.rule
        return in_torch.backward(self.problem.rule, gate, running, kept, dfactor, need_gate)

    def scale(self, x: Tensor, mask: Tensor | None, factor: Tensor) -> Tensor:
        """`y = x * factor`."""
        y = torch.empty_like(x)
        rows, out = self.as_rows(x), self.as_rows(y)
        torch.mul(rows, factor.to(x.dtype)[:, :, None], out=out)
        if mask is not None:
            torch.where(mask.view(len(rows), 1, -1), out, rows, out=out)
        return y

    def scale_backward(self, x: Tensor, mask: Tensor | None, dy: Tensor) -> Tensor:
        """`dfactor`, the sum over pixels of `dy * x`."""
        rows = self.as_rows(x)
        products = (rows.float() if x.dtype == torch.float16 else rows) * self.as_rows(dy)  # fp16 has too little range.
        if mask is not None:
            products.masked_fill_(~mask.view(len(rows), 1, -1), 0)
        return products.sum(2, dtype=self.precise)

    def layer(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: Weights,
        gate: Gate,
        running: Running,
        momentum: float,
        keep: bool,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`y`, and with `keep` the contiguous tensors that `layer_backward` needs beyond the inputs.

        For the norm "batch", any running statistics move by `momentum` towards the batch's mean and unbiased variance,
        and any count goes up by 1.
        """
        z, saved = self.pool(x, mask, weights, keep)
        factor, kept = self.gate(z, gate, running, momentum)
        return self.scale(x, mask, factor), () if saved is None else (saved, factor, *kept)

    def layer_backward(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: Weights,
        gate: Gate,
        running: Running,
        saved: tuple[Tensor, ...],
        dy: Tensor,
        need_input: bool,
        need_weights: bool,
        need_gate: bool,
    ) -> tuple[Tensor | None, Weights | None, Gate | None]:
        """The gradients of `x`, the weights and the gate, each None unless needed."""
        dz, dgate = self.gate_backward(gate, running, saved[2:], self.scale_backward(x, mask, dy), need_gate)
        if not (need_input or need_weights):
            return None, None, dgate
        return *self.pool_backward(x, mask, weights, saved[0], dz, need_input, need_weights, dy, saved[1]), dgate

    def as_rows(self, tensor: Tensor) -> Tensor:
        """A view of a tensor like `x` as [batch, channels, pixels]."""
        batch, channels, pixels, channels_last, _ = self.problem.image
        strides = (channels * pixels, 1, channels) if channels_last else (channels * pixels, pixels, 1)
        return tensor.as_strided((batch, channels, pixels), strides)


class Backend(Protocol):
    """A backend's package."""

    def plan(self, problem: Problem) -> Passes:
        """The passes for a problem. They are remembered, and threads may share them."""

    def refusal(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why it cannot serve an input of this device and type. It is asked once for each."""

    def costs(self, problem: Problem) -> tuple[float, float]:
        """Forward plus backward in the moments form and in the streamed form, in any one unit.

        A form that could miss the accuracy contract costs infinity. The problem's own form is not read.
        """

    def saved_spec(self, problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
        """The shape and type of what `pool` keeps. `batch` and `pixels` may be symbolic, so it branches on neither."""
