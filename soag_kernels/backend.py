"""The passes that a backend provides. `cpu_backend` and `triton_backend` are modules that fit `Backend`.

Callers guarantee, so that no pass checks it again:

- `x` is [batch, channels, *image] with no size of zero, and dense: contiguous, or else channels-last.
  `dy` has its shape, type and memory order. Outputs like `x` come from `torch.empty_like(x)`.
- The weights are contiguous, on the device of `x`, and share one type, which may differ from that of `x`.
- Everything else is contiguous and *precise*: fp32, or fp64 for an fp64 `x`.
- Autocast is off, and nothing is recorded for autograd.

A pass never writes to its arguments.
"""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Form = Literal["moments", "streamed"]


class Weights(NamedTuple):
    """Both projections, or their gradients: [width, channels] or [width, channels, 1, 1], and [width]."""

    weight_a: Tensor
    weight_b: Tensor
    bias_a: Tensor | None
    bias_b: Tensor | None

    def empty_like(self) -> "Weights":
        """Room for gradients, with the parameters' own strides, as DistributedDataParallel expects."""
        weight_a, weight_b, bias_a, bias_b = self
        return Weights(
            torch.empty_like(weight_a),
            torch.empty_like(weight_b),
            None if bias_a is None else torch.empty_like(bias_a),
            None if bias_b is None else torch.empty_like(bias_b),
        )


def precise(dtype: torch.dtype) -> torch.dtype:
    """The type of the statistics of an input of this type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Backend(Protocol):
    """`dy` and `gate` are both given or both None. When given, `dx` includes the scale's `dy * (1 + gate)`."""

    def saved_spec(self, x: Tensor, width: int, form: Form) -> tuple[tuple[int, ...], torch.dtype]:
        """Shape and type of `stats` or `kept`. Sizes may be symbolic: branch on `channels` and `width` only."""

    def moments(self, x: Tensor) -> Tensor:
        """`stats`: each sample's mean and covariance, in the backend's own packing."""

    def contract(self, stats: Tensor, weights: Weights) -> Tensor:
        """`z`, [batch, width]."""

    def contract_backward(
        self, stats: Tensor, weights: Weights, dz: Tensor, need_input: bool, need_weights: bool
    ) -> tuple[Tensor | None, Weights | None]:
        """`dstats` in the backend's own packing, and the weights' gradients. Each is None unless needed."""

    def moments_backward(
        self, x: Tensor, stats: Tensor, dstats: Tensor, dy: Tensor | None, gate: Tensor | None
    ) -> Tensor:
        """`dx`."""

    def stream(self, x: Tensor, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        """`z`, and with `keep` the tensor `kept` for `stream_backward`, which may have no elements."""

    def stream_backward(
        self,
        x: Tensor,
        kept: Tensor,
        weights: Weights,
        dz: Tensor,
        dy: Tensor | None,
        gate: Tensor | None,
        need_input: bool,
        need_weights: bool,
    ) -> tuple[Tensor | None, Weights | None]:
        """`dx` and the weights' gradients. Each is None unless needed."""

    def scale(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """`y = x * (1 + gate)` and `gate = sigmoid(logits)`. `logits` is [batch, channels], of any float type."""

    def scale_backward(self, x: Tensor, dy: Tensor, gate: Tensor) -> Tensor:
        """`dlogits = gate * (1 - gate) * sum over pixels of dy * x`."""
