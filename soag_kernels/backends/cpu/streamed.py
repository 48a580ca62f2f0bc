"""The streamed form in the C++ kernels. It keeps the projections, as recomputing them is slower."""

import torch
from torch import Tensor

from ... import _C
from ...operands import Weights, empty_like
from .gated import Gated


class Streamed(Gated):
    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        z = x.new_empty(self.batch, self.problem.width, dtype=self.precise)
        kept = z.new_empty(self.batch * self.pixels, _C.stacked_width(self.problem.width)) if keep else None
        _C.stream(self.image, x, mask, weights, kept, z)
        return z, kept

    def pool_backward(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: Weights,
        saved: Tensor,
        dz: Tensor,
        need_input: bool,
        need_weights: bool,
        dy: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> tuple[Tensor | None, Weights | None]:
        dx, grads = torch.empty_like(x) if need_input else None, empty_like(weights) if need_weights else None
        _C.stream_backward(self.image, x, mask, weights, saved, dz, dx, grads)
        if dx is not None and dy is not None:
            _C.scale(self.image, dy, mask, factor, dx, False, dx)
        return dx, grads
