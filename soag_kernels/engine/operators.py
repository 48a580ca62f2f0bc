"""The registered operators, through which compilers, exporters and dispatch modes reach the passes."""

from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor

from ..operands import (
    FLOAT_TYPES,
    Form,
    Gate,
    Problem,
    Rounding,
    Rule,
    Running,
    Weights,
    check_buffer,
    check_choice,
    check_operands,
    is_channels_last,
    laid_out,
    precise,
    problem_of,
)
from ..torch_internals import NoAutocast, hide_from_dynamo
from . import passes, plain, route
from .obstacles import foreign
from .passes import KernelName
from .schemas import BUILD, by_name, library, teach_flop_counters


def group(kind: Any, given: SimpleNamespace) -> Any:
    """The named tuple of those arguments that share its fields' names."""
    return kind._make(getattr(given, name) for name in kind._fields)


def contiguous(tensors: Any) -> Any:
    return tensors._make([None if tensor is None else tensor.contiguous() for tensor in tensors])


def present(*groups: Any) -> list[Tensor]:
    return [tensor for group in groups for tensor in group or () if tensor is not None]


def empty_gradients(*groups: Any) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in present(*groups)]


def pool(
    x: Tensor,
    weight_a: Tensor,
    weight_b: Tensor,
    bias_a: Tensor | None,
    bias_b: Tensor | None,
    backend: route.BackendName | None,
    form: Form | None,
    build: int,
    mask: Tensor | None = None,
    channel_dim: int = 1,
) -> Tensor:
    weights = Weights(weight_a, weight_b, bias_a, bias_b)
    if cause := foreign((x, mask, *weights)):
        chosen = route.as_drawn(x, cause)
    else:
        chosen = route.resolve(x, mask, channel_dim, weights, backend, form)
    if chosen.backend == "reference":
        return plain.pool(x, mask, channel_dim, weights, chosen.form)
    teach_flop_counters()
    return torch.ops.soag.pool_forward(x, *weights, *chosen[:2], BUILD, mask, channel_dim, route.rounding(x))[0]


class PoolCall:
    """A checked call of the pool, with dense tensors. An exported program may be run on any tensors."""

    def __init__(self, given: SimpleNamespace, layout: torch.memory_format | None = None) -> None:
        x, mask, channel_dim, weights = given.x, given.mask, given.channel_dim, group(Weights, given)
        self.name, form, rounding = given.backend, given.form, given.rounding
        check_choice("backend", self.name, get_args(KernelName))
        check_choice("form", form, route.FORMS)
        check_choice("rounding", rounding, get_args(Rounding))
        check_operands(x, mask, channel_dim, weights, FLOAT_TYPES)  # A compiled graph runs with autocast off.
        if not x.is_meta and (cause := passes.refusal(self.name, x.device, x.dtype)):
            raise RuntimeError(f"this graph was traced for the {self.name} kernels, but {cause}")
        channels_last = is_channels_last(x, channel_dim) if layout is None else layout != torch.contiguous_format
        self.x, self.weights = laid_out(x, channel_dim, channels_last), contiguous(weights)
        self.mask = None if mask is None else mask.contiguous()
        self.problem = problem_of(self.x, mask, channel_dim, weights, rounding, form)

    def outputs(self) -> tuple[tuple[tuple[int, ...], torch.dtype], ...]:
        """The shapes and types of `z` and of what is saved."""
        z = (self.x.shape[0], self.problem.width), precise(self.x.dtype)
        return z, passes.backend(self.name).saved_spec(self.problem)


def fake_pool_forward(given: SimpleNamespace) -> tuple[Tensor, ...]:
    """Also runs when any one tensor is on `meta`, so it checks as much as the real operator."""
    call = PoolCall(given)
    return tuple(call.x.new_empty(shape, dtype=dtype) for shape, dtype in call.outputs())


