"""The passes in C++, with some wide products left to torch. Fits `protocol.Backend`."""

import torch

from ... import _C
from ...operands import precise
from ..costs import Costs
from ..protocol import Passes, Problem
from .moments import Moments
from .products import Products, product_type
from .streamed import Streamed

# With AVX-512 the kernels' fp32 products keep up with oneDNN's, and need none of the copies around them.
OWN_PRODUCTS = _C.instruction_set().startswith("avx512")

# Least squares over hundreds of random shapes near the crossover, on two Zen 5 cores.
OWN = Costs(8.3, 610, 22.6, 7.7, 75, 32.6, 320, 650, -1670, -4e6)
# With torch's products: in fp32, in bf16, and in bf16 for an `x` that autocast rounds.
FP32 = Costs(9.0, 270, 29, 10.3, 120, 40, 1480, 1150, 1580, 5e7)
BF16 = Costs(6.8, 540, 20.4, 7.5, 74, 18.5, 300, 310, -2120, 10e7)
ROUNDED = Costs(8.5, 640, 21.7, 7.7, 75, 20.5, 400, 670, -2080, 12e7)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None


def has_own_products(problem: Problem) -> bool:
    return OWN_PRODUCTS and product_type(problem) != torch.bfloat16


def costs(problem: Problem) -> tuple[float, float]:
    if product_type(problem) == torch.bfloat16:
        return (BF16 if problem.dtype == torch.bfloat16 else ROUNDED).of(problem)
    return (OWN if OWN_PRODUCTS else FP32).of(problem)


def saved_spec(problem: Problem) -> tuple[tuple[int, ...], torch.dtype]:
    batch, channels, pixels, *_ = problem.image
    if problem.form == "moments":
        return (batch, _C.stats_size(int(channels))), precise(problem.dtype)
    stacked = _C.stacked_width(int(problem.width)) if has_own_products(problem) else 2 * problem.width
    return (batch * pixels, stacked), product_type(problem)


def plan(problem: Problem) -> Passes:
    if problem.form == "moments":
        return Moments(problem)
    return Streamed(problem) if has_own_products(problem) else Products(problem)
