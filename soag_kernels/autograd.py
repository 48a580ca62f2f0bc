"""The hand-written backward passes of the pool and the scale.

`x` gets a gradient from both. To write it once, the scale does not compute its share. The pool returns two
*links*, which the scale takes as inputs and never reads. As their "gradients" the scale sends back `dy` and the
gate, and the pool adds `dy * (1 + gate)` in its own pass. Only the scale uses the links, so no true gradient is
ever mixed in. Where a backward pass runs in plain PyTorch, the scale returns its true share, and nothing by the links.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import ops, passes, plain, routing
from .backend import Form, Weights
from .reference import per_channel
from .routing import BackendName

Gradients = tuple[Tensor | None, ...]


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def describe(*tensors: Tensor | None) -> list[tuple[object, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors if tensor is not None]


def check_unchanged(ctx: Any, *tensors: Tensor | None) -> None:
    """Autograd does not notice a parameter that `Module.to` has moved, or a faulty saved-tensor hook."""
    if (now := describe(*tensors)) != ctx.description:
        raise RuntimeError(f"saved tensors have changed since the forward pass: {now}, expected {ctx.description}")


def save_pool(ctx: Any, inputs: tuple[Any, ...], saved: Tensor | None, backend: BackendName, form: Form) -> None:
    ctx.save_for_backward(*inputs, saved)
    ctx.choice = backend, form, passes.memory_format(inputs[0])
    ctx.description = describe(*inputs, saved)
    ctx.set_materialize_grads(False)


def recompute_pool(x: Tensor, weights: Weights, form: Form) -> Tensor:
    """The kernels' moments form wins at small sizes where plain PyTorch's does not."""
    if form == "moments":
        form = routing.planned("reference", x.shape, weights.weight_a.shape[0], x.dtype)
    return plain.pool(x, weights, form)


def is_wanted(node: torch.autograd.graph.Node | None) -> bool:
    """Whether this backward pass uses a gradient. A gradient penalty's first pass asks for none of the weights'."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # It will not answer for a leaf that `torch.autograd.grad` was asked for.
        return True


def plain_gradients(ctx: Any, function: Callable[..., Tensor], inputs: Sequence[Any], upstream: Tensor) -> Gradients:
    """Recomputes `function(*inputs)` in plain PyTorch and differentiates that, differentiably if grad mode is on."""
    differentiable, needed = torch.is_grad_enabled(), list(ctx.needs_input_grad[: len(inputs)])
    if differentiable:
        edges = iter(ctx.next_functions)  # One for each tensor.
        needed = [tensor is not None and is_wanted(next(edges)[0]) for tensor in inputs]
    if not any(needed):
        return (None,) * len(inputs)
    with torch.enable_grad(), plain.autocast_off(upstream):
        # Aliases keep the search from going past the inputs, which may be tied, or depend on each other.
        inputs = [tensor.view_as(tensor) if need else tensor for tensor, need in zip(inputs, needed, strict=True)]
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
        grads = iter(torch.autograd.grad(function(*inputs), wanted, upstream, create_graph=differentiable))
    return tuple(next(grads) if need else None for need in needed)


def pool_gradients(ctx: Any, dz: Tensor | None, dy: Tensor | None = None, gate: Tensor | None = None) -> Gradients:
    """The gradients of `x` and the four weights."""
    *inputs, saved = ctx.saved_tensors
    (backend, form, layout), needed = ctx.choice, ctx.needs_input_grad[:5]
    needs = needed[0], True in needed[1:]
    gradients: Gradients = (None,) * 5
    if dz is not None:
        route = routing.choose_backward(dz, dy, saved, *inputs)
        if route == "direct":
            check_unchanged(ctx, *inputs, saved)
            kernels, weights = routing.kernels(backend), Weights(*inputs[1:])
            dx, grads = passes.pool_backward(kernels, form, layout, inputs[0], weights, saved, dz, *needs, dy, gate)
            return dx, *(grads or gradients[1:])
        if route == "registered":
            ops.teach_flop_counters()
            found = iter(torch.ops.soag.pool_backward(*inputs, backend, form, layout, saved, dz, *needs))
            gradients = tuple(
                next(found) if needs[index > 0] and tensor is not None else None for index, tensor in enumerate(inputs)
            )
        else:
            gradients = plain_gradients(ctx, lambda x, *rest: recompute_pool(x, Weights(*rest), form), inputs, dz)
    if dy is None or gate is None:
        return gradients
    share = dy * per_channel(1 + gate, dy)
    return share if gradients[0] is None else gradients[0] + share, *gradients[1:]


class Pool(torch.autograd.Function):
    """`z` for a dense `x`, and with `linked` the two links for `Scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        weights, backend, form, linked = arguments[4]  # The first four are the same weights, for autograd to see.
        z, saved = passes.pool_forward(routing.kernels(backend), form, x, weights, True)
        save_pool(ctx, (x, *weights), saved, backend, form)
        if not linked:
            return (z,)
        # A link needs only the shape and type of what it will carry.
        shape = x.shape
        return z, x.detach(), z.new_empty(shape[0], shape[1])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Gradients:
        return *pool_gradients(ctx, *upstream), None


class Scale(torch.autograd.Function):
    """`x * (1 + sigmoid(logits))` for a dense `x`. The pool's links follow `backend` if `x` needs a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, logits: Tensor, backend: BackendName, *links: Tensor) -> Tensor:
        y, gate = routing.kernels(backend).scale(x, logits)
        ctx.save_for_backward(x, logits, gate)
        ctx.backend, ctx.layout, ctx.links = backend, passes.memory_format(x), len(links)
        ctx.description = describe(x, gate)
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Gradients:
        (dy,), (x, logits, gate) = upstream, ctx.saved_tensors
        if routing.choose_backward(dy, x, gate) == "direct":
            check_unchanged(ctx, x, gate)
            x, dy, gate = passes.laid_out(x, ctx.layout), passes.laid_out(dy, ctx.layout), gate.contiguous()
            dlogits = routing.kernels(ctx.backend).scale_backward(x, dy, gate) if ctx.needs_input_grad[1] else None
            return None, dlogits, None, *(dy, gate)[: ctx.links]
        gate = torch.sigmoid(logits.to(gate.dtype))
        dlogits = (dy * x.to(gate.dtype)).sum(tuple(range(2, x.dim()))) * gate * (1 - gate)
        return (per_channel(1 + gate, x) * dy).to(x.dtype), dlogits, None, *(None,) * ctx.links


def save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save_pool(ctx, inputs[:5], output[1], *inputs[5:7])
    ctx.mark_non_differentiable(output[1])


torch.library.register_autograd(
    "soag::pool_forward",
    lambda ctx, dz, _: (*pool_gradients(ctx, dz), None, None, None),
    setup_context=save_for_operator,
    lib=ops.library,
)
