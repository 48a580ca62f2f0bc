"""The pool as a function, and what a call would run."""

import torch
from torch import Tensor

from . import children
from .base import PoolBase, SoAGBase
from .engine import autograd, plain, route
from .engine.route import Route
from .operands import Weights, is_recorded
from .reference import SoAG

MIXABLE = (torch.float32,)


def second_order_pool(
    x: Tensor,
    weight_a: Tensor,
    weight_b: Tensor,
    bias_a: Tensor | None = None,
    bias_b: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    channel_dim: int = 1,
) -> Tensor:
    """`(conv2d(x, weight_a, bias_a) * conv2d(x, weight_b, bias_b)).mean((2, 3))`, without the wide tensors.

    Args:
        x: Of rank 3 or more, with any strides, and its channels on `channel_dim`, which is 1 or -1.
        weight_a, weight_b: [width, channels] or [width, channels, 1, 1], in the type of `x`, or in fp32 for a
            16-bit `x`.
        bias_a, bias_b: [width], or None.
        mask: Bool, in the shape of `x` less its channel axis. The mean is over the positions where it is True.

    Returns:
        [batch, width] in fp32, or in fp64 for an fp64 `x`.
    """
    weights = Weights(weight_a, weight_b, bias_a, bias_b)
    if is_recorded(x):
        route.as_drawn(x)  # Refuses a forced route.
        return plain.pool_streamed(x, mask, channel_dim, *weights)
    return autograd.pool(route.choose(x, mask, channel_dim, weights, None, MIXABLE), x, mask, weights)


def explain(layer: PoolBase, x: Tensor, mask: Tensor | None = None) -> Route:
    """What `layer(x, mask)` would run here and now. Nothing is computed."""
    if not isinstance(layer, PoolBase):
        raise TypeError(f"layer is a {type(layer).__name__}, expected a FusedSoAG, a SoAG or a SecondOrderPool")
    if isinstance(layer, SoAG):
        reason = "SoAG is the reference layer, and always runs plain PyTorch."
        found = Route("reference", "streamed", "modules", "modules", reason)
    else:
        gated = isinstance(layer, SoAGBase) and layer.gate is None
        found = route.choose(x, mask, layer.channel_dim, *children.read(layer, gated)).route
    if found.mode == "modules":
        layer._check(x, mask)
    return found if isinstance(layer, SoAGBase) else found._replace(gate="none")
