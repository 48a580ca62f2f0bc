"""The passes as chains of launches. A call allocates its outputs, and hands them to a chain."""

import math
from typing import Any

import torch
from torch import Tensor

from ...operands import Gate, Problem, Rule, Running, Weights, empty_like, precise
from ..protocol import Passes
from . import gate_kernels, moments_kernels, stream_kernels, tiles
from .launch import MOMENTUM, Buffer, Chain, Workspace
from .masks import plan_census
from .scale_kernels import plan_scale, plan_scale_backward

FORMS = {"moments": moments_kernels, "streamed": stream_kernels}
POOL = ("x", "mask", *Weights._fields, "saved")
POOL_GRADIENTS = tuple(f"d{name}" for name in ("x", *Weights._fields))
GATE_GRADIENTS = tuple(f"d{name}" for name in Gate._fields)
NO_WEIGHTS, NO_GATE = (None,) * len(Weights._fields), (None,) * len(Gate._fields)


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    """What the form saves. With a mask it is flat, and the bytes of `share` follow it."""
    shape, dtype = FORMS[problem.form].saved_spec(problem)
    if not problem.image.masked:
        return shape, dtype
    return (math.prod(shape) + problem.image.batch * (precise(problem.dtype).itemsize // dtype.itemsize),), dtype


def saved_buffers(problem: Problem) -> dict[str, Buffer]:
    form, share = FORMS[problem.form], precise(problem.dtype)
    shape, dtype = form.saved_spec(problem)
    size = math.prod(shape) * dtype.itemsize
    buffers = {form.SAVED: Buffer("saved", 0, size, dtype)} if size else {}
    if problem.image.masked:
        buffers["share"] = Buffer("saved", size, problem.image.batch * share.itemsize, share)
    return buffers


def scalars_of(problem: Problem) -> dict[str, Any]:
    """The arguments that mean the same in every kernel."""
    batch, channels, pixels, channels_last, _ = problem.image
    norm, eps, activation, low, high = problem.rule or Rule("none", 0, "relu", 1, 2)
    return {
        "batch": batch,
        "pixels": pixels,
        "width": problem.width,
        "hidden": problem.hidden,
        "eps": float(eps),
        "momentum": MOMENTUM,
        "low": float(low),
        "high": float(high),
        "CHANNELS": channels,
        "CHANNELS_LAST": channels_last,
        "TF32": problem.dtype == torch.float32 and problem.rounding != "none",
        "NORM": norm,
        "ACTIVATION": activation,
    }


class Kernels(Passes):
    """The pool and the scale in kernels, around a gate in torch's operators."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.form, (self.saved_shape, self.saved_type) = FORMS[problem.form], saved_spec(problem)
        self.always_saves = problem.form == "moments"
        self.rounds = problem.form == "streamed" and problem.image.channels > tiles.NARROW
        self.pool_chain = self.chain((*POOL, "z"))
        self.pool_backward_chain = self.chain((*POOL, "dz", "dy", "factor", *POOL_GRADIENTS))
        self.scale_chain = self.chain(("x", "mask", "factor", "y"))
        self.scale_backward_chain = self.chain(("x", "mask", "dy", "dfactor"))
        plan_census(self.pool_chain)
        self.form.plan_pool(self.pool_chain)
        self.form.plan_pool_backward(self.pool_backward_chain)
        plan_scale(self.scale_chain)
        plan_scale_backward(self.scale_backward_chain)

    def chain(self, names: tuple[str, ...], **buffers: Buffer) -> Chain:
        return Chain(self.problem, scalars_of(self.problem), names, **saved_buffers(self.problem), **buffers)

    def read(self, weights: Weights) -> Weights:
        """The wide streamed kernels read the matrices again and again, so they get them in the type of `x`."""
        if not self.rounds:
            return weights
        return Weights(weights[0].to(self.problem.dtype), weights[1].to(self.problem.dtype), *weights[2:])

    def room_to_save(self, x: Tensor, keep: bool) -> Tensor | None:
        return x.new_empty(self.saved_shape, dtype=self.saved_type) if keep or self.always_saves else None

    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        z = x.new_empty((self.problem.image.batch, self.problem.width), dtype=self.precise)
        saved = self.room_to_save(x, keep)
        self.pool_chain(x, mask, *self.read(weights), saved, z)
        return z, saved if keep else None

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
        dx, dweights = torch.empty_like(x) if need_input else None, empty_like(weights) if need_weights else None
        self.pool_backward_chain(x, mask, *self.read(weights), saved, dz, dy, factor, dx, *(dweights or NO_WEIGHTS))
        return dx, dweights

    def scale(self, x: Tensor, mask: Tensor | None, factor: Tensor) -> Tensor:
        y = torch.empty_like(x)
        self.scale_chain(x, mask, factor, y)
        return y

    def scale_backward(self, x: Tensor, mask: Tensor | None, dy: Tensor) -> Tensor:
        dfactor = x.new_empty(self.problem.image[:2], dtype=self.precise)
        self.scale_backward_chain(x, mask, dy, dfactor)
        return dfactor


class WholeLayer(Kernels):
    """The gate in kernels too, with one chain for each direction."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        kept = Workspace("kept")
        buffers, inputs = gate_kernels.kept_buffers(problem, kept), (*POOL, *Gate._fields, "kept")
        self.kept_size = kept.size // self.precise.itemsize

        self.layer_chain = chain = self.chain((*inputs, *Running._fields, "y"), **buffers)
        if "z" not in buffers:
            chain.temporary("z", problem.image.batch, problem.width)
        plan_census(chain)
        self.form.plan_pool(chain)
        plan_scale(chain, terms=gate_kernels.plan_fc1(chain))

        self.layer_backward_chain = chain = self.chain((*inputs, "dy", *POOL_GRADIENTS, *GATE_GRADIENTS), **buffers)
        plan_scale_backward(chain, through_fc2=True)
        gate_kernels.plan_gate_backward(chain)
        self.form.plan_pool_backward(chain)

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
        y, saved, kept = (
            torch.empty_like(x),
            self.room_to_save(x, keep),
            x.new_empty(self.kept_size, dtype=self.precise),
        )
        self.layer_chain(x, mask, *self.read(weights), saved, *gate, kept, *running, y, momentum=float(momentum))
        return y, (saved, kept) if keep and saved is not None else ()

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
        dx, dweights = torch.empty_like(x) if need_input else None, empty_like(weights) if need_weights else None
        dgate = empty_like(gate) if need_gate else None
        gradients = dx, *(dweights or NO_WEIGHTS), *(dgate or NO_GATE)
        self.layer_backward_chain(x, mask, *self.read(weights), saved[0], *gate, saved[1], dy, *gradients)
        return dx, dweights, dgate
