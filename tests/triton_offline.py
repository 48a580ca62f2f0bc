"""Compile what the Triton passes launch, for a GPU that is not there, and print a JSON line about each kernel.

    python tests/triton_offline.py 90 [quick | cover | all]

The real launchers run on meta tensors, and Triton specialises and compiles as it would for a card. Only the last step,
loading and starting the binary, is replaced. The process must not have `TRITON_INTERPRET` set.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from soag_kernels.backends import triton as backend
from soag_kernels.backends.triton import launch
from soag_kernels.operands import Gate, Image, Problem, Rule, Running, Weights

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
BOTH = ("moments", "streamed")


class Case(NamedTuple):
    channels: int
    dtype: torch.dtype
    channels_last: bool
    pixels: int = 1024
    width: int = 512
    batch: int = 128
    norm: str | None = "batch"  # None is the pool alone, with no biases.
    activation: str = "relu"
    masked: bool = False
    rounding: str = "none"
    weight_dtype: torch.dtype = F32
    forms: tuple[str, ...] = BOTH

    @property
    def aligned(self):
        return self.channels % 16 == self.width % 16 == self.pixels % 16 == 0


# Every kernel: whole samples, split ones under a long mask, and sizes of 1, which Triton makes constants.
QUICK = [
    Case(16, BF16, True, forms=("moments",)),
    Case(16, BF16, False, 4096, batch=2, norm="layer", activation="silu", masked=True, forms=("moments",)),
    Case(16, F32, True, masked=True, rounding="tf32", forms=("streamed",)),
]
ONES = Case(1, F16, False, pixels=1, width=1, batch=1, norm="running", masked=True, weight_dtype=F16)

# Every tile of the table, with each type and layout on both the narrow and the wide code paths.
COVER = [
    *QUICK,
    ONES,
    ONES._replace(norm=None, masked=False),
    Case(16, BF16, True, forms=("streamed",)),
    Case(32, BF16, False, pixels=256, masked=True),
    Case(64, F16, True, pixels=64),
    Case(16, F32, False),
    Case(32, F32, True, pixels=256),
    Case(64, F32, False, pixels=64, masked=True),
    *[Case(size, dtype, True, 4096, forms=("moments",)) for size in (8, 16, 32, 64) for dtype in (BF16, F32)],
    Case(64, BF16, True, norm=None, forms=("streamed",)),
    Case(256, BF16, True, masked=True),
    Case(2048, F32, True, norm="none"),
    Case(2048, F16, False, pixels=49),
    Case(100, F32, False, pixels=196, masked=True),
    Case(2048, F32, False, rounding="tf32", forms=("streamed",)),
]

# One layer meets 50 image sizes, and a short last batch.
SIZES = [Case(16, BF16, True, side * side, batch=batch) for side, batch in itertools.product(range(7, 57), (256, 3))]


def every_case():
    """Every tile in every type and layout, with and without a mask, and odd sizes."""
    yield from COVER
    sizes = [(16, 1024), (32, 256), (64, 64), (64, 1024), (256, 1024), (2048, 49), (24, 49), (100, 196)]
    for (channels, pixels), dtype, last, masked in itertools.product(sizes, (F32, BF16, F16), *[(False, True)] * 2):
        case = Case(channels, dtype, last, pixels, masked=masked, weight_dtype=BF16 if dtype == BF16 else F32)
        yield case
        if channels <= 64:
            yield case._replace(batch=2, forms=("streamed",))
        if dtype == F32:
            yield case._replace(rounding="tf32", forms=("streamed",))
    yield Case(16, BF16, False, pixels=2**32, batch=2, masked=True)


def steps(case):
    """For each form, a function that runs it forward and backward, on tensors that have no values."""
    empty = partial(torch.empty, device="meta")
    batch, channels, width, hidden = case.batch, case.channels, case.width, max(case.width // 2, 1)
    x = empty(batch * channels * case.pixels, dtype=case.dtype)
    mask = empty(batch, case.pixels, dtype=torch.bool) if case.masked else None
    parameter = partial(empty, dtype=case.weight_dtype)
    weights = Weights(*[parameter(width, channels)] * 2, *[parameter(width) if case.norm else None] * 2)
    affine = [None if case.norm == "none" else parameter(width)] * 2
    gate = Gate(*affine, parameter(hidden, width), parameter(hidden), parameter(channels, hidden), parameter(channels))
    running = Running(*affine, empty((), dtype=torch.int64)) if case.norm in ("batch", "running") else Running()
    rule = case.norm and Rule(case.norm, 1e-5, case.activation, 1, 2)

    def step(passes):
        if rule:
            _, saved = passes.layer(x, mask, weights, gate, running, 0.1, True)
            passes.layer_backward(x, mask, weights, gate, running, saved, x, True, True, True)
        else:
            z, saved = passes.pool(x, mask, weights, True)
            passes.pool_backward(x, mask, weights, saved, z, True, True)

    image = Image(batch, channels, case.pixels, case.channels_last, case.masked)
    for form in case.forms:
        yield partial(step, backend.plan(Problem(image, width, x.dtype, x.device, case.rounding, form, rule, hidden)))


def without_interpreter(*arguments, **variables):
    """The lines that Python prints, in a process where Triton compiles."""
    here = Path(__file__).parent
    paths = os.pathsep.join(filter(None, (str(here.parent), str(here), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths} | variables
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def pretend_to_have(arch):
    """Returns the list that gets each launch's compiled kernel, grid and arguments."""
    launches = []

    def start(kernel, *arguments):
        launches.append((kernel, arguments[:3], arguments[9:]))

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    CompiledKernel._init_handles = lambda kernel: None
    CompiledKernel.run = property(lambda kernel: partial(start, kernel))
    return launches


