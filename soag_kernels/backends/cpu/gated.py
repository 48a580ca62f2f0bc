"""The passes that both forms share: the gate and the scale."""

import torch
from torch import Tensor

from ... import _C
from ...operands import Gate, Running, empty_like
from ..protocol import Passes, Problem

NORMS = ("none", "batch", "running", "layer")  # In the order of csrc/passes.h.


class Gated(Passes):
    """Each pass allocates its outputs and makes one call."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.image, (self.batch, self.channels, self.pixels, *_) = problem.image, problem.image
        if rule := problem.rule:
            sizes = self.batch, problem.width, problem.hidden, self.channels
            self.rule = NORMS.index(rule.norm), rule.eps, rule.activation == "silu", rule.low, rule.high, *sizes
            self.kept_size = _C.kept_size(self.rule)

    def gate(self, z: Tensor, gate: Gate, running: Running, momentum: float) -> tuple[Tensor, tuple[Tensor, ...]]:
        kept, factor = z.new_empty(self.kept_size), z.new_empty(self.batch, self.channels)
        _C.gate(self.rule, z, gate, running, momentum, kept, factor)
        return factor, (z, kept)

    def gate_backward(
        self, gate: Gate, running: Running, kept: tuple[Tensor, ...], dfactor: Tensor, need_gate: bool
    ) -> tuple[Tensor, Gate | None]:
        dz, grads = torch.empty_like(kept[0]), empty_like(gate) if need_gate else None
        _C.gate_backward(self.rule, kept[0], gate, kept[1], dfactor, dz, grads)
        return dz, grads

    def scale(self, x: Tensor, mask: Tensor | None, factor: Tensor) -> Tensor:
        y = torch.empty_like(x)
        _C.scale(self.image, x, mask, factor, None, False, y)
        return y

    def scale_backward(self, x: Tensor, mask: Tensor | None, dy: Tensor) -> Tensor:
        dfactor = x.new_empty(self.batch, self.channels, dtype=self.precise)
        _C.scale_backward(self.image, x, mask, dy, dfactor)
        return dfactor
