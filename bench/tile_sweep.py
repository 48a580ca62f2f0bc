"""Times candidate tiles for the Triton kernels on this GPU, and prints the table for `backends/triton/tiles.py`.

    python -m bench.tile_sweep [--kernels moments stream] [--itemsize 2] [--seconds 420]

Worker processes compile each candidate and check it against float64, which fills Triton's cache. Then, with the card
to itself, this process times the survivors in CUDA graphs. With no GPU it rehearses in the interpreter on tiny shapes,
where the times mean nothing. A new table has to fit other cards too: see "Tiles" in docs/gpu.md.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import statistics
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import triton.testing  # noqa: E402

from soag_kernels.backends import aten  # noqa: E402
from soag_kernels.backends.triton import WholeLayer, launch, plan  # noqa: E402
from soag_kernels.backends.triton.tiles import NARROW, TILES, WIDE, Tile  # noqa: E402
from soag_kernels.operands import Gate, Image, Problem, Rule, Running, Weights  # noqa: E402
from soag_kernels.testing import LIMITS, relative_error  # noqa: E402

Entry = tuple[str, int, int]  # A place in the table: kernel, bytes an element, most channels.
SHARED_LIMIT = 101_376
WORKER_BYTES = 6 * 2**30  # GPU memory for one worker's float64 check.
GAIN = 0.97  # A candidate replaces the table's tile only if it wins by more than noise.
# (batch, channels, side): the paper's stages, larger images, and two of ResNet-50's stages.
SHAPES = [(128, 16, 32), (128, 32, 16), (128, 64, 8), (32, 8, 256), (32, 16, 256), (64, 32, 128), (32, 64, 128)]
SHAPES += [(32, 256, 56), (64, 512, 28)]


def chains(passes: Any) -> list[launch.Chain]:
    if isinstance(passes, WholeLayer):
        return [passes.layer_chain, passes.layer_backward_chain]
    return [passes.pool_chain, passes.scale_chain, passes.scale_backward_chain, passes.pool_backward_chain]


def problems_by_entry() -> dict[Entry, list[Problem]]:
    """The first and last problem to use each entry: channels-last, with fp32 weights and BatchNorm."""
    found: dict[Entry, list[Problem]] = {}
    device, rule = torch.device("cuda:0" if ON_GPU else "cpu"), Rule("batch", 1e-5, "silu", 1, 2)
    forms: Any = ("moments", "streamed")
    for dtype, (batch, channels, side), form in itertools.product((torch.bfloat16, torch.float32), SHAPES, forms):
        image = Image(batch, channels, side**2, True, False)
        problem = Problem(image, 512, dtype, device, "none", form, rule, 256)
        for entry in {each.tile.entry for chain in chains(plan(problem)) for each in chain.launches} - {None}:
            tiny = problem._replace(image=Image(4, min(channels, 80), 9, True, False), width=20, hidden=10)
            found[entry] = [*found.get(entry, [])[:1], problem] if ON_GPU else [tiny]  # type: ignore[index, arg-type]
    return found


def candidates(entry: Entry) -> list[Tile]:
    """The table's tile first, then those a step away: a size halved or doubled, warps with it or not, or a stage."""
    found = [tile := Tile._make((*TILES[entry[:2]][entry[2]], entry))]
    sizes = ["pixels", "width"] + ["channels"] * (entry[2] > NARROW and entry[0] != "fc2_scale")
    for size, factor in itertools.product(sizes, (0.5, 2)):
        if 16 <= (value := int(getattr(tile, size) * factor)) <= 1024:
            resized = tile._replace(**{size: value})  # type: ignore[arg-type]
            found += [resized, resized._replace(warps=int(tile.warps * factor))]
    found += [tile._replace(warps=warps) for warps in (tile.warps // 2, tile.warps * 2)]
    found += [tile._replace(stages=tile.stages + step) for step in (-1, 1) if tile.stages > 1]
    return [tile for tile in dict.fromkeys(found) if 1 <= tile.warps <= 8][: None if ON_GPU else 2]


def planned_with(tile: Tile, problem: Problem) -> Any:
    assert tile.entry
    with mock.patch.dict(TILES[tile.entry[:2]], {tile.entry[2]: tile[:5]}):
        return plan(problem)


def operands(problem: Problem, double: bool = False) -> tuple[Any, ...]:
    """`x`, `dy`, the weights and the gate."""
    (batch, channels, pixels, *_), width, hidden = problem.image, problem.width, problem.hidden
    shapes = [*[(width, channels)] * 2, *[(width,)] * 4, (hidden, width), (hidden,), (channels, hidden), (channels,)]
    torch.manual_seed(0)
    with torch.device(problem.device):
        spread = torch.rand(batch, 1, channels) + 0.5  # BatchNorm would magnify rounding if the samples were alike.
        tensors = [(torch.randn(batch, pixels, channels) * spread).to(problem.dtype) for _ in "xy"]
        tensors += [torch.randn(shape) / (shape[1] ** 0.5 if shape[1:] else 1) for shape in shapes]
    x, dy, *rest = (tensor.double() if double else tensor for tensor in tensors)
    return x, dy, Weights(*rest[:4]), Gate(*rest[4:])


def step(passes: Any, x: torch.Tensor, dy: torch.Tensor, weights: Weights, gate: Gate) -> list[torch.Tensor]:
    y, saved = passes.layer(x, None, weights, gate, Running(), 0.1, True)
    dx, dweights, dgate = passes.layer_backward(x, None, weights, gate, Running(), saved, dy, True, True, True)
    return [y, dx, *dweights, *dgate]


def check(tile: Tile, problems: list[Problem], deadline: float) -> str | None:
    """Compiles a candidate for each of its problems. Returns why it is unfit, if it is."""
    if time.time() > deadline:
        return "not tried in time"

    def checked(each: launch.Launch, arguments: list[Any]) -> None:
        kernel = launch.run(each, arguments)
        if kernel and each.tile.entry == tile.entry and (kernel.n_spills or kernel.metadata.shared > SHARED_LIMIT):
            raise RuntimeError(f"spills {kernel.n_spills} words, and takes {kernel.metadata.shared} bytes shared")

    for problem in problems:
        try:
            with mock.patch.object(launch, "dispatch", checked):
                got = step(planned_with(tile, problem), *operands(problem))
        except (triton.TritonError, RuntimeError) as failure:
            return f"failed: {failure!r:.200}"
        want = step(aten.plan(problem._replace(dtype=torch.float64, form="moments")), *operands(problem, double=True))
        # A wrong tile is far off. The margin is for BatchNorm, and `torch.max`, unlike Python's, keeps a NaN.
        if not (error := torch.tensor([*map(relative_error, got, want)]).max()) <= max(LIMITS[problem.dtype], 1e-3):
            return f"WRONG: relative error {error:.1e}"
    return None


def microseconds(tile: Tile, problem: Problem) -> float:
    """Of the launches that use the tile. The others are left out, which changes only the values."""
    passes, given = planned_with(tile, problem), operands(problem)
    for chain in chains(passes):
        chain.launches = [each for each in chain.launches if each.tile.entry == tile.entry]
    if ON_GPU:
        return 1e3 * triton.testing.do_bench_cudagraph(lambda: step(passes, *given), rep=2, return_mode="median")
    return 1e6 * timeit.timeit(lambda: step(passes, *given), number=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = list(dict.fromkeys(kernel for kernel, _ in TILES))
    parser.add_argument("--kernels", nargs="+", choices=names, default=names)
    parser.add_argument("--itemsize", type=int, choices=(2, 4), help="sweep only bf16 tiles, or only fp32 ones")
    room = torch.cuda.mem_get_info()[0] // WORKER_BYTES if ON_GPU else 2
    parser.add_argument("--jobs", type=int, default=max(1, min(os.cpu_count() or 1, room)), help="worker processes")
    parser.add_argument("--seconds", type=float, default=420, help="keep the table's tile for what is left by then")
    options, began, problems = parser.parse_args(), time.time(), problems_by_entry()
    device = torch.cuda.get_device_name() if ON_GPU else "a rehearsal in the interpreter"
    print(f"# {device}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)

    entries = [
        entry for entry in sorted(problems) if entry[0] in options.kernels and options.itemsize in (None, entry[1])
    ]
    with ProcessPoolExecutor(options.jobs, mp_context=multiprocessing.get_context("spawn")) as pool:
        deadline = began + 0.6 * options.seconds
        jobs = {tile: pool.submit(check, tile, problems[e], deadline) for e in entries for tile in candidates(e)}
    faults = {tile: fault for tile, job in jobs.items() if (fault := job.result())}
    for tile, fault in faults.items():
        print(f"# {tile.entry} {tile[:5]}: {fault}", flush=True)
    for entry in entries:
        current, *_ = tiles = candidates(entry)
        fit = [tile for tile in tiles if tile not in faults and time.time() < began + options.seconds]
        times = {tile: statistics.geometric_mean(microseconds(tile, p) for p in problems[entry]) for tile in fit}
        print(f"# {entry}:", ", ".join(f"{tile[:5]} {us:.1f} us" for tile, us in times.items()) or "not timed")
        if times and min(times.values()) < GAIN * times.get(current, math.inf):
            TILES[entry[:2]][entry[2]] = min(times, key=times.__getitem__)[:5]
    rows = [f"    {key}: {row},\n".replace(str(WIDE), "WIDE").replace("'", '"') for key, row in TILES.items()]
    print(f"TILES: dict[tuple[str, int], dict[int, tuple[int, ...]]] = {{\n{''.join(rows)}}}")
    if any(fault.startswith("WRONG") for fault in faults.values()):
        raise SystemExit("Some candidates gave wrong results: see WRONG above.")


if __name__ == "__main__":
    main()
