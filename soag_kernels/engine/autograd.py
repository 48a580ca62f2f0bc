"""Runs a planned call, as one autograd node: `Layer` for the whole layer, or `Pool` for the pool alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..backends import gate as in_torch
from ..operands import Form, Gate, Running, StockGate, Weights, is_channels_last, laid_out, make, precise
from ..torch_internals import ORDINARY, NoAutocast, is_undisturbed, is_wanted, signatures
from . import plain, route, schemas
from .route import Plan

Gradients = tuple[Tensor | None, ...]
NOT_RUNNING = Running()


def layer(plan: Plan, x: Tensor, mask: Tensor | None, weights: Weights, stock: StockGate) -> Tensor:
    """`y`, for a plan whose gate is fused."""
    gate, running, _, momentum, _ = stock
    if momentum is None:
        momentum = 0.0 if running.count is None else 1 / (int(running.count) + 1)
    if plan.carried or not plan.dense:

        def call(plan: Plan, x: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
            tidy = StockGate(Gate(*rest[4:10]), Running(*rest[10:]), stock.rule, momentum)
            return layer(plan, x, mask, Weights(*rest[:4]), tidy)

        return tidied(call, plan, x, mask, *weights, *gate, *running)
    if torch.is_grad_enabled():
        for tensor in (x, *weights, *gate):
            if tensor is not None and tensor.requires_grad:
                return Layer.apply(x, *weights, *gate, (plan, mask, weights, gate, running, momentum))
    return layer_forward(x, plan, mask, weights, gate, running, momentum, False)[0]


def pool(plan: Plan, x: Tensor, mask: Tensor | None, weights: Weights) -> Tensor:
    """`z`, on any route."""
    backend, form, _, mode, _ = plan.route
    if backend == "reference":
        return plain.pool(x, mask, plan.channel_dim, weights, form)
    if plan.passes is None:
        forced = route.forced
        return torch.ops.soag.pool(x, *weights, forced.backend, forced.form, schemas.BUILD, mask, plan.channel_dim)
    if plan.carried or not plan.dense:
        return tidied(lambda plan, x, mask, *rest: pool(plan, x, mask, Weights(*rest)), plan, x, mask, *weights)
    if mode == "operators":
        schemas.teach_flop_counters()
        rest = schemas.BUILD, mask, plan.channel_dim, plan.passes.problem.rounding
        return torch.ops.soag.pool_forward(x, *weights, backend, form, *rest)[0]
    if torch.is_grad_enabled():
        for tensor in (x, *weights):
            if tensor is not None and tensor.requires_grad:
                return Pool.apply(x, *weights, (plan, mask, weights))
    with NoAutocast():
        return plan.passes.pool(x, mask, weights, False)[0]


def pool_of(
    module: Any, plan: Plan, x: Tensor, mask: Tensor | None, weights: Weights | None
) -> tuple[Tensor, torch.dtype]:
    """A module's `z`, and the type that its projections give."""
    if weights is not None and plan.route.mode != "modules":
        return pool(plan, x, mask, weights), x.dtype
    module._check(x, mask)
    image = plain.picture(x, mask, plan.channel_dim)
    u, v = module.proj_a(image), module.proj_b(image)
    return plain.mean_product(u, v, mask, True), torch.promote_types(u.dtype, v.dtype)


def tidied(call: Callable[..., Tensor], plan: Plan, *tensors: Any) -> Tensor:
    """`call(plan, *tensors)` on dense, ordinary tensors. The result has the layout and class that torch's would."""

    def second_order_attention(*given: Any) -> Tensor:
        assert plan.passes
        x, *rest = map(ordinary, given)
        dense = laid_out(x, plan.channel_dim, plan.passes.problem.image.channels_last)
        rest = [None if tensor is None else tensor.contiguous() for tensor in rest]
        result = call(plan._replace(dense=True, carried=False), dense, *rest)
        if dense is x or plan.route.gate != "fused":
            return result
        like_x = torch.empty_like(x)
        return result if like_x.stride() == result.stride() else like_x.copy_(result)

    if plan.carried and has_torch_function(tensors):
        return handle_torch_function(second_order_attention, tensors, *tensors)
    return second_order_attention(*tensors)


