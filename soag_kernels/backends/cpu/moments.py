"""The moments form on CPUs. The kernels name the samples whose digits it lost, and those are done again.

They go through this form in fp64 first, at a few times the cost. What is lost even there takes the streamed form.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _C
from ...operands import Image, Weights, empty_like
from ..gate import cast
from ..protocol import Passes, Problem
from .gated import Gated
from .streamed import Streamed

# csrc/digits.h has the tests. In fp32, z is off by about 1e-7 of what they measure, and the contract allows 2e-5.
# Independent channels and random filters give a sample 1.25 √channels, and lose nothing, so its limit grows with that.
SAMPLE_LIMIT, SAMPLE_GROWTH = 32, 1.5
# A trained ResNet-20's filters reach 1.5 over a batch, and 9 on one image, which may lack what a filter looks for.
FILTER_LIMIT, SMALL_BATCH_ALLOWANCE = 6, 9
# Below this much cancellation, an entry that BatchNorm scales up is about as wrong in plain PyTorch.
MILD_LIMIT, BATCH_LIMIT = 1.5, 120
# The weights' gradients are off by 4e-7 of what this measures. That ResNet-20 reaches 31 on one image.
ALONE_LIMIT = 36
# A quarter of how many more of the statistics' last digits each type's contract allows than that of fp32.
SLACK = {torch.float32: 1, torch.float16: 48, torch.bfloat16: 256, torch.float64: 64}
FP64_SLACK = 2**29  # fp64 has this many more digits than fp32.
CHUNK_ELEMENTS = 2**21  # Of `x`, and of any projections, in one piece.


class Piece(NamedTuple):
    """Some pixels of some lost samples, in fp64, with passes for them. `share` is their part of each sample's mean."""

    samples: Tensor
    pixels: slice
    passes: Passes
    x: Tensor
    mask: Tensor | None
    share: Tensor | float


class Moments(Gated):
    def __init__(self, problem: Problem, slack: float | None = None) -> None:
        super().__init__(problem)
        rounded = SLACK[getattr(torch, problem.rounding)] if "16" in problem.rounding else 1
        self.slack = slack or max(SLACK[problem.dtype], rounded)
        sample = SAMPLE_LIMIT + SAMPLE_GROWTH * math.sqrt(self.channels)
        limits = sample, FILTER_LIMIT + SMALL_BATCH_ALLOWANCE / self.batch, MILD_LIMIT, BATCH_LIMIT, ALONE_LIMIT
        self.limits = tuple(self.slack * limit for limit in limits)
        self.stats_size = _C.stats_size(self.channels)

    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        stats = x.new_empty(self.batch, self.stats_size, dtype=self.precise)
        z = stats.new_empty(self.batch, self.problem.width)
        if lost := _C.pool(self.image, x, mask, weights, self.limits, stats, z):
            exact, total = cast(weights, torch.float64), torch.zeros_like(z, dtype=torch.float64)
            for piece in self.pieces(lost, x, mask):
                total[piece.samples] += piece.share * piece.passes.pool(piece.x, piece.mask, exact, False)[0]
            z[lost] = total[lost].to(z.dtype)
        return z, stats if keep else None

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
        lost = _C.pool_backward(self.image, x, mask, weights, saved, dz, dy, factor, dx, grads)
        if not lost:
            return dx, grads
        exact, totals = cast(weights, torch.float64), cast(grads, torch.float64) if grads else ()
        for samples, pixels, passes, rows, real, share in self.pieces(lost, x, mask):
            kept, upstream = passes.pool(rows, real, exact, True)[1], share * dz[samples].double()
            passed = None if dy is None else self.cut(dy, samples, pixels)
            gain = None if factor is None else factor[samples].double()
            assert kept is not None
            found, more = passes.pool_backward(
                rows, real, exact, kept, upstream, need_input, need_weights, passed, gain
            )
            if dx is not None and found is not None:
                self.as_rows(dx)[samples, :, pixels] = found.to(dx.dtype)
            for total, value in zip(totals, more or (), strict=True):
                if total is not None and value is not None:
                    total.add_(value)
        for grad, total in zip(grads or (), totals, strict=True):
            if grad is not None and total is not None:
                grad.copy_(total)
        return dx, grads

    def pieces(self, lost: list[int], x: Tensor, mask: Tensor | None) -> Iterator[Piece]:
        """The lost samples, in pieces small enough that memory does not grow with the image."""
        problem, last = self.problem, self.problem.dtype == torch.float64
        most_pixels = max(1, CHUNK_ELEMENTS // (self.channels + last * 2 * problem.width))
        for samples in torch.tensor(lost, device=x.device).split(max(1, most_pixels // self.pixels)):
            whole = None if mask is None else mask.view(self.batch, -1)[samples]
            for start in range(0, self.pixels, most_pixels):
                pixels = slice(start, start + most_pixels)
                rows, real = self.cut(x, samples, pixels), None if whole is None else whole[:, pixels].contiguous()
                share: Tensor | float = rows.shape[2] / self.pixels
                if whole is not None and real is not None:
                    share = real.sum(1, keepdim=True).double() / whole.sum(1, keepdim=True).clamp(min=1)
                image = Image(len(samples), self.channels, rows.shape[2], False, mask is not None)
                finer = Problem(image, problem.width, rows.dtype, x.device, "none", "streamed" if last else "moments")
                passes = Streamed(finer) if last else Moments(finer, self.slack * FP64_SLACK)
                yield Piece(samples, pixels, passes, rows, real, share)

    def cut(self, like_x: Tensor, samples: Tensor, pixels: slice) -> Tensor:
        rows = self.as_rows(like_x)[:, :, pixels].index_select(0, samples)
        return rows.double().contiguous()
