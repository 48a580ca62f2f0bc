"""The registered operators, through which compilers, exporters and dispatch modes reach the passes."""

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
from .schemas import BUILD, library, teach_flop_counters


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

    def __init__(
        self,
        operands: tuple[Any, ...],
        layout: torch.memory_format | None,
        mask: Tensor | None = None,
        channel_dim: int = 1,
        rounding: Rounding = "none",
    ) -> None:
        x, weights, (self.name, form) = operands[0], Weights(*operands[1:5]), operands[5:7]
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


def fake_pool_forward(*arguments: Any) -> tuple[Tensor, ...]:
    """Also runs when any one tensor is on `meta`, so it checks as much as the real operator."""
    call = PoolCall(arguments, None, *arguments[8:])
    return tuple(call.x.new_empty(shape, dtype=dtype) for shape, dtype in call.outputs())


def pool_forward(*arguments: Any) -> tuple[Tensor | None, ...]:
    if arguments[0].shape[0] == 0:  # A batch whose size depends on data is not known to be empty until now.
        return fake_pool_forward(*arguments)
    with torch.no_grad(), NoAutocast():
        call = PoolCall(arguments, None, *arguments[8:])
        return passes.planned(call.name, call.problem).pool(call.x, call.mask, call.weights, True)


def checked_backward(arguments: tuple[Any, ...]) -> PoolCall:
    call, (saved, dz) = PoolCall(arguments, arguments[7], *arguments[12:]), arguments[8:10]
    for name, tensor, (shape, dtype) in zip(("dz", "saved"), (dz, saved), call.outputs(), strict=True):
        check_buffer(name, tensor, dtype, call.x.device, shape)
    return call


def fake_pool_backward(*arguments: Any) -> list[Tensor]:
    call, (need_input, need_weights) = checked_backward(arguments), arguments[10:12]
    return empty_gradients(need_input and [call.x], need_weights and call.weights)


def pool_backward(*arguments: Any) -> list[Tensor]:
    """Returns those of `dx` and the weights' gradients that exist and are needed, in order."""
    if arguments[0].shape[0] == 0:
        return [tensor.zero_() for tensor in fake_pool_backward(*arguments)]
    with torch.no_grad(), NoAutocast():
        call, (saved, dz, *needs) = checked_backward(arguments), arguments[8:12]
        found = passes.planned(call.name, call.problem)
        dx, grads = found.pool_backward(call.x, call.mask, call.weights, saved.contiguous(), dz.contiguous(), *needs)
    return present([dx], grads)


def layer_call(arguments: tuple[Any, ...]) -> tuple[Problem, tuple[Any, ...]]:
    """The problem, and the first five arguments of the layer's passes."""
    mask, _, form, rounding, channel_dim, channels_last = arguments[12:18]
    x, mask = laid_out(arguments[0], channel_dim, channels_last), None if mask is None else mask.contiguous()
    weights, gate = contiguous(Weights(*arguments[1:5])), contiguous(Gate(*arguments[5:11]))
    buffers, rule = [tensor.contiguous() for tensor in arguments[11]], Rule(*arguments[18:23])
    running = Running(count=buffers[0]) if len(buffers) == 1 else Running(*buffers)
    problem = problem_of(x, mask, channel_dim, weights, rounding, form, rule, gate, running)
    return problem, (x, mask, weights, gate, running)


def layer_passes(arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    problem, operands = layer_call(arguments)
    return passes.planned(arguments[13], problem), operands


def layer_forward(*arguments: Any) -> list[Tensor]:
    """Returns `y`, and then what is saved."""
    with torch.no_grad(), NoAutocast():
        found, operands = layer_passes(arguments)
        y, saved = found.layer(*operands, *arguments[23:])
    return [y, *saved]


def fake_layer_backward(*arguments: Any) -> list[Tensor]:
    (x, _, weights, gate, _), (need_input, need_weights, need_gate) = layer_call(arguments)[1], arguments[25:]
    return empty_gradients(need_input and [x], need_weights and weights, need_gate and gate)


def layer_backward(*arguments: Any) -> list[Tensor]:
    """Returns those of `dx` and the parameters' gradients that exist and are needed, in order."""
    with torch.no_grad(), NoAutocast():
        (found, operands), (saved, dy, *needs) = layer_passes(arguments), arguments[23:]
        dy, saved = laid_out(dy, *arguments[16:18]), tuple(tensor.contiguous() for tensor in saved)
        dx, *grads = found.layer_backward(*operands, saved, dy, *needs)
    return present([dx], *grads)


# Called from a frame that Dynamo gave up on, these would otherwise be traced.
library.impl("pool", hide_from_dynamo(pool), "CompositeImplicitAutograd")
for operator in (pool_forward, pool_backward, layer_forward, layer_backward):
    library.impl(operator.__name__, hide_from_dynamo(operator), "CompositeExplicitAutograd")
for fake in (fake_pool_forward, fake_pool_backward, fake_layer_backward):
    torch.library.register_fake(f"soag::{fake.__name__.removeprefix('fake_')}", fake, lib=library)
