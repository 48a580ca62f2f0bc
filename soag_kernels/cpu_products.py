"""Plain matrix products on CPUs, through the faster of torch's two libraries.

`torch.mm` calls MKL, which leaves AVX-512 unused on AMD processors. oneDNN, which torch also ships, is twice as fast
there once a product is large enough to repay its set-up.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _C

# oneDNN overtakes MKL at about 32 × 512 × 256 multiply-adds on Zen 5.
LEAST_MULTIPLY_ADDS = 2**22
HAS_ONEDNN = torch.backends.mkldnn.is_available() and _C.instruction_set().startswith("avx512")


def onednn_wins(rows: int, matrix: Tensor) -> bool:
    return (
        HAS_ONEDNN
        and rows * matrix.numel() >= LEAST_MULTIPLY_ADDS
        and rows >= 16
        and matrix.dtype == torch.float32
        and torch.backends.mkldnn.enabled
    )


def linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without autograd. `rows` and `matrix` are each contiguous, or the transpose of contiguous."""
    if not onednn_wins(rows.shape[0], matrix):
        return F.linear(rows, matrix, bias)
    if not rows.is_contiguous():  # oneDNN needs it so, and torch's own transposing copy uses one thread.
        transposed, rows = rows, rows.new_empty(rows.shape)
        _C.swap_layout(transposed[None], rows)
    return torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")
