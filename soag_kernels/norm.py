"""A norm for `z` that trains at any batch size."""

import torch
from torch import Tensor, nn


class AnyBatchNorm1d(nn.BatchNorm1d):
    """`BatchNorm1d` for [batch, width], which also trains on batches too small to have statistics of their own.

    A training batch of fewer than `min_batch` samples joins the running statistics, and is normalised by those.
    """

    min_batch = 8
    memory = 64  # How many samples the running statistics then average over.

    def forward(self, z: Tensor) -> Tensor:
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training or mean is None or variance is None or count is None or not 0 < len(z) < self.min_batch:
            return super().forward(z)
        with torch.no_grad():
            count.add_(1)
            share = count.reciprocal().clamp(min=len(z) / self.memory)
            spread, centre = torch.var_mean(z, 0, correction=0)
            variance.copy_((1 - share) * (variance + share * (centre - mean).square()) + share * spread)
            mean.copy_(mean + share * (centre - mean))
        return nn.functional.batch_norm(z, mean.clone(), variance.clone(), self.weight, self.bias, eps=self.eps)
