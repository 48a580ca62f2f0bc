"""The registered operators, through which compilers, exporters and dispatch modes reach the passes.

`soag::pool` is what Dynamo and `torch.export` record. It picks a route and becomes `soag::pool_forward`, whose
autograd rule, in autograd.py, calls `soag::pool_backward`. Stored programs hold these three, so each may only gain
arguments at its end, with defaults. The layer's two operators run inside its autograd Function, and are never stored.
"""

import zlib
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from ..backends.protocol import Form, Passes, Problem, Rounding
from ..operands import (
    FLOAT_TYPES,
    Gate,
    Rule,
    Running,
    Weights,
    check_buffer,
    check_choice,
    check_operands,
    is_channels_last,
    laid_out,
    precise,
)
from ..torch_internals import NoAutocast, flop_registries, hide_from_dynamo
from . import passes, plain, route
from .passes import KernelName

# The compiler's disk caches know a graph by its operators and their arguments, but hold the route that `soag::pool`
# took and the sizes that `soag::pool_forward` gave. Both take this number, which changes with the installed code.
BUILD = sum(zlib.crc32(p.read_bytes()) for p in Path(__file__).parents[1].rglob("*") if p.suffix in (".py", ".so"))
OPERANDS = "Tensor x, Tensor weight_a, Tensor weight_b, Tensor? bias_a, Tensor? bias_b"
IMAGE = "Tensor? mask=None, int channel_dim=1"
GATE = "Tensor? norm_weight, Tensor? norm_bias, Tensor weight1, Tensor bias1, Tensor weight2, Tensor bias2"
CHOICE = (
    "Tensor? mask, str backend, str form, str rounding, int channel_dim, bool channels_last, "
    "str norm, float eps, str activation, float low, float high"
)
library = torch.library.Library("soag", "DEF")
for schema in (
    f"pool({OPERANDS}, str? backend, str? form, int build, {IMAGE}) -> Tensor",
    f'pool_forward({OPERANDS}, str backend, str form, int build=0, {IMAGE}, str rounding="none") -> (Tensor, Tensor)',
    f"pool_backward({OPERANDS}, str backend, str form, MemoryFormat layout, Tensor saved, Tensor dz, "
    f'bool need_input, bool need_weights, {IMAGE}, str rounding="none") -> Tensor[]',
    f"layer_forward({OPERANDS}, {GATE}, Tensor(a!)? mean, Tensor(b!)? variance, Tensor(c!)? count, {CHOICE}, "
    "float momentum, bool keep) -> Tensor[]",
    f"layer_backward({OPERANDS}, {GATE}, Tensor? mean, Tensor? variance, Tensor? count, {CHOICE}, "
    "Tensor[] saved, Tensor dy, bool need_input, bool need_weights, bool need_gate) -> Tensor[]",
):
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))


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
    if cause := route.foreign((x, mask, *weights)):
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
        self.problem = passes.problem_of(self.x, mask, channel_dim, weights, rounding, form)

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
    mask, _, form, rounding, channel_dim, channels_last = arguments[14:20]
    x, mask = laid_out(arguments[0], channel_dim, channels_last), None if mask is None else mask.contiguous()
    weights, gate = contiguous(Weights(*arguments[1:5])), contiguous(Gate(*arguments[5:11]))
    running, rule = contiguous(Running(*arguments[11:14])), Rule(*arguments[20:25])
    problem = passes.problem_of(x, mask, channel_dim, weights, rounding, form, rule, gate, running)
    return problem, (x, mask, weights, gate, running)


def layer_passes(arguments: tuple[Any, ...]) -> tuple[Passes, tuple[Any, ...]]:
    problem, operands = layer_call(arguments)
    return passes.planned(arguments[15], problem), operands


def layer_forward(*arguments: Any) -> list[Tensor]:
    """Returns `y`, and then what is saved."""
    with torch.no_grad(), NoAutocast():
        found, operands = layer_passes(arguments)
        y, saved = found.layer(*operands, *arguments[25:])
    return [y, *saved]


def fake_layer_backward(*arguments: Any) -> list[Tensor]:
    (x, _, weights, gate, _), (need_input, need_weights, need_gate) = layer_call(arguments)[1], arguments[27:]
    return empty_gradients(need_input and [x], need_weights and weights, need_gate and gate)


def layer_backward(*arguments: Any) -> list[Tensor]:
    """Returns those of `dx` and the parameters' gradients that exist and are needed, in order."""
    with torch.no_grad(), NoAutocast():
        (found, operands), (saved, dy, *needs) = layer_passes(arguments), arguments[25:]
        dy, saved = laid_out(dy, *arguments[18:20]), tuple(tensor.contiguous() for tensor in saved)
        dx, *grads = found.layer_backward(*operands, saved, dy, *needs)
    return present([dx], *grads)


# Called from a frame that Dynamo gave up on, these would otherwise be traced.
library.impl("pool", hide_from_dynamo(pool), "CompositeImplicitAutograd")
for operator in (pool_forward, pool_backward, layer_forward, layer_backward):
    library.impl(operator.__name__, hide_from_dynamo(operator), "CompositeExplicitAutograd")
for fake in (fake_pool_forward, fake_pool_backward, fake_layer_backward):
    torch.library.register_fake(f"soag::{fake.__name__.removeprefix('fake_')}", fake, lib=library)


def pool_flops(
    x: Tensor, weight: Tensor, form: Form, need_input: bool | None = None, need_weights: bool = False
) -> int:
    """Twice the multiply-adds that a form needs: forward if `need_input` is None, and otherwise backward."""
    batch, (width, channels) = x.shape[0], weight.shape[:2]
    pixels, triangle = x.numel() // max(batch * channels, 1), channels * (channels + 1) // 2
    uses = 1 if need_input is None else need_input + need_weights
    if form == "streamed":
        return 2 * batch * uses * 2 * width * channels * pixels
    over_pixels = triangle if need_input is None else need_input * channels * channels
    return 2 * batch * (pixels * over_pixels + uses * width * (triangle + 2 * channels))


def layer_flops(arguments: tuple[Any, ...], *needs: bool) -> int:
    x, weight, weight1, weight2, form = (arguments[index] for index in (0, 1, 7, 9, 16))
    gate = 2 * x.shape[0] * (weight1.numel() + weight2.numel()) * (1 + sum(needs[2:]))
    return gate + pool_flops(x, weight, form, *needs[:2])


def teach_flop_counters() -> None:
    """Gives any active `FlopCounterMode` our formulas. Registering them at import would also import Triton."""
    if torch.compiler.is_dynamo_compiling():
        return
    soag = torch.ops.soag
    for registry in flop_registries():
        registry.setdefault(soag.pool_forward, lambda *given, **_: pool_flops(*given[:2], given[6]))
        registry.setdefault(soag.pool_backward, lambda *given, **_: pool_flops(*given[:2], given[6], *given[10:12]))
        registry.setdefault(soag.layer_forward, lambda *given, **_: layer_flops(given))
        registry.setdefault(soag.layer_backward, lambda *given, **_: layer_flops(given, *given[27:]))
