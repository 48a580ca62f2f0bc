"""Compile what the Triton passes launch, for a GPU that is not there, and print a JSON line about each kernel.

    python tests/triton_offline.py 90 [cover | sizes | all]

The real launchers run on meta tensors, and Triton specialises and compiles as it would for a card. Only the last step,
loading and starting the binary, is replaced. The process must not have `TRITON_INTERPRET` set.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from soag_kernels.backend import Weights
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from soag_kernels import triton_backend as passes

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


class Case(NamedTuple):
    channels: int
    dtype: torch.dtype
    channels_last: bool
    pixels: int = 1024
    width: int = 512
    batch: int = 256
    extras: bool = True  # Biases, and the scale's gradient.
    tf32: bool = False
    weight_dtype: torch.dtype = F32
    forms: tuple[str, ...] = ("moments", "streamed", "scale")

    @property
    def aligned(self):
        return self.channels % 16 == self.width % 16 == self.pixels % 16 == 0


# Every tile of the table, with each type and layout on both the narrow and the wide code paths.
COVER = [
    Case(16, BF16, True),
    Case(32, BF16, False),
    Case(64, F16, True),
    Case(2048, BF16, True),
    Case(16, F32, False),
    Case(32, F32, True),
    Case(64, F32, False),
    Case(2048, F32, True),
    Case(2048, F16, False, pixels=49),
    Case(100, F32, False, pixels=196),
    Case(2048, F32, False, tf32=True, forms=("streamed",)),
    Case(32, BF16, True, forms=("scale",)),
    Case(16, BF16, True, batch=128, forms=("scale",)),
    Case(16, F32, True, batch=128, forms=("scale",)),
    Case(64, BF16, True, pixels=64, batch=128, forms=("streamed",)),
    Case(1, F16, False, pixels=1, width=1, batch=1, extras=False, weight_dtype=F16),
]


# One layer meets 50 image sizes, and a short last batch.
SIZES = [
    Case(16, BF16, True, pixels=side * side, batch=batch) for side, batch in itertools.product(range(7, 57), (256, 3))
]


def every_case():
    """Every tile in every type and layout, and odd sizes."""
    yield from COVER
    sizes = [(16, 1024), (32, 1024), (64, 1024), (256, 1024), (2048, 49), (24, 49), (100, 196)]
    for (channels, pixels), dtype, channels_last in itertools.product(sizes, (F32, BF16, F16), (False, True)):
        yield Case(channels, dtype, channels_last, pixels, weight_dtype=BF16 if dtype == BF16 else F32)
        if channels <= 64:
            yield Case(channels, dtype, channels_last, pixels, batch=1, forms=("streamed",))
        if dtype == F32:
            yield Case(channels, dtype, channels_last, pixels, tf32=True, forms=("streamed",))
    yield Case(16, BF16, False, pixels=2**32, batch=1)


def run_passes(case):
    empty = partial(torch.empty, device="meta")
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    x = empty(case.batch, case.channels, case.pixels, 1, dtype=case.dtype, memory_format=layout)
    weight, bias = empty(case.width, case.channels, dtype=case.weight_dtype), empty(case.width, dtype=case.weight_dtype)
    weights = Weights(weight, weight, *[bias if case.extras else None] * 2)
    gate, dz = empty(case.batch, case.channels), empty(case.batch, case.width)
    from_scale = (x, gate) if case.extras else (None, None)
    if "moments" in case.forms:
        stats = passes.moments(x)
        passes.contract(stats, weights)
        dstats, _ = passes.contract_backward(stats, weights, dz, True, True)
        passes.moments_backward(x, stats, dstats, *from_scale)
    if "streamed" in case.forms:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=case.tf32):
            _, kept = passes.stream(x, weights, True)
            passes.stream_backward(x, kept, weights, dz, *from_scale, True, True)
    if "scale" in case.forms:
        passes.scale(x, gate)
        passes.scale_backward(x, x, gate)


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


def report(launches, cases):
    seen = set()
    for case in cases:
        run_passes(case)
        first = launches.copy()
        run_passes(case)  # This time the launcher skips Triton's dispatch.
        for (kernel, grid, arguments), again in zip(first, launches[len(first) :], strict=True):
            if kernel.hash in seen:
                continue
            seen.add(kernel.hash)
            named = dict(zip(kernel.src.fn.arg_names, arguments, strict=True))
            blocks = [named.get(f"BLOCK_{axis}", 0) for axis in "CPN"]
            yield describe(kernel) | {
                "name": kernel.name.removeprefix("_").removesuffix("_kernel"),
                "case": str(case),
                "aligned": case.aligned,
                "tf32": named.get("TF32", False),
                "itemsize": arguments[0].itemsize,
                "tile": [*blocks, kernel.metadata.num_warps, kernel.metadata.num_stages],
                "repeats": again[0] is kernel and repr(again[1:]) == repr((grid, arguments)),
            }
        launches.clear()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, help="compute capability, as in 90")
    suites = {"cover": COVER, "sizes": SIZES, "all": every_case()}
    parser.add_argument("suite", nargs="?", choices=suites, default="cover")
    options = parser.parse_args()
    for facts in report(pretend_to_have(options.arch), suites[options.suite]):
        print(json.dumps(facts), flush=True)