def ordinary(tensor: Any) -> Any:
    return tensor if tensor is None or type(tensor) in ORDINARY else tensor.as_subclass(Tensor)


def choice(plan: Plan, running: Running, mask: Tensor | None) -> tuple[Any, ...]:
    """What the layer's operators take after the parameters."""
    assert plan.passes
    image, _, _, _, rounding, form, rule, *_ = plan.passes.problem
    assert rule
    buffers = [tensor for tensor in running if tensor is not None]
    return buffers, mask, plan.route.backend, form, rounding, plan.channel_dim, image.channels_last, *rule


def layer_forward(
    x: Tensor,
    plan: Plan,
    mask: Tensor | None,
    weights: Weights,
    gate: Gate,
    running: Running,
    momentum: float,
    keep: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Both modes save the same tensors, as a checkpoint may run it once in each."""
    if plan.route.mode == "direct":
        assert plan.passes
        with NoAutocast():
            return plan.passes.layer(x, mask, weights, gate, running, momentum, keep)
    schemas.teach_flop_counters()
    y, *saved = torch.ops.soag.layer_forward(x, *weights, *gate, *choice(plan, running, mask), momentum, keep)
    return y, saved


class Layer(torch.autograd.Function):
    """`y` from `x` and the ten parameters. The last argument holds those again, with all that has no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        plan, mask, weights, gate, running, momentum = arguments[10]
        y, saved = layer_forward(x, plan, mask, weights, gate, running, momentum, True)
        used = running if plan.passes.problem.rule.norm == "running" else NOT_RUNNING
        tensors = x, *weights, *gate, *used, mask, *saved
        ctx.save_for_backward(*tensors)
        ctx.plan, ctx.described = plan, signatures(tensors)
        return y

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Gradients:
        plan, needed, (mode, dy, tensors) = ctx.plan, ctx.needs_input_grad, received(ctx, upstream[0])
        x, mask, running = tensors[0], tensors[14], make(Running, tensors[11:14])
        needs, problem = (needed[0], True in needed[1:5], True in needed[5:11]), plan.passes.problem
        if mode == "direct":
            if dy.stride() != x.stride():
                dy = laid_out(dy, plan.channel_dim, problem.image.channels_last)
            weights, gate = make(Weights, tensors[1:5]), make(Gate, tensors[5:11])
            with NoAutocast():
                dx, dweights, dgate = plan.passes.layer_backward(
                    x, mask, weights, gate, running, tensors[15:], dy, *needs
                )
            return dx, *(dweights or (None,) * 4), *(dgate or (None,) * 6), None
        if mode == "operators":
            schemas.teach_flop_counters()
            found = torch.ops.soag.layer_backward(
                *tensors[:11], *choice(plan, running, mask), list(tensors[15:]), dy, *needs
            )
            return *spread(found, tensors[:11], [needs[0], *[needs[1]] * 4, *[needs[2]] * 6]), None

        def recompute(x: Tensor, *rest: Any) -> Tensor:
            z = recompute_pool(x, mask, plan.channel_dim, Weights(*rest[:4]), problem.form)
            return plain.scaled(
                x, in_torch.forward(problem.rule, z, Gate(*rest[4:]), running, 0)[0], mask, plan.channel_dim
            )

        return *plain_gradients(ctx, recompute, tensors[:11], dy), None


class Pool(torch.autograd.Function):
    """`z` from `x` and the four weights. It saves what `soag::pool_forward` saves, and they share a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        plan, mask, weights = arguments[4]
        with NoAutocast():
            z, saved = plan.passes.pool(x, mask, weights, True)
        problem, tensors = plan.passes.problem, (x, *weights, mask, saved)
        ctx.save_for_backward(*tensors)
        ctx.choice = plan.route.backend, problem.form, problem.image.channels_last, plan.channel_dim, problem.rounding
        ctx.passes, ctx.described = plan.passes, signatures(tensors)
        return z

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> Gradients:
        return *pool_gradients(ctx, upstream[0]), None


def pool_gradients(ctx: Any, upstream: Tensor) -> Gradients:
    """The gradients of `x` and the four weights."""
    mode, dz, (*inputs, mask, saved) = received(ctx, upstream)
    (backend, form, channels_last, channel_dim, rounding), needed = ctx.choice, ctx.needs_input_grad
    needs = needed[0], True in needed[1:5]
    if mode == "plain":
        return plain_gradients(
            ctx, lambda x, *rest: recompute_pool(x, mask, channel_dim, Weights(*rest), form), inputs, dz
        )
    if mode == "direct" and ctx.passes:
        with NoAutocast():
            dx, grads = ctx.passes.pool_backward(inputs[0], mask, Weights(*inputs[1:]), saved, dz.contiguous(), *needs)
        return dx, *(grads or (None,) * 4)
    schemas.teach_flop_counters()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    found = torch.ops.soag.pool_backward(*inputs, backend, form, layout, saved, dz, *needs, mask, channel_dim, rounding)
    return spread(found, inputs, [needs[0], *[needs[1]] * 4])


def received(ctx: Any, upstream: Tensor) -> tuple[route.Mode, Tensor, tuple[Any, ...]]:
    """The mode of a backward pass, its upstream gradient, and the saved tensors as the forward pass left them."""
    tensors = ctx.saved_tensors
    if is_undisturbed() and not torch.is_grad_enabled():
        now = signatures((upstream, *tensors))
        if now and now[1:] == ctx.described:
            return "direct", upstream, tensors
    mode = route.choose_backward((upstream, *tensors))
    if mode == "plain" or torch.compiler.is_dynamo_compiling() or not ctx.described:
        return mode, upstream, tensors
    return mode, upstream if mode == "operators" else ordinary(upstream), tuple(map(restored, tensors, ctx.described))


def restored(tensor: Any, signature: Any) -> Tensor | None:
    """An offloading hook may return any strides. Autograd does not notice a parameter that `Module.to` has moved."""
    if tensor is None:
        return None
    shape, strides, dtype, device = signature
    if (now := (tensor.shape, tensor.dtype, tensor.device)) != (shape, dtype, device):
        raise RuntimeError(f"a saved tensor has changed since the forward pass: {now}, expected {shape, dtype, device}")
    return tensor if tensor.stride() == strides else tensor.new_empty_strided(shape, strides).copy_(tensor)


def spread(found: list[Tensor], inputs: Sequence[Any], needs: list[bool]) -> Gradients:
    """An operator's gradients, with None put back for each that does not exist or was not needed."""
    each = iter(found)
    return tuple(
        next(each) if need and tensor is not None else None for tensor, need in zip(inputs, needs, strict=True)
    )


def recompute_pool(x: Tensor, mask: Tensor | None, channel_dim: int, weights: Weights, form: Form) -> Tensor:
    """The kernels' moments form wins at small sizes where plain PyTorch's does not."""
    if form == "moments":
        form = route.plain_form(route.sketch(x, channel_dim, weights)._replace(dtype=precise(x.dtype), rounding="none"))
    return plain.pool(x, mask, channel_dim, weights, form)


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


def save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, (backend, form, _, mask, channel_dim, rounding) = inputs[0], inputs[5:]
    ctx.save_for_backward(*inputs[:5], mask, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.choice = backend, form, is_channels_last(x, channel_dim), channel_dim, rounding
    ctx.passes = ctx.described = None


def operator_gradients(ctx: Any, dz: Tensor | None, _: None) -> Gradients:
    gradients = () if dz is None else pool_gradients(ctx, dz)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


torch.library.register_autograd(
    "soag::pool_forward", operator_gradients, setup_context=save_for_operator, lib=schemas.library
)
