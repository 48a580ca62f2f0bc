"""The moments identity in torch's operators, which autograd can differentiate too."""

from torch import Tensor
from torch.nn import functional as F

from ..operands import Weights
from ..torch_internals import hint

# The most entries of K, [width, channels²], that are built at once: 32 MiB in fp32.
K_LIMIT = 2**23


def counts(rows: Tensor, mask: Tensor | None) -> Tensor | int:
    """What a mean over pixels divides by: a number, or [batch, 1, 1]."""
    return rows.shape[2] if mask is None else mask.sum(2, keepdim=True).clamp(min=1)


def statistics(rows: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and the covariance of `rows`, [batch, channels, pixels], under `mask`, [batch, 1, pixels]."""
    count = counts(rows, mask)
    mean = (rows if mask is None else rows.where(mask, 0)).sum(2, keepdim=True) / count
    centred = rows - mean if mask is None else (rows - mean).where(mask, 0)
    return mean[:, :, 0], centred @ centred.mT / count


def matrices(weights: Weights) -> tuple[Tensor, Tensor]:
    return weights.weight_a.flatten(1), weights.weight_b.flatten(1)


def outer_filters(a: Tensor, b: Tensor, batch: int) -> Tensor | None:
    """K[n] = A[n]ᵀ B[n], if it is worth building.

    Both orders take the same multiply-adds. Their element-wise work is width × channels × (channels or batch).
    """
    width, channels = hint(a.shape[0]), hint(a.shape[1])
    worth = width * channels * channels <= K_LIMIT and channels <= hint(batch)
    return (a[:, :, None] * b[:, None, :]).flatten(1) if worth else None


def contract(mean: Tensor, covariance: Tensor, weights: Weights, mask: Tensor | None) -> Tensor:
    """`z`, from operands of one type."""
    a, b = matrices(weights)
    outer = outer_filters(a, b, mean.shape[0])
    second = (F.linear(covariance, b) * a.T).sum(1) if outer is None else F.linear(covariance.flatten(1), outer)
    z = second + F.linear(mean, a, weights.bias_a) * F.linear(mean, b, weights.bias_b)
    return z if mask is None else z.where(mask.any(2), 0)
