"""Adds up, in a fixed order, the partial sums of programs that split the pixels among them."""

import triton
import triton.language as tl

from .blocks import divide, load_matrix
from .launch import Chain
from .tiles import SUM_TILE, cdiv


@triton.jit
def add_up(
    parts_ptr: tl.tensor, entry: tl.tensor, parts: tl.tensor, size: tl.tensor, BLOCK_P: tl.constexpr
) -> tl.tensor:
    """Some entries of the sum of the rows of a matrix, [parts, size]."""
    totals = tl.zeros((BLOCK_P, entry.shape[0]), parts_ptr.dtype.element_ty)
    for start in range(0, parts, BLOCK_P):
        totals += load_matrix(parts_ptr, start + tl.arange(0, BLOCK_P)[:, None], entry[None, :], parts, size)
    return tl.sum(totals, 0)


@triton.jit(do_not_specialize=["splits"])
def _sum_kernel(
    parts_ptr: tl.tensor,
    total_ptr: tl.tensor,
    splits: tl.tensor,
    size: tl.tensor,
    BLOCK_C: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """`total`, [batch, size], from `parts`, [batch, splits, size]. A program owns some entries of one sample."""
    sample, block = divide(tl.program_id(0).to(tl.int64), tl.cdiv(size, BLOCK_C))
    entry = block * BLOCK_C + tl.arange(0, BLOCK_C)
    total = add_up(parts_ptr + sample * splits * size, entry, splits, size, BLOCK_P)
    tl.store(total_ptr + sample * size + entry, total, mask=entry < size)


def parts_of(chain: Chain, total: str, splits: int, size: int) -> str:
    """The buffer where programs leave their parts of `total`, [batch, size]. One split writes the total itself."""
    if splits == 1:
        return total
    chain.temporary(f"{total} parts", chain.problem.image.batch, splits, size)
    return f"{total} parts"


def plan_sum(chain: Chain, total: str, splits: int, size: int) -> None:
    if splits > 1:
        programs = chain.problem.image.batch * cdiv(size, SUM_TILE.channels)
        chain.add(_sum_kernel, programs, SUM_TILE, parts=f"{total} parts", total=total, splits=splits, size=size)
