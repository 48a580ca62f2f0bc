"""The whole layer as one autograd node on a CPU, for a gate that is exactly Linear, ReLU, Linear.

As modules, such a gate takes up to half of a layer's time there. Any other gate, and any gate on a GPU, is called as
modules, between the two Functions of autograd.py.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from . import passes, plain, routing
from .autograd import Gradients, check_unchanged, describe, plain_gradients, recompute_pool
from .backend import Form, Weights


class Gate(NamedTuple):
    weight1: Tensor
    bias1: Tensor
    weight2: Tensor
    bias2: Tensor


def forward_passes(form: Form, x: Tensor, weights: Weights, gate: Gate, keep: bool) -> tuple[Any, ...]:
    """`y`, and then what backward needs beyond the inputs."""
    cpu: Any = routing.kernels("cpu")
    z, saved = passes.pool_forward(cpu, form, x, weights, keep)
    hidden = cpu.linear(z, gate.weight1, gate.bias1, True)
    y, sigmoid = cpu.scale(x, cpu.linear(hidden, gate.weight2, gate.bias2, False))
    return y, saved, z, hidden, sigmoid


def in_plain_pytorch(form: Form, x: Tensor, weights: Weights, gate: Gate) -> Tensor:
    z = recompute_pool(x, weights, form).to(gate.weight1.dtype)
    return plain.scale(x, F.linear(F.linear(z, gate.weight1, gate.bias1).relu(), gate.weight2, gate.bias2))


class Layer(torch.autograd.Function):
    """`y` for a dense `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        form, weights, gate = arguments[8]  # The first eight are the same parameters, for autograd to see.
        y, *kept = forward_passes(form, x, weights, gate, True)
        tensors = x, *weights, *gate, *kept
        ctx.save_for_backward(*tensors)
        ctx.choice, ctx.description = (form, passes.memory_format(x)), describe(*tensors)
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        (dy,), tensors, needed, (form, layout) = upstream, ctx.saved_tensors, ctx.needs_input_grad, ctx.choice
        if routing.choose_backward(dy, *tensors) != "direct":

            def recompute(x: Tensor, *rest: Any) -> Tensor:
                return in_plain_pytorch(form, x, Weights(*rest[:4]), Gate(*rest[4:]))

            return *plain_gradients(ctx, recompute, tensors[:9], dy), None

        check_unchanged(ctx, *tensors)
        cpu: Any = routing.kernels("cpu")
        weight1, bias1, weight2, bias2, saved, z, hidden, sigmoid = tensors[5:]
        x, dy, sigmoid = passes.laid_out(tensors[0], layout), passes.laid_out(dy, layout), sigmoid.contiguous()
        dlogits = cpu.scale_backward(x, dy, sigmoid)
        dhidden, *second = cpu.linear_backward(hidden, weight2, bias2, True, dlogits, True in needed[7:9])
        dz, *first = cpu.linear_backward(z, weight1, bias1, False, dhidden, True in needed[5:7])
        dx = grads = None
        if True in needed[:5]:
            needs = needed[0], True in needed[1:5]
            dx, grads = passes.pool_backward(
                cpu, form, layout, x, Weights(*tensors[1:5]), saved, dz, *needs, dy, sigmoid
            )
        return dx, *(grads or (None,) * 4), *first, *second, None


def layer(form: Form, x: Tensor, weights: Weights, gate: Gate) -> Tensor:
    if torch.is_grad_enabled():
        for tensor in (x, *weights, *gate):
            if tensor is not None and tensor.requires_grad:
                return Layer.apply(x, *weights, *gate, (form, weights, gate))
    return forward_passes(form, x, weights, gate, False)[0]
