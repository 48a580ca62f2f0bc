"""The streamed form in torch's operators. Its convolutions are the reference's own, in type and precision.

It keeps both projections, [U V]. In backward, [U V] ⊙ dz is the gradient of [V U], so it meets the weights in the
other order, and the halves never change places.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...operands import Weights
from ..algebra import counts
from ..gate import cast, shaped_like
from ..protocol import Passes, Problem


class Streamed(Passes):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        batch, channels, pixels, channels_last, _ = problem.image
        self.dtype = problem.product_type
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.joins_weights = batch * pixels >= channels  # Joining the weights or the results costs a copy of them.

    def as_image(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """[batch, channels, 1, pixels], with zeros at masked pixels."""
        image = self.as_rows(x).mT[:, None].movedim(3, 1).to(self.dtype)
        return image if mask is None else image.where(mask.view(len(x), 1, 1, -1), 0)

    def filters(self, first: Tensor, second: Tensor) -> list[Tensor]:
        both = [weight.to(self.dtype).view(*weight.shape[:2], 1, 1) for weight in (first, second)]
        return [torch.cat(both)] if self.joins_weights else both

    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        image, (weight_a, weight_b, *given) = self.as_image(x, mask), cast(weights, self.dtype)
        biases = [image.new_zeros(self.problem.width) if bias is None else bias for bias in given]
        if self.joins_weights:
            both = F.conv2d(image, self.filters(weight_a, weight_b)[0], torch.cat(biases))
        else:
            pairs = zip(self.filters(weight_a, weight_b), biases, strict=True)
            both = torch.cat([F.conv2d(image, *pair) for pair in pairs], 1)
        both = both.contiguous(memory_format=self.layout)
        rows, mask = both[:, :, 0], None if mask is None else mask.view(len(x), 1, -1)
        if mask is not None:
            rows.masked_fill_(~mask, 0)
        u, v = rows.chunk(2, 1)
        products = (u.float() if self.dtype == torch.float16 else u) * v  # fp16 has too little range.
        z = (products.sum(2, keepdim=True).to(self.precise) / counts(rows, mask))[:, :, 0].contiguous()
        return z, both.as_strided((len(x), both[0].numel()), (both[0].numel(), 1)) if keep else None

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
        (batch, _, pixels, channels_last, _), image = self.problem.image, self.as_image(x, mask)
        both = saved.view(batch, 1, pixels, -1).movedim(3, 1) if channels_last else saved.view(batch, -1, 1, pixels)
        mask = None if mask is None else mask.view(batch, 1, -1)
        share = torch.cat((dz, dz), 1)[:, :, None] / counts(image[:, :, 0], mask)
        if mask is not None:
            share = share.where(mask.any(2, keepdim=True), 0)
        swapped, filters = both * share.to(self.dtype)[..., None], self.filters(weights.weight_b, weights.weight_a)
        options = (1, 1), (0, 0), (1, 1), False, (0, 0), 1, (need_input, need_weights, need_weights)
        dimages, dfilters, dbiases = zip(
            *[
                torch.ops.aten.convolution_backward(part, image, weight, weight.shape[:1], *options)
                for part, weight in zip(swapped.chunk(len(filters), 1), filters, strict=True)
            ],
            strict=True,
        )
        dx = grads = None
        if need_input:
            dx, total = torch.empty_like(x), sum(dimages[1:], dimages[0])[:, :, 0].to(x.dtype)
            out, passed = self.as_rows(dx), None if dy is None else self.as_rows(dy)
            if passed is None or factor is None:
                out.copy_(total)
            else:
                torch.addcmul(total, passed, factor.to(x.dtype)[:, :, None], out=out)
            if mask is not None:
                torch.where(mask, out, out.new_zeros(()) if passed is None else passed, out=out)
        if need_weights:
            if self.joins_weights:  # Gradients that shared memory would each keep the other's alive.
                dfilters, dbiases = ([half.clone() for half in each[0].chunk(2)] for each in (dfilters, dbiases))
            grads = shaped_like(Weights(dfilters[1], dfilters[0], dbiases[1], dbiases[0]), weights)
        return dx, grads
