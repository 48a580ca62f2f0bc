"""The streamed form in torch's operators. It keeps both projections, whose products have the reference's precision."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...operands import Gate, Problem, Running, Weights
from ...torch_internals import products_round
from ..gate import cast, shaped_like
from ..protocol import Passes

GEOMETRY = (1, 1), (0, 0), (1, 1), False, (0, 0), 1  # Stride, padding, dilation, transposed, output padding, groups.
# fp32 products of this many pixels are convolutions: oneDNN runs them twice as fast as MKL on Zen 5, and cuDNN may
# use TF32. Fewer do not repay a copy of the weights.
LEAST_ROWS = 100


def as_image(rows: Tensor) -> Tensor:
    """Contiguous rows as one channels-last image."""
    count, size = rows.shape
    return rows.as_strided((1, size, 1, count), (count * size, 1, count * size, size))


class Streamed(Passes):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.batch, self.channels, self.pixels, *_ = problem.image
        self.dtype = problem.product_type

    def convolves(self) -> bool:
        many = self.batch * self.pixels >= LEAST_ROWS
        return self.dtype == torch.float32 and (many or products_round(self.problem.device))

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """[batch, pixels, width]."""
        if not self.convolves():
            return F.linear(rows, weight.flatten(1), bias).view(self.batch, self.pixels, -1)
        image = torch.convolution(as_image(rows), weight.view(-1, self.channels, 1, 1), bias, *GEOMETRY)
        return image.flatten(2).mT.reshape(self.batch, self.pixels, -1).contiguous()

    def project_backward(self, rows: Tensor, weight: Tensor, upstream: Tensor, needs: Sequence[bool]) -> Sequence[Any]:
        """The gradients of `rows`, as [batch, pixels, channels], and of the weight and the bias."""
        flat = upstream.flatten(0, 1)
        dbias = flat.sum(0) if needs[1] else None  # oneDNN's own sum loses digits over millions of pixels.
        if not self.convolves():
            return upstream @ weight.flatten(1) if needs[0] else None, flat.T @ rows if needs[1] else None, dbias
        operands = as_image(flat), as_image(rows), weight.view(-1, self.channels, 1, 1)
        dimage, dweight, _ = torch.ops.aten.convolution_backward.default(*operands, None, *GEOMETRY, (*needs, False))
        return dimage.flatten(2).mT.reshape(self.batch, self.pixels, -1) if needs[0] else None, dweight, dbias

    def input(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """[batch × pixels, channels], with zeros at masked pixels."""
        rows = self.as_rows(x).mT.to(self.dtype, memory_format=torch.contiguous_format).contiguous().flatten(0, 1)
        return rows if mask is None else rows.where(mask.view(-1, 1), 0)

    def mean_share(self, total: Tensor, mask: Tensor | None) -> Tensor:
        """`total`, [batch, width], over each sample's number of real pixels, or 0 where it has none."""
        if mask is None:
            return total / self.pixels
        count = mask.flatten(1).sum(1, keepdim=True)
        return (total / count).where(count > 0, 0)

    def projections(self, x: Tensor, mask: Tensor | None, weights: Weights) -> tuple[Tensor, Tensor, Tensor]:
        """`z`, `U` and `V`."""
        rows, weights = self.input(x, mask), cast(weights, self.dtype)
        u, v = self.project(rows, *weights[::2]), self.project(rows, *weights[1::2])
        for each in (u, v) if mask is not None else ():
            each.masked_fill_(~mask.view(self.batch, -1, 1), 0)  # type: ignore[union-attr]
        products = (u.float() if self.dtype == torch.float16 else u) * v  # fp16 has too little range.
        return self.mean_share(products.sum(1).to(self.precise), mask), u, v

    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        z, *both = self.projections(x, mask, weights)
        return z, torch.stack(both) if keep else None

    def pool_backward(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: Weights,
        saved: Tensor | Sequence[Tensor],
        dz: Tensor,
        need_input: bool,
        need_weights: bool,
        dy: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> tuple[Tensor | None, Weights | None]:
        rows, share = self.input(x, mask), self.mean_share(dz, mask).to(self.dtype).unsqueeze(1)
        of_a, of_b = (
            self.project_backward(rows, weight.to(self.dtype), other * share, (need_input, need_weights))
            for weight, other in ((weights.weight_a, saved[1]), (weights.weight_b, saved[0]))
        )
        dx = None
        if need_input:
            dx, total = torch.empty_like(x), of_a[0].add_(of_b[0]).mT
            out, passed = self.as_rows(dx), None if dy is None else self.as_rows(dy)
            if passed is None or factor is None:
                out.copy_(total)
            else:
                torch.addcmul(total.to(x.dtype), passed, factor.to(x.dtype).unsqueeze(2), out=out)
            if mask is not None:
                torch.where(mask.view(self.batch, 1, -1), out, out.new_zeros(()) if passed is None else passed, out=out)
        return dx, shaped_like(Weights(of_a[1], of_b[1], of_a[2], of_b[2]), weights) if need_weights else None

    def layer(
        self,
        x: Tensor,
        mask: Tensor | None,
        weights: Weights,
        gate: Gate,
        running: Running,
        momentum: float,
        keep: bool,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The layer may keep the projections apart, which spares it a copy of both."""
        z, u, v = self.projections(x, mask, weights)
        factor, kept = self.gate(z, gate, running, momentum)
        return self.scale(x, mask, factor), (u, v, factor, *kept) if keep else ()

    def layer_backward(  # type: ignore[override]
        self, x: Tensor, mask: Tensor | None, weights: Weights, gate: Gate, running: Running, saved: Any, *rest: Any
    ) -> tuple[Tensor | None, Weights | None, Gate | None]:
        return super().layer_backward(x, mask, weights, gate, running, (saved[:2], *saved[2:]), *rest)
