"""The gate in C++ on a CPU, where it is exactly Linear, ReLU, Linear. As modules it takes up to half of a layer's time.

Without a norm, the whole layer is one autograd node. With one, a node for the gate and the scale follows autograd.py's
`Pool` and the norm. Any other gate, and any gate on a GPU, is called as modules, between `Pool` and `Scale`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from . import passes, plain, routing
from .autograd import Gradients, check_unchanged, describe, needs_gradient, plain_gradients, recompute_pool
from .backend import Form, Weights


class Gate(NamedTuple):
    weight1: Tensor
    bias1: Tensor
    weight2: Tensor
    bias2: Tensor


def gate_forward(x: Tensor, z: Tensor, gate: Gate) -> tuple[Tensor, Tensor, Tensor]:
    """`y`, the hidden layer and the sigmoid."""
    cpu: Any = routing.kernels("cpu")
    hidden = cpu.linear(z, gate.weight1, gate.bias1, True)
    y, sigmoid = cpu.scale(x, cpu.linear(hidden, gate.weight2, gate.bias2, False))
    return y, hidden, sigmoid


def gate_backward(
    x: Tensor, dy: Tensor, sigmoid: Tensor, saved: Sequence[Tensor], needed: Sequence[bool]
) -> tuple[Any, ...]:
    """The gradients of `z` and of the gate's parameters. `x` and `dy` have one dense layout, and `sigmoid` is dense."""
    cpu: Any = routing.kernels("cpu")
    weight1, bias1, weight2, bias2, z, hidden = saved
    dlogits = cpu.scale_backward(x, dy, sigmoid)
    dhidden, *second = cpu.linear_backward(hidden, weight2, bias2, True, dlogits, True in needed[2:])
    return *cpu.linear_backward(z, weight1, bias1, False, dhidden, True in needed[:2]), *second


def gate_in_plain_pytorch(x: Tensor, z: Tensor, *gate: Tensor) -> Tensor:
    return plain.scale(x, F.linear(F.linear(z.to(gate[0].dtype), *gate[:2]).relu(), *gate[2:]))


class Layer(torch.autograd.Function):
    """`y` for a dense `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        form, weights, gate = arguments[8]  # The first eight are the same parameters, for autograd to see.
        z, saved = passes.pool_forward(routing.kernels("cpu"), form, x, weights, True)
        y, *kept = gate_forward(x, z, gate)
        tensors = x, *weights, *gate, z, *kept, saved
        ctx.save_for_backward(*tensors)
        ctx.choice, ctx.description = (form, passes.memory_format(x)), describe(*tensors)
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        (dy,), tensors, needed, (form, layout) = upstream, ctx.saved_tensors, ctx.needs_input_grad, ctx.choice
        if routing.choose_backward(dy, *tensors) != "direct":

            def recompute(x: Tensor, *rest: Any) -> Tensor:
                return gate_in_plain_pytorch(x, recompute_pool(x, Weights(*rest[:4]), form), *rest[4:])

            return *plain_gradients(ctx, recompute, tensors[:9], dy), None

        check_unchanged(ctx, *tensors)
        x, dy = passes.laid_out(tensors[0], layout), passes.laid_out(dy, layout)
        sigmoid, saved = tensors[-2].contiguous(), tensors[-1]
        dz, *dgate = gate_backward(x, dy, sigmoid, tensors[5:-2], needed[5:9])
        dx = grads = None
        if True in needed[:5]:
            needs, weights = (needed[0], True in needed[1:5]), Weights(*tensors[1:5])
            dx, grads = passes.pool_backward(
                routing.kernels("cpu"), form, layout, x, weights, saved, dz, *needs, dy, sigmoid
            )
        return dx, *(grads or (None,) * 4), *dgate, None


class GateAndScale(torch.autograd.Function):
    """`y` for a dense `x` and a normalised `z`. The pool's links follow the gate, and are used as `Scale` uses them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, *arguments: Tensor) -> Tensor:
        gate = Gate(*arguments[:4])
        y, *kept = gate_forward(x, z, gate)
        tensors = x, *gate, z, *kept
        ctx.save_for_backward(*tensors)
        ctx.layout, ctx.links, ctx.description = passes.memory_format(x), len(arguments) - 4, describe(*tensors)
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        (dy,), tensors = upstream, ctx.saved_tensors
        x, *gate, z, _, sigmoid = tensors
        if routing.choose_backward(dy, *tensors) != "direct":
            return *plain_gradients(ctx, gate_in_plain_pytorch, (x, z, *gate), dy), *(None,) * ctx.links
        check_unchanged(ctx, *tensors)
        x, dy, sigmoid = passes.laid_out(x, ctx.layout), passes.laid_out(dy, ctx.layout), sigmoid.contiguous()
        gradients = gate_backward(x, dy, sigmoid, tensors[1:-1], ctx.needs_input_grad[2:6])
        return None, *gradients, *(dy, sigmoid)[: ctx.links]


def layer(form: Form, x: Tensor, weights: Weights, gate: Gate) -> Tensor:
    if needs_gradient(x, *weights, *gate):
        return Layer.apply(x, *weights, *gate, (form, weights, gate))
    return gate_forward(x, passes.pool_forward(routing.kernels("cpu"), form, x, weights, False)[0], gate)[0]


def gate_and_scale(x: Tensor, z: Tensor, gate: Gate, links: list[Tensor]) -> Tensor:
    if needs_gradient(x, z, *gate):
        return GateAndScale.apply(x, z, *gate, *links)
    return gate_forward(x, z, gate)[0]
