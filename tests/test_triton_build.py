"""What the compiler makes of the Triton kernels. No GPU is needed: see `triton_offline.py`."""

import functools
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("triton")

from soag_kernels.triton_backend.tiles import TILES

HERE = Path(__file__).parent
SUITE = os.environ.get("SOAG_COMPILE", "cover")  # "all" takes about ten minutes.
every_arch = pytest.mark.parametrize("arch", [80, 90, 120])
tuned_archs = pytest.mark.parametrize("arch", [80, 90])


@functools.cache
def built(arch, suite=SUITE):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(HERE.parent), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, HERE / "triton_offline.py", str(arch), suite]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def offenders(arch, offends):
    return "\n".join(str(kernel) for kernel in built(arch) if offends(kernel))


@every_arch
def test_every_tile_of_the_table_compiles(arch):
    compiled = {(kernel["name"], kernel["itemsize"], tuple(kernel["tile"])) for kernel in built(arch)}
    table = [(*key, tile) for key, row in TILES.items() for tile in row.values()]
    assert [entry for entry in table if entry not in compiled] == []


@every_arch
def test_shared_memory_fits_consumer_cards(arch):
    assert not offenders(arch, lambda kernel: kernel["shared"] > 101_376)


@every_arch
def test_fp32_dots_are_plain_tf32_only_in_the_streamed_form_when_allowed(arch):
    assert all(kernel["fp32_dots"] for kernel in built(arch) if kernel["name"].startswith("contract"))
    assert any(kernel["tf32"] for kernel in built(arch))
    assert not offenders(arch, lambda kernel: set(kernel["fp32_dots"]) - {"tf32" if kernel["tf32"] else "tf32x3"})


@every_arch
def test_no_kernel_uses_atomics(arch):
    assert not offenders(arch, lambda kernel: kernel["atomics"])


@tuned_archs
def test_no_kernel_spills_registers(arch):
    assert not offenders(arch, lambda kernel: kernel["spilled"])


@tuned_archs
def test_every_dot_runs_on_tensor_cores(arch):
    with_dots = [kernel for kernel in built(arch) if kernel["name"].startswith(("moments", "contract", "stream"))]
    assert not [kernel for kernel in with_dots if kernel["scalar_dots"] or not kernel["tensor_cores"]]


@tuned_archs
def test_aligned_tiles_load_16_bytes_at_a_time(arch):
    assert not offenders(arch, lambda k: k["aligned"] and (k["narrow_loads"] or not k["vector_loads"]))


def test_a_repeated_launch_gets_the_kernel_and_arguments_that_triton_would_give_it():
    assert not offenders(90, lambda kernel: not kernel["repeats"])


def test_fifty_image_sizes_and_a_short_batch_compile_a_handful_of_kernels():
    assert max(Counter(kernel["name"] for kernel in built(90, "sizes")).values()) <= 4