def narrow_loads(kernel):
    """Loads of a whole tile at under 16 bytes a thread, from the layouts and vector sizes that the compiler chose."""
    ttgir, found = kernel.asm["ttgir"], []
    vectors = dict(re.findall(r"(#blocked\d*) = #ttg.blocked<{sizePerThread = \[(\d+, \d+)\]", ttgir))
    load = r"%(\w+) = (?:tt.load|ttg.async_copy_global_to_local) .*?tensor<(\d+)x(\d+)x!tt.ptr<b?f(\d+)>, (#\w+)>"
    loads = re.findall(load, ttgir)
    for name, rows, columns, bits, layout in loads:
        each_thread = int(rows) * int(columns) * int(bits) // (32 * kernel.metadata.num_warps)
        vector = max(map(int, vectors.get(layout, "1").split(","))) * int(bits)
        # The moments kernel gathers 16 scattered `values` for its shift.
        if "1" not in (rows, columns) and vector < min(128, each_thread) and not name.startswith("values"):
            found.append(f"{name}: {rows}x{columns}")
    return found if loads else ["no tile load was recognised"]


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    dots = re.findall(r"= tt\.dot (.*)", kernel.asm["ttir"])
    return {
        "shared": kernel.metadata.shared,
        "registers": int(registers),
        "spilled": int(stack),
        "fp32_dots": [(re.findall(r"inputPrecision = (\w+)", d) or ["ieee"])[0] for d in dots if "xf32> *" in d],
        "dots": len(dots),
        # A dot that the compiler gives up on keeps a blocked layout, and becomes scalar multiply-adds.
        "scalar_dots": len(re.findall(r"= tt\.dot .*-> tensor<\w+, #blocked", kernel.asm["ttgir"])),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"])),
        "narrow_loads": narrow_loads(kernel),
        "vector_loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg", kernel.asm["ptx"])),
        "atomics": bool(re.search(r"\b(atom|red)\.(global|gpu)", kernel.asm["ptx"])),
    }


def plain(arguments):
    return [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]


def report(launches, cases):
    seen, tiles, dispatch = set(), [], launch.dispatch
    launch.dispatch = lambda planned, arguments: tiles.append(planned.tile) or dispatch(planned, arguments)
    for case in cases:
        for step in steps(case):
            step()
            step()  # This time the chains skip Triton's dispatcher.
            first, second = launches[: len(tiles)], launches[len(tiles) :]
            for tile, (kernel, grid, arguments), again in zip(tiles, first, second, strict=True):
                if (kernel.hash, tile) in seen:
                    continue
                seen.add((kernel.hash, tile))
                yield (
                    describe(kernel)
                    | {
                        "name": kernel.name.removeprefix("_").removesuffix("_kernel"),
                        "case": str(case),
                        "aligned": case.aligned and kernel.name != "_census_kernel",  # It loads only the mask.
                        "tf32": case.rounding != "none" and kernel.name.startswith("_stream"),
                        "entry": tile.entry,
                        "repeats": again[:2] == (kernel, grid) and list(again[2]) == plain(arguments),
                    }
                )
            launches.clear()
            tiles.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, help="compute capability, as in 90")
    suites = {"quick": QUICK, "cover": COVER, "all": every_case()}
    parser.add_argument("suite", nargs="?", choices=suites, default="quick")
    options = parser.parse_args()
    for facts in report(pretend_to_have(options.arch), suites[options.suite]):
        print(json.dumps(facts), flush=True)
