"""Runs the pool and the scale along a chosen route."""

import torch
from torch import Tensor

from . import ops, passes, plain, routing
from .autograd import Pool, Scale, needs_gradient
from .backend import Weights
from .checks import check_operands, is_recorded
from .routing import Route


def pool(route: Route | None, x: Tensor, weights: Weights, linked: bool = False) -> tuple[Tensor, ...]:
    """`z`, and then any links for `scale`."""
    if route is None:
        return (torch.ops.soag.pool(x, *weights, routing.forced.backend, routing.forced.form, ops.BUILD),)
    if route.backend == "reference":
        return (plain.pool(x, weights, route.form),)
    x = passes.dense(x)
    if needs_gradient(x, *weights):
        return Pool.apply(x, *weights, (weights, route.backend, route.form, linked and x.requires_grad))
    return passes.pool_forward(routing.kernels(route.backend), route.form, x, weights, False)[:1]


def scale(route: Route, x: Tensor, logits: Tensor, links: list[Tensor]) -> Tensor:
    """`x * (1 + sigmoid(logits))` in a kernel, for a dense `x`."""
    logits = logits.contiguous()
    if needs_gradient(logits, *links):
        return Scale.apply(x, logits, route.backend, *links)
    return routing.kernels(route.backend).scale(x, logits)[0]


def second_order_pool(
    x: Tensor, weight_a: Tensor, weight_b: Tensor, bias_a: Tensor | None = None, bias_b: Tensor | None = None
) -> Tensor:
    """`(conv2d(x, weight_a, bias_a) * conv2d(x, weight_b, bias_b)).mean((2, 3))`, without the wide tensors.

    Args:
        x: [batch, channels, H, W] or [batch, channels, D, H, W], with any strides.
        weight_a, weight_b: [width, channels] or [width, channels, 1, 1], in the type of `x`, or in fp32 for a
            16-bit `x`.
        bias_a, bias_b: [width], or None.

    Returns:
        [batch, width] in fp32, or in fp64 for an fp64 `x`.
    """
    weights = Weights(weight_a, weight_b, bias_a, bias_b)
    if is_recorded(x):
        return pool(routing.choose(x, None), x, weights)[0]
    check_operands(x, weights, (torch.float32,))
    return pool(routing.choose(x, weights), x, weights)[0]
