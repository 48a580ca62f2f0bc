"""The streamed form with torch's products, for processors and types where those may beat the kernels'.

Pixel rows times the stacked weights [A; B] give both projections, [U V]. In backward,
[U V] ⊙ dz is the gradient of [V U], so it meets the weights stacked the other way, and the halves never change places.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ... import _C
from ...operands import Weights, empty_like, precise
from ...torch_internals import cpu_has_bf16
from ..protocol import Problem
from .gated import Gated

# Without a backward pass, projections are made for as many samples at a time as fit in this many elements, or in
# twice the weights', which each product copies.
CHUNK_ELEMENTS = 2**21


def product_type(problem: Problem) -> torch.dtype:
    """fp16 has too little range for `dz / pixels`, and bf16 products are slow without instructions for them."""
    rounds = problem.dtype == torch.bfloat16 or problem.rounding == "bfloat16"
    return torch.bfloat16 if rounds and cpu_has_bf16() else precise(problem.dtype)


def project(rows: Tensor, matrices: list[Tensor], biases: list[Tensor | None]) -> Tensor:
    """[U V]. Joining either the weights or the results costs a copy, so it joins the smaller."""
    if rows.shape[0] < rows.shape[1]:
        return torch.cat([linear(rows, matrix, bias) for matrix, bias in zip(matrices, biases, strict=True)], 1)
    bias = torch.cat([rows.new_zeros(len(matrices[0])) if half is None else half for half in biases])
    return linear(rows, torch.cat(matrices), bias)


class Products(Gated):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.dtype, self.channels_last = product_type(problem), problem.image.channels_last or self.pixels == 1
        self.step = max(1, max(CHUNK_ELEMENTS // (2 * problem.width), 2 * self.channels) // self.pixels)
        self.projected = self.batch, 2 * problem.width, self.pixels, True

    def to_rows(self, x: Tensor, batch: int) -> Tensor:
        """[batch × pixels, channels], in the products' type."""
        shape = batch * self.pixels, self.channels
        if self.channels_last:
            return x.as_strided(shape, (self.channels, 1)).to(self.dtype)
        rows = x.new_empty(shape)
        _C.swap_layout((batch, self.channels, self.pixels, False), x, rows)
        return rows.to(self.dtype)

    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        matrices = [weight.flatten(1).to(self.dtype) for weight in weights[:2]]
        biases = [None if bias is None else bias.to(self.dtype) for bias in weights[2:]]
        z = x.new_empty(self.batch, self.problem.width, dtype=self.precise)
        if keep or self.step >= self.batch:
            projections = project(self.to_rows(x, self.batch), matrices, biases)
            _C.pool_product(self.projected, projections, mask, z)
            return z, projections if keep else None
        for start in range(0, self.batch, self.step):
            some = slice(start, start + self.step)
            samples, real = self.as_rows(x)[some], None if mask is None else mask.view(self.batch, -1)[some]
            projections = project(self.to_rows(samples, len(samples)), matrices, biases)
            _C.pool_product((len(samples), *self.projected[1:]), projections, real, z[some])
        return z, None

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
        counts = self.pixels if mask is None else mask.view(self.batch, -1).sum(1, keepdim=True)
        swapped = torch.empty_like(saved)
        _C.scale(self.projected, saved, mask, torch.cat((dz, dz), 1).div_(counts), None, True, swapped)
        dx = self.input_gradient(x, swapped, weights) if need_input else None
        if dx is not None and dy is not None:
            _C.scale(self.image, dy, mask, factor, dx, False, dx)
        return dx, self.weight_gradients(x, mask, swapped, weights) if need_weights else None

    def input_gradient(self, x: Tensor, swapped: Tensor, weights: Weights) -> Tensor:
        b, a = (weight.flatten(1).to(self.dtype) for weight in (weights.weight_b, weights.weight_a))
        if swapped.shape[0] < self.channels // 2:  # Splitting the gradients copies less than joining the weights.
            dv, du = (half.contiguous() for half in swapped.chunk(2, 1))
            rows = linear(dv, b.T).add_(linear(du, a.T)).to(x.dtype)
        else:
            rows = linear(swapped, torch.cat((b, a)).T).to(x.dtype)
        if self.channels_last:
            return rows.as_strided(x.shape, x.stride())
        dx = torch.empty_like(x)
        _C.swap_layout((self.batch, self.channels, self.pixels, True), rows, dx)
        return dx

    def weight_gradients(self, x: Tensor, mask: Tensor | None, swapped: Tensor, weights: Weights) -> Weights:
        grads, rows = empty_like(weights), self.to_rows(x, self.batch)
        products = linear(swapped.T, rows.T)
        # Masked pixels meet zeros. One that is not finite spoils a whole column, and only then is `x` copied.
        if mask is not None and not products[0].isfinite().all():
            products = linear(swapped.T, rows.where(mask.view(-1, 1), 0).T)
        halves, sums = products.chunk(2), swapped.sum(0).chunk(2)
        for grad, value in zip(grads, (halves[1], halves[0], sums[1], sums[0]), strict=True):
            if grad is not None:
                grad.copy_(value.view_as(grad))
        return grads
