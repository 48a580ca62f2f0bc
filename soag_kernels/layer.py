"""The fused layer."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from . import functional, passes, plain, routing, whole
from .backend import Weights, precise
from .base import SoAGBase
from .checks import autocast_enabled, check_input, check_operands, is_recorded
from .reference import SoAG
from .routing import Route

GATE = ("norm", "fc1", "act", "fc2")
NORMS = (nn.Identity, nn.BatchNorm1d, nn.LayerNorm)
FORWARDS: dict[type[nn.Module], object] = {kind: kind.forward for kind in (nn.Conv2d, nn.Linear, nn.ReLU, *NORMS)}
GLOBAL_HOOKS = (
    hooks._global_forward_pre_hooks,
    hooks._global_forward_hooks,
    hooks._global_backward_pre_hooks,
    hooks._global_backward_hooks,
)


def member(module: nn.Module, table: dict[str, Any], name: str) -> Any:
    """`getattr`, given the module's children or parameters. `nn.Module`'s own is a tenth of a small layer's time."""
    return table[name] if name in table and name not in module.__dict__ else getattr(module, name)


def is_stock(module: nn.Module) -> bool:
    """Whether calling this module would run torch's own `forward` for its class, and nothing else."""
    kind = type(module)
    return (
        FORWARDS.get(kind) is kind.forward
        and "forward" not in module.__dict__
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
    )


def is_plain(projection: nn.Module) -> bool:
    """Whether calling this module would do nothing but a 1×1 convolution with its weight and bias."""
    return (
        type(projection) is nn.Conv2d
        and is_stock(projection)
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

    _as_drawn = SoAG._as_drawn  # For TorchScript and torch.fx, which cannot record a kernel.

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._as_drawn(x)  # type: ignore[misc]
        else:  # TorchScript compiles only the branch above.
            return self._routed(x)

    def _routed(self, x: Tensor) -> Tensor:
        weights = self._checked_weights(x)
        route = routing.choose(x, weights)
        if weights is None or (route and route.backend == "reference" and route.form == "streamed"):
            if is_recorded(x):
                return self._as_drawn(x)  # type: ignore[misc]
            image = x.flatten(2, -2)
            u, v = self.proj_a(image), self.proj_b(image)
            return plain.scale(x, self._logits(plain.pool_product(u, v), torch.promote_types(u.dtype, v.dtype)))
        if route is None or route.backend == "reference":
            return plain.scale(x, self._logits(functional.pool(route, x, weights)[0], x.dtype))

        dense = passes.dense(x)
        gate = self._stock_gate(x, weights) if route.backend == "cpu" else None
        if gate and type(member(self, self._modules, "norm")) is nn.Identity:
            y = whole.layer(route.form, dense, weights, gate)
        else:
            z, *links = functional.pool(route, dense, weights, linked=True)
            if gate:
                with plain.autocast_off(z):
                    y = whole.gate_and_scale(dense, self.norm(z), gate, links)
            else:
                logits = self._logits(z, x.dtype)
                if type(logits) is not Tensor or logits.shape != dense.shape[:2] or logits.device != dense.device:
                    return plain.scale(x, logits)  # A replaced gate may return anything that broadcasts.
                y = functional.scale(route, dense, logits, links)
        if dense is x:
            return y
        like_x = torch.empty_like(x)
        return y if like_x.stride() == y.stride() else like_x.copy_(y)

    def _checked_weights(self, x: Tensor) -> Weights | None:
        """The projections' weights, or None if the projections must be called as modules."""
        if is_recorded(x):
            return None
        a, b = member(self, self._modules, "proj_a"), member(self, self._modules, "proj_b")
        if not (is_plain(a) and is_plain(b)) or has_global_hooks():
            check_input(x, self.channels)
            return None
        weights = Weights(
            member(a, a._parameters, "weight"),
            member(b, b._parameters, "weight"),
            member(a, a._parameters, "bias"),
            member(b, b._parameters, "bias"),
        )
        check_operands(x, weights)
        return weights

    def _stock_gate(self, x: Tensor, weights: Weights) -> whole.Gate | None:
        """The parameters of `fc1` and `fc2`, unless they must be called as modules."""
        norm, fc1, act, fc2 = [member(self, self._modules, name) for name in GATE]
        if type(norm) not in NORMS or (type(fc1), type(act), type(fc2)) != (nn.Linear, nn.ReLU, nn.Linear):
            return None
        if not (is_stock(norm) and is_stock(fc1) and is_stock(act) and is_stock(fc2)):
            return None
        gate = whole.Gate(*[member(fc, fc._parameters, name) for fc in (fc1, fc2) for name in ("weight", "bias")])
        dtype, device = torch.float32 if x.dtype != torch.float64 and autocast_enabled(x) else x.dtype, x.device
        for tensor in gate:
            if type(tensor) not in routing.ORDINARY or tensor.dtype != dtype or tensor.device != device:
                return None
        if type(norm) is not nn.Identity:  # The kernels need its output as an ordinary tensor, in the pool's type.
            affine = [member(norm, norm._parameters, name) for name in ("weight", "bias")]
            if dtype != precise(dtype) or routing.obstacle(*affine, *norm._buffers.values()):
                return None
        width, hidden = weights.weight_a.shape[0], gate.weight1.shape[0]
        shapes = gate.weight1.shape, gate.bias1.shape, gate.weight2.shape, gate.bias2.shape
        fits = hidden and shapes == ((hidden, width), (hidden,), (x.shape[1], hidden), (x.shape[1],))
        return gate if fits and not routing.obstacle(*gate) else None

    def _logits(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        """The gate, on `z` in `dtype`, the projections' type. Under autocast, fp32 parameters keep it in fp32."""
        if autocast_enabled(z) and dtype != torch.float64:
            if all(each.dtype == torch.float32 for fc in (self.fc1, self.fc2) for each in fc.parameters()):
                with plain.autocast_off(z):
                    return self._logits(z, torch.float32)
            dtype = torch.get_autocast_dtype(z.device.type)
        if z.dtype != dtype:
            z = z.to(dtype)
        for name in GATE:
            z = member(self, self._modules, name)(z)
        return z


def explain(layer: FusedSoAG | SoAG, x: Tensor) -> Route:
    """What `layer(x)` would run here and now: `.backend`, `.form` and `.reason`. Nothing is computed."""
    if isinstance(layer, SoAG):
        check_input(x, layer.channels)
        return Route("reference", "streamed", "SoAG is the reference layer, and always runs plain PyTorch.")
    if not isinstance(layer, FusedSoAG):
        raise TypeError(f"layer is a {type(layer).__name__}, expected a FusedSoAG or a SoAG")
    weights = layer._checked_weights(x)
    return routing.choose(x, weights) or routing.choose_registered(
        x, cast(Weights, weights), routing.forced.backend, routing.forced.form
    )
