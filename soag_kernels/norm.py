"""A norm for `z` that trains at any batch size."""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .torch_internals import CALLS, is_in_backward


class AnyBatchNorm1d(nn.BatchNorm1d):
    """`BatchNorm1d` for [batch, width], which also trains on batches too small to have statistics of their own.

    A training batch of fewer than `min_batch` samples joins the running statistics, and is normalised by those.
    """

    __constants__ = [*nn.BatchNorm1d.__constants__, "min_batch"]  # noqa: RUF012
    min_batch = 8

    def forward(self, z: Tensor) -> Tensor:
        if self.training and not self.track_running_stats:
            return F.batch_norm(z, None, None, self.weight, self.bias, True, 0.0, self.eps)
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training or mean is None or variance is None or count is None:
            return F.batch_norm(z, mean, variance, self.weight, self.bias, mean is None, 0.0, self.eps)
        return tracked(z, mean, variance, count, self.weight, self.bias, self.momentum, self.eps, self.min_batch)


@torch.fx.wrap
def tracked(
    z: Tensor,
    mean: Tensor,
    variance: Tensor,
    count: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | None,
    eps: float,
    min_batch: int,
) -> Tensor:
    """A training step. `torch.fx` cannot branch on the batch size, and TorchScript has no `super()`."""
    batch = z.shape[0]
    if batch == 0 or batch >= min_batch:
        count.add_(1)
        return F.batch_norm(
            z, mean, variance, weight, bias, True, 1 / float(count) if momentum is None else momentum, eps
        )
    if z.dim() != 2:
        raise ValueError(f"z has {z.dim()} dimensions, expected 2: [batch, width]")
    again = False
    if not torch.jit.is_scripting():
        again = is_in_backward()  # Checkpointing repeats the call, which must meet the statistics that it left.
    if not again:
        count.add_(1)
        join(z.detach(), mean, variance, count, 0.0 if momentum is None else momentum * batch / min_batch)
    # Autograd keeps the statistics, which the next call changes.
    return F.batch_norm(z, mean.clone(), variance.clone(), weight, bias, False, 0.0, eps)


def join(z: Tensor, mean: Tensor, variance: Tensor, count: Tensor, least: float) -> None:
    """Mixes a batch into the statistics. Early ones get an equal share, so that the starting values fade quickly."""
    z = z.to(torch.promote_types(mean.dtype, torch.float32))
    share = (count + 1).to(z.dtype).reciprocal().clamp(min=least)
    shift = z.mean(0) - mean
    variance.copy_((1 - share) * (variance + share * shift.square()) + share * z.var(0, correction=0))
    mean.copy_(mean + share * shift)


# On a large enough batch it is torch's own norm, which the kernels run themselves.
CALLS[AnyBatchNorm1d] = ((AnyBatchNorm1d, "forward", sys.modules[__name__]), (F, "batch_norm", F))
