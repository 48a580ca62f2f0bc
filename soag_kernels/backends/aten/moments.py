"""The moments form in torch's operators."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...operands import Weights
from ...torch_internals import has_fp64, products_round
from ..algebra import contract, counts, matrices, outer_filters, statistics
from ..gate import cast, shaped_like
from ..protocol import Passes, Problem


def statistics_type(problem: Problem) -> torch.dtype:
    """Filters that cancel a strong signal cost the moments twice the digits that they cost the reference."""
    return torch.float64 if problem.exact and has_fp64(problem.device) else torch.float32


class Moments(Passes):
    """It keeps [batch, 1 + channels, channels]: the mean above the covariance."""

    def working_type(self) -> torch.dtype:
        device = self.problem.device
        return torch.float64 if products_round(device) and has_fp64(device) else statistics_type(self.problem)

    def pool(self, x: Tensor, mask: Tensor | None, weights: Weights, keep: bool) -> tuple[Tensor, Tensor | None]:
        dtype, mask = self.working_type(), None if mask is None else mask.view(len(x), 1, -1)
        mean, covariance = statistics(self.as_rows(x).to(dtype), mask)
        z = contract(mean, covariance, cast(weights, dtype), mask).to(self.precise)
        return z, torch.cat((mean[:, None], covariance), 1).to(statistics_type(self.problem)) if keep else None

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
        dtype, mask = self.working_type(), None if mask is None else mask.view(len(x), 1, -1)
        saved, wide, dz = saved.to(dtype), cast(weights, dtype), dz.to(dtype)
        if mask is not None:
            dz = dz.where(mask.any(2), 0)
        (a, b), mean, covariance = matrices(wide), saved[:, 0], saved[:, 1:]
        du, dv = dz * F.linear(mean, b, wide.bias_b), dz * F.linear(mean, a, wide.bias_a)
        outer, dx, grads = outer_filters(a, b, len(x)), None, None
        if need_input:
            half = (a.T * dz[:, None]) @ b if outer is None else (dz @ outer).view_as(covariance)
            dx = self.input_gradient(x, mask, mean, torch.addmm(du @ a, dv, b), half + half.mT, dy, factor)
        if need_weights:
            if outer is None:
                da, db = ((F.linear(covariance, other) * dz[:, None]).sum(0).T for other in (b, a))
            else:
                summed = (dz.T @ covariance.flatten(1)).unflatten(1, covariance.shape[1:])
                da, db = (torch.stack((b, a), 1) @ summed).unbind(1)
            grads = Weights(torch.addmm(da, du.T, mean), torch.addmm(db, dv.T, mean), du.sum(0), dv.sum(0))
        return dx, grads and shaped_like(grads, weights)

    def input_gradient(
        self,
        x: Tensor,
        mask: Tensor | None,
        mean: Tensor,
        dmean: Tensor,
        matrix: Tensor,
        dy: Tensor | None,
        factor: Tensor | None,
    ) -> Tensor:
        """`(matrix (x − mean) + dmean) / pixels + dy factor`."""
        rows = self.as_rows(x)
        count, centred = counts(rows, mask), rows.to(mean.dtype, copy=True).sub_(mean[:, :, None])
        constant, matrix = dmean[:, :, None] / count, matrix / count
        if self.problem.image.channels_last:
            total = torch.baddbmm(constant.mT, centred.mT, matrix).mT
        else:
            total = torch.baddbmm(constant, matrix, centred)
        if dy is not None and factor is not None:
            total.addcmul_(centred.copy_(self.as_rows(dy)), factor.to(mean.dtype)[:, :, None])
        dx = torch.empty_like(x)
        self.as_rows(dx).copy_(total if mask is None else total.where(mask, 0 if dy is None else centred))
        return dx
