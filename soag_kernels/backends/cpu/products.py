"""Plain matrix products on CPUs, through the faster of torch's two libraries.

`torch.mm` calls MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch also ships, is twice as fast
there once a product is large enough to repay its set-up.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import _C

# oneDNN overtakes MKL at about 32 × 512 × 256 multiply-adds on Zen 5.
LEAST_MULTIPLY_ADDS = 2**22
HAS_ONEDNN = torch.backends.mkldnn.is_available() and _C.instruction_set().startswith("avx512")


def suits_onednn(rows: Tensor, matrix: Tensor) -> bool:
    """Other types are oneDNN's already, or MKL's alone. A few rows do not repay oneDNN's copy of the matrix."""
    return (
        HAS_ONEDNN
        and bool(torch.backends.mkldnn.enabled)
        and rows.dtype == matrix.dtype == torch.float32
        and rows.shape[0] >= 8
        and all(each.is_contiguous() or each.t().is_contiguous() for each in (rows, matrix))
    )


def linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on matrices, without autograd."""
    if rows.numel() * matrix.shape[0] < LEAST_MULTIPLY_ADDS or not suits_onednn(rows, matrix):
        return F.linear(rows, matrix, bias)
    if not rows.is_contiguous():  # oneDNN needs it so, and torch's own transposing copy uses one thread.
        transposed, rows = rows, rows.new_empty(rows.shape)
        _C.swap_layout((1, rows.shape[1], rows.shape[0], False), transposed, rows)
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")
