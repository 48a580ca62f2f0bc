"""Times the fused layer against its rivals, on the GPU if there is one. Each run adds to the machine's results file."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from tqdm import tqdm

from soag_kernels.measure import default_device

from . import plots, suites, tables
from .entrants import Setting
from .results import FOLDER, Results, Row, default_path
from .session import Session


def main() -> int:
    names = list(suites.default_suites(0))
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--quick", action="store_true", help="only the paper's stages, into a file of its own")
    parser.add_argument("--seed", type=int, default=0, help="draws the random suite's shapes")
    parser.add_argument("--match", default="", metavar="TEXT", help="only rows with this in their name, as in 16x32x32")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device().type)
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: bench/results/HARDWARE.json")
    parser.add_argument("--rehearse", action="store_true", help="try the benchmark's own code, on tiny shapes")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in names]:
        parser.error(f"there is no suite {unknown[0]!r}, expected any of {', '.join(names)}")
    if arguments.quick and arguments.suites:
        parser.error("--quick has its own rows, and takes no suite")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch finds no GPU")

    setting = Setting(torch.device(arguments.device), arguments.rehearse)
    folder = Path(tempfile.mkdtemp(prefix="soag-bench-")) if setting.rehearsal and not arguments.output else FOLDER
    path = arguments.output or default_path(folder, setting.device, "-quick" * arguments.quick)
    results = Results.resume(path, setting.device, setting.rehearsal)
    every = suites.default_suites(arguments.seed, arguments.device == "cuda")
    chosen = {name: every[name] for name in arguments.suites or names}
    if arguments.quick:
        chosen = {"machine": every["machine"], "paper": list(suites.quick())}
    elif "machine" not in results.suites and not arguments.match:
        chosen = {"machine": every["machine"]} | chosen  # Each row's share of the limit needs it.
    wanted = [
        (name, case) for name in chosen for case in chosen[name] if arguments.match in case.name.replace("×", "x")
    ]
    if not wanted:
        parser.error(f"--match is {arguments.match!r}, which is in no row's name")

    with tqdm(total=len(wanted), unit="row", smoothing=0, dynamic_ncols=True) as bar:

        def advance(suite: str, row: Row) -> None:
            bar.set_postfix_str(f"{suite}: {row.case.name}", refresh=False)
            bar.update()

        status = Session(results, path, setting, advance).run(chosen, wanted, seed=arguments.seed)
    print(tables.report(results, hidden=[name for name in results.suites if name not in chosen]))
    print("\nWrote", path, *plots.draw(results, path.parent / "plots", path.stem))
    return status


if __name__ == "__main__":
    sys.exit(main())
