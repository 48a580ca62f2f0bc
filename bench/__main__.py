"""Times the fused layer against its rivals, on the GPU if there is one. Each row is saved as it ends."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from soag_kernels.measure import default_device, keep_pages

from . import suites, tables
from .contest import contest
from .entrants import Setting
from .results import Results, Row, default_path


def main(argv: Sequence[str] | None = None) -> int:
    names, gpu_suites = list(suites.default_suites(0)), suites.gpu_suites()
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--quick", action="store_true", help="only the paper's stages, into a file of its own")
    parser.add_argument("--seed", type=int, default=0, help="draws the random suite's shapes")
    parser.add_argument("--match", default="", metavar="TEXT", help="only rows with this in their name, as in 16x32x32")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device().type)
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: bench/results/HARDWARE.json")
    parser.add_argument("--compile-only", action="store_true", help="fill Inductor's cache; time and save nothing")
    parser.add_argument("--rehearse", action="store_true", help="try the benchmark's own code, on tiny shapes")
    options = parser.parse_args(argv)
    every = suites.default_suites(options.seed) | gpu_suites
    if unknown := [name for name in options.suites if name not in every]:
        parser.error(f"there is no suite {unknown[0]!r}, expected any of {', '.join(every)}")
    if options.quick and options.suites:
        parser.error("--quick has its own rows, and takes no suite")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")
    interpreted = options.device == "cpu" and any(name in gpu_suites for name in options.suites)
    if interpreted and not (options.rehearse and os.environ.get("TRITON_INTERPRET") == "1"):
        parser.error("the gpu- suites need a GPU. Without one, run python -m bench.gpu --rehearse")
    setting = Setting(torch.device(options.device), options.rehearse, interpreted)
    chosen = {"paper": every["paper"][:3]} if options.quick else {name: every[name] for name in options.suites or names}
    cases = [(name, place, case) for name in chosen for place, case in enumerate(chosen[name])]
    if not (cases := [each for each in cases if options.match.replace("x", "×") in each[2].name.replace("x", "×")]):
        parser.error(f"--match is {options.match!r}, which is in no row's name")

    path = options.output or default_path(setting.device, setting.rehearsal, "-quick" * options.quick)
    results = Results.resume(path, setting.device, setting.rehearsal)
    run, start, failed = results.begin(chosen, setting.device, seed=options.seed), time.monotonic(), False
    if not setting.rehearsal:
        torch.backends.cudnn.benchmark = True
        keep_pages()
    for count, (name, place, case) in enumerate(cases, 1):
        row = results.suites[name][place] = Row(case, contest(case, setting, not options.compile_only), run)
        times = (f"; {rival} {tables.milliseconds(rival, row)}" for rival in row.cells if "seconds" in row.cells[rival])
        print(f"[{count}/{len(cases)}, {time.monotonic() - start:.0f} s] {case.name}{''.join(times)}", flush=True)
        for rival in (rival for rival, cell in row.cells.items() if "fault" in cell):
            print(f"FAILED {case.name}, {rival}: {row.cells[rival]['fault']}", file=sys.stderr)
            failed = True
        if not options.compile_only:
            results.save(path)
    if not options.compile_only:
        print(f"\n{tables.report(results, list(chosen))}\n\nWrote {path}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
