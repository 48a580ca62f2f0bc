"""What the compiler makes of the Triton kernels. No GPU is needed: see `triton_offline.py`."""

import json
import os

import pytest

pytest.importorskip("triton")

import triton_offline

from soag_kernels.backends.triton.tiles import TILES

SUITE = os.environ.get("SOAG_COMPILE", "quick")  # "cover" takes two minutes for each card, and "all" far longer.
FAULTS = {
    "needs more shared memory than consumer cards have": lambda k: k["shared"] > 101_376,
    "has a dot of the wrong precision": lambda k: set(k["fp32_dots"]) - {"tf32" if k["tf32"] else "tf32x3"},
    "uses atomics": lambda k: k["atomics"],
    "is replayed with another kernel or other arguments than Triton gave it": lambda k: not k["repeats"],
}
SLOW = {
    "spills registers": lambda k: k["spilled"],
    "has a dot that is not on tensor cores": lambda k: k["scalar_dots"] or (k["dots"] and not k["tensor_cores"]),
    "loads aligned tiles under 16 bytes at a time": lambda k: (
        k["aligned"] and (k["narrow_loads"] or not k["vector_loads"])
    ),
}


@pytest.mark.parametrize("arch", [90] if SUITE == "quick" else [80, 90, 120])
def test_the_kernels_compile_with_none_of_these_faults(arch):
    """One test for each card, so that parallel workers do not each compile everything."""
    built = [json.loads(line) for line in triton_offline.without_interpreter(triton_offline.__file__, str(arch), SUITE)]
    faults = FAULTS | (SLOW if arch < 120 else {})  # The tiles are sized for sm_80 and sm_90.
    assert not [f"{kernel} {fault}" for fault, found in faults.items() for kernel in built if found(kernel)]

    # The checks saw what they look for.
    assert all(kernel["fp32_dots"] for kernel in built if kernel["name"].startswith(("contract", "fc1", "gate")))
    assert any(kernel["tf32"] and kernel["fp32_dots"] for kernel in built)
    entries = {tuple(kernel["entry"]) for kernel in built if kernel["entry"]}
    assert {entry[0] for entry in entries} == {name for name, _ in TILES}
    if SUITE != "quick":
        assert entries == {(*key, most) for key, row in TILES.items() for most in row}
