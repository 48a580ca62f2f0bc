"""Times candidate tiles for the Triton kernels on this GPU, and prints the table for `triton_backend/tiles.py`.

    python -m bench.tile_sweep [--kernels moments stream] [--itemsize 2] [--seconds 420]

Worker processes compile each candidate and check it against float64, which fills Triton's cache. Then, with the card
to itself, this process times the survivors in CUDA graphs. With no GPU it rehearses in the interpreter on tiny shapes,
where the times mean nothing. Run `pytest tests/test_triton_build.py` on a new table: it has to fit other cards too.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import triton.testing  # noqa: E402
from soag_kernels.backend import Weights  # noqa: E402
from soag_kernels.triton_backend.launch import remembered  # noqa: E402
from soag_kernels.triton_backend.tiles import NARROW, TILES, WIDE, Tile  # noqa: E402

from soag_kernels import triton_backend as passes  # noqa: E402
from soag_kernels.testing import LIMITS, relative_error  # noqa: E402

SHARED_LIMIT = 101_376
WORKER_BYTES = 6 * 2**30  # GPU memory for one worker's float64 check.
GAIN = 0.97  # A candidate replaces the table's tile only if it wins by more than noise.
# (batch, channels, side) that a tile is timed on: a stage of the paper or of ResNet-50, and an input beyond L2.
SHAPES = {
    8: [(128, 8, 32)],
    16: [(128, 16, 32), (32, 16, 256)],
    32: [(128, 32, 16), (64, 32, 128)],
    64: [(256, 64, 8), (32, 64, 128)],
    WIDE: [(32, 256, 56), (64, 1024, 14)],
}


class Entry(NamedTuple):
    """A place in the table."""

    kernel: str
    itemsize: int
    most: int

    def shapes(self) -> list[tuple[int, int, int]]:
        """The last tile of a row serves everything above the one before it."""
        before = max((most for most in TILES[self.kernel, self.itemsize] if most < self.most), default=0)
        shapes = [shape for most, found in SHAPES.items() if before < most <= self.most for shape in found]
        if not self.kernel.startswith(("stream", "scale")):
            shapes = [shape for shape in shapes if shape[1] < 1024]  # The plan streams these.
        return shapes if ON_GPU else [(2, min(shapes[-1][1], 80), 3)]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.itemsize == 4 else torch.bfloat16

    @property
    def tile(self) -> Tile:
        return Tile._make(TILES[self.kernel, self.itemsize][self.most])

    @contextmanager
    def using(self, tile: Tile) -> Iterator[None]:
        row, before = TILES[self.kernel, self.itemsize], self.tile
        row[self.most] = tile
        try:
            yield
        finally:
            row[self.most] = before


def candidates(entry: Entry) -> list[Tile]:
    """The table's tile first, then those a step away: a size halved or doubled, warps with it or not, or a stage."""
    tile = entry.tile
    found = [tile]
    sizes = ["pixels", "width"] + (["channels"] if entry.most > NARROW else [])
    for size in sizes:
        for factor in (0.5, 2):
            if 16 <= (value := int(getattr(tile, size) * factor)) <= 1024:
                resized = tile._replace(**{size: value})
                found += [resized, resized._replace(warps=int(tile.warps * factor))]
    found += [tile._replace(warps=warps) for warps in (tile.warps // 2, tile.warps * 2)]
    if tile.stages > 1:
        found += [tile._replace(stages=stages) for stages in (tile.stages - 1, tile.stages + 1)]
    found = [tile for tile in dict.fromkeys(found) if 1 <= tile.warps <= 8]
    return found if ON_GPU else found[:2]


class Problem:
    """Channels-last inputs with fp32 weights, as under autocast, and each kernel's pass on them."""

    def __init__(self, batch: int, channels: int, side: int, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        width = 512 if ON_GPU else 20
        with torch.device("cuda" if ON_GPU else "cpu"):
            self.x, self.dy = (torch.randn(batch, side, side, channels, dtype=dtype).movedim(-1, 1) for _ in "xy")
            a, b = (torch.randn(width, channels) / channels**0.5 for _ in "ab")
            self.weights = Weights(a, b, torch.randn(width), torch.randn(width))
            self.logits, self.dz = torch.randn(batch, channels), torch.randn(batch, width) * side**2

    def step(self, kernel: str) -> Callable[[], object]:
        """The shortest call that launches `kernel`."""
        x, weights, dz, dy, gate = self.x, self.weights, self.dz, self.dy, self.logits.sigmoid()
        if kernel.startswith("scale"):
            return lambda: passes.scale(x, self.logits) if kernel == "scale" else passes.scale_backward(x, dy, gate)
        if kernel == "stream":
            return lambda: passes.stream(x, weights, True)
        if kernel.startswith("stream"):
            kept, for_input = passes.stream(x, weights, True)[1], kernel == "stream_input"
            assert kept is not None
            return lambda: passes.stream_backward(x, kept, weights, dz, dy, gate, for_input, not for_input)
        stats = passes.moments(x)
        dstats = passes.contract_backward(stats, weights, dz, True, False)[0]
        assert dstats is not None
        return {
            "moments": lambda: passes.moments(x),
            "moments_input": lambda: passes.moments_backward(x, stats, dstats, dy, gate),
            "contract": lambda: passes.contract(stats, weights),
            "contract_stats": lambda: passes.contract_backward(stats, weights, dz, True, False),
            "contract_weights": lambda: passes.contract_backward(stats, weights, dz, False, True),
        }[kernel]

    def error(self, kernel: str) -> float:
        """The worst relative error against float64 of the form that `kernel` belongs to."""
        x, weights, dz, dy, gate = self.x, self.weights, self.dz, self.dy, self.logits.sigmoid()
        leaves = [tensor.double().requires_grad_() for tensor in (self.logits, x, *weights) if tensor is not None]
        logits, exact, a, b, bias_a, bias_b = leaves
        # Through raw moments, as float64 projections of these inputs would not fit in memory.
        flat = exact.flatten(2)
        u, v = flat.mean(2) @ a.T, flat.mean(2) @ b.T
        z = (a @ (flat @ flat.mT) * b).sum(2) / flat.shape[2] + u * bias_b + bias_a * (v + bias_b)
        y = exact * (1 + logits.sigmoid())[..., None, None]
        dlogits, *gradients = torch.autograd.grad([z, y], leaves, [dz.double(), dy.double()])

        got: list[Tensor | None]
        if kernel.startswith("scale"):
            got, want = [passes.scale(x, self.logits)[0], passes.scale_backward(x, dy, gate)], [y, dlogits]
        elif kernel.startswith("stream"):
            pooled, kept = passes.stream(x, weights, True)
            assert kept is not None
            dx, dweights = passes.stream_backward(x, kept, weights, dz, dy, gate, True, True)
            got, want = [pooled, dx, *(dweights or ())], [z, *gradients]
        else:
            stats = passes.moments(x)
            dstats, dweights = passes.contract_backward(stats, weights, dz, True, True)
            assert dstats is not None
            dx = passes.moments_backward(x, stats, dstats, dy, gate)
            got, want = [passes.contract(stats, weights), dx, *(dweights or ())], [z, *gradients]
        errors = [math.inf if g is None else relative_error(g, w) for g, w in zip(got, want, strict=True)]
        return torch.tensor(errors).max().item()  # Unlike Python's max, this keeps a NaN.


problem = lru_cache(maxsize=4)(Problem)


def check(entry: Entry, tile: Tile, deadline: float) -> str | None:
    """Compile a candidate for each of its shapes. Returns why it is unfit, if it is."""
    if time.time() > deadline:
        return "not tried in time"
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    try:
        with entry.using(tile):
            for shape in entry.shapes():
                remembered.clear()
                if not (error := Problem(*shape, entry.dtype).error(entry.kernel)) <= LIMITS[entry.dtype]:
                    return f"WRONG: relative error {error:.1e}"
                for _, _, kernel in remembered.values():
                    unfit = kernel.n_spills or kernel.metadata.shared > SHARED_LIMIT
                    if unfit and kernel.name == f"_{entry.kernel}_kernel":
                        return f"spills {kernel.n_spills} words, and takes {kernel.metadata.shared} bytes shared"
    except (triton.TritonError, RuntimeError) as failure:
        return f"failed: {failure!r:.200}"
    return None


def microseconds(entry: Entry, tile: Tile) -> float:
    """The geometric mean over the entry's shapes."""
    times = []
    with entry.using(tile):
        for shape in entry.shapes():
            step = problem(*shape, entry.dtype).step(entry.kernel)
            if ON_GPU:
                times.append(1e3 * triton.testing.do_bench_cudagraph(step, rep=2, return_mode="median"))
            else:
                times.append(1e6 * timeit.timeit(step, number=1))
    return statistics.geometric_mean(times)


def print_table() -> None:
    print("TILES: dict[tuple[str, int], dict[int, tuple[int, ...]]] = {")
    for (kernel, itemsize), row in TILES.items():
        print(f'    ("{kernel}", {itemsize}): {{')
        for most, tile in row.items():
            print(f"        {'WIDE' if most == WIDE else most}: {tuple(tile)},")
        print("    },")
    print("}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = list(dict.fromkeys(kernel for kernel, _ in TILES))
    parser.add_argument("--kernels", nargs="+", choices=names, default=names)
    parser.add_argument("--itemsize", type=int, choices=(2, 4), help="sweep only bf16 tiles, or only fp32 ones")
    room = torch.cuda.mem_get_info()[0] // WORKER_BYTES if ON_GPU else 2
    parser.add_argument("--jobs", type=int, default=max(1, min(os.cpu_count() or 1, room)), help="worker processes")
    parser.add_argument("--seconds", type=float, default=420, help="keep the table's tile for what is left by then")
    options = parser.parse_args()
    began = time.time()
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    device = torch.cuda.get_device_name() if ON_GPU else "a rehearsal in the interpreter"
    print(f"# {device}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)

    rows = [key for key in TILES if key[0] in options.kernels and options.itemsize in (None, key[1])]
    entries = [Entry(*key, most) for key in sorted(rows, key=lambda key: key[1]) for most in TILES[key]]
    fit: dict[Entry, list[Tile]] = {entry: [] for entry in entries}
    wrong = False
    with ProcessPoolExecutor(options.jobs, mp_context=multiprocessing.get_context("spawn")) as pool:
        deadline = began + 0.6 * options.seconds
        jobs = {(e, tile): pool.submit(check, e, tile, deadline) for e in entries for tile in candidates(e)}
        for (entry, tile), job in jobs.items():
            if (fault := job.result()) is None:
                fit[entry].append(tile)
            else:
                wrong = wrong or fault.startswith("WRONG")
                print(f"# {tuple(entry)} {tuple(tile)}: {fault}", flush=True)

    for entry, tiles in fit.items():
        if not tiles or time.time() > began + options.seconds:
            print(f"# {tuple(entry)}: not timed", flush=True)
            continue
        times = {tile: microseconds(entry, tile) for tile in tiles}
        best, current = min(times, key=times.__getitem__), times.get(entry.tile, math.inf)
        print(f"# {tuple(entry)}: {tuple(entry.tile)} {current:.1f} us, {tuple(best)} {times[best]:.1f} us", flush=True)
        if times[best] < GAIN * current:
            TILES[entry.kernel, entry.itemsize][entry.most] = best
    print_table()
    if wrong:
        raise SystemExit("Some candidates gave wrong results: see WRONG above.")


if __name__ == "__main__":
    main()
