"""The fused layer."""

import copy

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from . import functional, passes, plain, routing
from .backend import Weights
from .base import SoAGBase
from .checks import check_input, check_operands, check_weight_type, is_recorded
from .reference import SoAG
from .routing import Route

GLOBAL_HOOKS = (
    hooks._global_forward_pre_hooks,
    hooks._global_forward_hooks,
    hooks._global_backward_pre_hooks,
    hooks._global_backward_hooks,
)


def is_plain(projection: nn.Module) -> bool:
    """Whether calling this module would do nothing but a 1×1 convolution with its weight and bias."""
    return (
        type(projection) is nn.Conv2d
        and not (projection._forward_hooks or projection._forward_pre_hooks)
        and not (projection._backward_hooks or projection._backward_pre_hooks)
        and "forward" not in projection.__dict__
        and projection.kernel_size == projection.stride == (1, 1)
        and projection.padding == (0, 0)
        and projection.groups == 1
    )


def has_global_hooks() -> bool:
    """Leaves out the hooks by which `FlopCounterMode` tracks modules, so that it counts what really runs."""
    return any(GLOBAL_HOOKS) and any(
        getattr(hook, "__module__", None) != "torch.utils.module_tracker"
        for registered in GLOBAL_HOOKS
        for hook in registered.values()
    )


class FusedSoAG(SoAGBase):
    """Second-order attention guidance in fused kernels: a drop-in for `SoAG`, with the same `state_dict`.

        z = mean over pixels of proj_a(x) * proj_b(x)
        y = x + sigmoid(fc2(act(fc1(norm(z))))) * x

    `x` is [batch, channels, H, W] or [batch, channels, D, H, W]. `y` has its shape, type and layout.
    """

    def forward(self, x: Tensor) -> Tensor:
        weights = self._checked_weights(x)
        route = routing.choose(x, weights)
        if isinstance(weights, str):
            image = x.flatten(2, -2)
            return plain.scale(x, self._logits(plain.pool_product(self.proj_a(image), self.proj_b(image))))
        if route is None or route.backend == "reference":
            return plain.scale(x, self._logits(functional.pool(route, x, weights)[0]))

        dense = passes.dense(x)
        z, *links = functional.pool(route, dense, weights, linked=True)
        logits = self._logits(z)
        if type(logits) is not Tensor or logits.shape != x.shape[:2] or logits.device != x.device:
            return plain.scale(x, logits)  # A replaced gate may return anything that broadcasts.
        y = functional.scale(route, dense, logits, links)
        if dense is x:
            return y
        like_x = torch.empty_like(x)
        return y if like_x.stride() == y.stride() else like_x.copy_(y)

    def _checked_weights(self, x: Tensor) -> Weights | str:
        """The projections' weights, or the reason that the projections must be called as modules."""
        a, b = self.proj_a, self.proj_b
        if is_recorded(x):
            return "torch.fx and torch.jit.trace record only PyTorch's own operators"
        if not (is_plain(a) and is_plain(b)) or has_global_hooks():
            check_input(x, self.channels)
            return "a projection is hooked or replaced"
        weights = Weights(a.weight, b.weight, a.bias, b.bias)
        check_operands(x, weights)
        check_weight_type(x, weights.weight_a)
        return weights

    def _logits(self, z: Tensor) -> Tensor:
        """The gate, in its parameters' type even under autocast, so that `z` cannot overflow fp16."""
        fc1 = self.fc1
        # Reading `weight` would run any parametrisation a second time.
        parameter = next(fc1.parameters(), None)
        if parameter is not None and not isinstance(z, torch.fx.Proxy) and parameter.is_floating_point():
            z = z.to(parameter.dtype)
        with plain.autocast_off(z):
            return self.fc2(self.act(fc1(self.norm(z))))

    def __prepare_scriptable__(self) -> SoAG:
        """TorchScript cannot call the kernels, so it gets the reference, with the same children."""
        twin = copy.copy(self)
        twin.__class__ = SoAG  # type: ignore[assignment]
        return twin  # type: ignore[return-value]


def explain(layer: FusedSoAG | SoAG, x: Tensor) -> Route:
    """What `layer(x)` would run here and now: `.backend`, `.form` and `.reason`. Nothing is computed."""
    if isinstance(layer, SoAG):
        check_input(x, layer.channels)
        return Route("reference", "streamed", "SoAG is the reference layer, and always runs plain PyTorch.")
    if not isinstance(layer, FusedSoAG):
        raise TypeError(f"layer is a {type(layer).__name__}, expected a FusedSoAG or a SoAG")
    weights = layer._checked_weights(x)
    route = routing.choose(x, weights)
    return route or routing.resolve(x, weights, routing.forced.backend, routing.forced.form)  # type: ignore[arg-type]
