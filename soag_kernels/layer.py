"""The fused layer."""

import torch
from torch import Tensor

from . import children
from .base import SoAGBase
from .engine import autograd, plain, route
from .operands import autocast_enabled, is_recorded
from .reference import SoAG


class FusedSoAG(SoAGBase):
    """Second-order attention guidance in fused kernels: a drop-in for `SoAG`, with the same `state_dict`.

        z = mean over positions of proj_a(x) * proj_b(x)
        y = x * (low + (high - low) * sigmoid(fc2(act(fc1(norm(z))))))

    `x` has a batch axis, a channel axis at `channel_dim`, and one or more others. `y` has its shape, type and layout.
    `mask` is bool, in the shape of `x` less its channel axis. Where it is False, `x` passes unpooled and unchanged.
    """

    _as_drawn = SoAG._as_drawn  # For TorchScript and torch.fx, which cannot record a kernel.

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if torch.jit.is_scripting():
            return self._as_drawn(x, mask)  # type: ignore[misc]
        else:  # TorchScript compiles only the branch above.
            weights, gate = children.read(self, self.gate is None)
            plan = route.choose(x, mask, self.channel_dim, weights, gate)
            if plan.route.gate == "fused":
                return autograd.layer(plan, x, mask, weights, gate)  # type: ignore[arg-type]
            if is_recorded(x):
                return self._as_drawn(x, mask)  # type: ignore[misc]
            z, dtype = autograd.pool_of(self, plan, x, mask, weights)
            return plain.scaled(x, self._factor_in(z, dtype), mask, self.channel_dim)

    def _factor_in(self, z: Tensor, dtype: torch.dtype) -> Tensor:
        """The gate, on `z` in `dtype`, the projections' type. Under autocast, fp32 parameters keep it in fp32."""
        if autocast_enabled(z) and dtype != torch.float64:
            if all(each.dtype == torch.float32 for fc in (self.fc1, self.fc2) for each in fc.parameters()):
                with plain.autocast_off(z):
                    return self._factor(z.float())
            dtype = torch.get_autocast_dtype(z.device.type)
        return self._factor(z.to(dtype))
