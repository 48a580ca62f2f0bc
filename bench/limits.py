"""The least time that this machine could take for a layer, from its measured copy and product rates."""

import math

import torch
from soag_kernels.ops import flops

from soag_kernels import SoAG

from .results import Results, Row
from .suites import Case


def input_bytes(case: Case) -> int:
    return math.prod(case.shape) * (4 if case.precision == "fp32" else 2)


def rate(row: Row, rival: str) -> float:
    """Bytes read and written a second by a copy, or operations a second by a product."""
    work = input_bytes(row.case) if rival == "copy" else math.prod(row.case.shape) * row.case.width
    return 2 * work / row.seconds(rival)


def necessary(case: Case) -> tuple[int, int]:
    """Bytes and operations, in whichever form needs fewer.

    Forward reads `x` and the parameters, and writes `y`. Backward reads them again, with `dy`, and writes gradients.
    """
    x, layer = torch.empty(case.shape, device="meta"), SoAG(case.shape[1], case.width, device="meta")
    pool = min(
        flops(x, case.width, form) + case.training * flops(x, case.width, form, True, True)
        for form in ("moments", "streamed")
    )
    gate = 2 * case.shape[0] * (layer.fc1.weight.numel() + layer.fc2.weight.numel())
    parameters = sum(map(torch.numel, layer.parameters())) * (2 if case.precision == "bf16" else 4)
    images, uses = (5, 3) if case.training else (2, 1)
    return images * input_bytes(case) + uses * parameters, pool + uses * gate


def least_seconds(case: Case, results: Results) -> float:
    """Takes the best rates that could apply: of any copy as large as `x`, and of any product as precise."""
    rows = results.suites["machine"]
    copies = [row for row in rows if "copy" in row.case.rivals]
    size = min(input_bytes(case), max(input_bytes(row.case) for row in copies))
    bandwidth = max(rate(row, "copy") for row in copies if input_bytes(row.case) >= size)
    products = [row for row in rows if row not in copies and (case.precision != "fp32" or row.case.precision == "fp32")]
    moved, operations = necessary(case)
    return max(moved / bandwidth, operations / max(rate(row, rival) for row in products for rival in row.case.rivals))