def pool_forward(given: SimpleNamespace) -> tuple[Tensor | None, ...]:
    if given.x.shape[0] == 0:  # A batch whose size depends on data is not known to be empty until now.
        return fake_pool_forward(given)
    with torch.no_grad(), NoAutocast():
        call = PoolCall(given)
        return passes.planned(call.name, call.problem).pool(call.x, call.mask, call.weights, True)


def checked_backward(given: SimpleNamespace) -> PoolCall:
    call = PoolCall(given, given.layout)
    for name, (shape, dtype) in zip(("dz", "saved"), call.outputs(), strict=True):
        check_buffer(name, getattr(given, name), dtype, call.x.device, shape)
    return call


def fake_pool_backward(given: SimpleNamespace) -> list[Tensor]:
    call = checked_backward(given)
    return empty_gradients(given.need_input and [call.x], given.need_weights and call.weights)


def pool_backward(given: SimpleNamespace) -> list[Tensor]:
    """Returns those of `dx` and the weights' gradients that exist and are needed, in order."""
    if given.x.shape[0] == 0:
        return [tensor.zero_() for tensor in fake_pool_backward(given)]
    with torch.no_grad(), NoAutocast():
        call, saved, dz = checked_backward(given), given.saved.contiguous(), given.dz.contiguous()
        found, needs = passes.planned(call.name, call.problem), (given.need_input, given.need_weights)
        dx, grads = found.pool_backward(call.x, call.mask, call.weights, saved, dz, *needs)
    return present([dx], grads)


def layer_call(given: SimpleNamespace) -> tuple[Problem, tuple[Any, ...]]:
    """The problem, and the first five arguments of the layer's passes."""
    x = laid_out(given.x, given.channel_dim, given.channels_last)
    mask = None if given.mask is None else given.mask.contiguous()
    weights, gate, rule = contiguous(group(Weights, given)), contiguous(group(Gate, given)), group(Rule, given)
    buffers = [tensor.contiguous() for tensor in given.running]
    running = Running(count=buffers[0]) if len(buffers) == 1 else Running(*buffers)
    problem = problem_of(x, mask, given.channel_dim, weights, given.rounding, given.form, rule, gate, running)
    return problem, (x, mask, weights, gate, running)


def layer_passes(given: SimpleNamespace) -> tuple[Any, tuple[Any, ...]]:
    problem, operands = layer_call(given)
    return passes.planned(given.backend, problem), operands


def layer_forward(given: SimpleNamespace) -> list[Tensor]:
    """Returns `y`, and then what is saved."""
    with torch.no_grad(), NoAutocast():
        found, operands = layer_passes(given)
        y, saved = found.layer(*operands, given.momentum, given.keep)
    return [y, *saved]


def fake_layer_backward(given: SimpleNamespace) -> list[Tensor]:
    x, _, weights, gate, _ = layer_call(given)[1]
    return empty_gradients(given.need_input and [x], given.need_weights and weights, given.need_gate and gate)


def layer_backward(given: SimpleNamespace) -> list[Tensor]:
    """Returns those of `dx` and the parameters' gradients that exist and are needed, in order."""
    with torch.no_grad(), NoAutocast():
        found, operands = layer_passes(given)
        dy = laid_out(given.dy, given.channel_dim, given.channels_last)
        saved = tuple(tensor.contiguous() for tensor in given.saved)
        dx, *grads = found.layer_backward(*operands, saved, dy, given.need_input, given.need_weights, given.need_gate)
    return present([dx], *grads)


# Called from a frame that Dynamo gave up on, these would otherwise be traced.
library.impl("pool", hide_from_dynamo(pool), "CompositeImplicitAutograd")
for operator in (pool_forward, pool_backward, layer_forward, layer_backward):
    name = operator.__name__
    library.impl(name, hide_from_dynamo(by_name(name, operator)), "CompositeExplicitAutograd")
for fake in (fake_pool_forward, fake_pool_backward, fake_layer_backward):
    name = fake.__name__.removeprefix("fake_")
    torch.library.register_fake(f"soag::{name}", by_name(name, fake), lib=library)
