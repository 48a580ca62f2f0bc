"""Runs the GPU tests and then the GPU benchmark, within a time limit, and writes results as it goes.

Each stage is a process of its own, so a crash or a hang costs that stage only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from soag_kernels.measure import PAPER_STAGES, synchronize
from soag_kernels.testing import reference_of

from . import ROOT, entrants, suites, tables
from .entrants import Setting
from .results import FOLDER, Results, Row, default_path
from .session import Session
from .targets import verdicts

STAGES = ("tests", "first-call", "benchmark")
TESTS_SHARE, FIRST_CALL_SECONDS = 0.4, 60  # The benchmark gets whatever time these leave.
WORKER_BYTES = 18 * 2**30  # The largest tests hold a few tensors of more than 2^31 elements.


def chosen_suites(names: Sequence[str]) -> dict[str, list[suites.Case]]:
    every = suites.gpu_suites()
    return {"machine": list(suites.machine(gpu=True))} | {name: every[name] for name in names or every}


def first_call(results: Results, path: Path, setting: Setting) -> int:
    """The reference runs first, so that starting CUDA and its libraries is not counted."""
    case = suites.on_gpu((128, *PAPER_STAGES[0]), ())
    case = case.shrunk() if setting.rehearsal else case
    fused, x, dy = entrants.operands(case, setting)
    for layer in (reference_of(fused, None), fused):
        start = time.perf_counter()
        entrants.layer_job(case, setting, layer, x, dy, setting.kernels())()
        synchronize(setting.device)
        results.facts["first_call"] = time.perf_counter() - start
    results.save(path)
    return 0


def benchmark(results: Results, path: Path, setting: Setting, names: Sequence[str]) -> int:
    def show(suite: str, row: Row) -> None:
        times = (f"{rival} {tables.milliseconds(rival, row)}" for rival in row.cells)
        print(f"{suite}: {row.case.name}, ms:", "; ".join(times), flush=True)

    chosen = chosen_suites(names)
    return Session(results, path, setting, show).run(chosen, [(name, case) for name in chosen for case in chosen[name]])


def run_all(commands: Sequence[Sequence[str]], seconds: float, **variables: str) -> list[int | None]:
    """Each Python command's exit status, or None if it was stopped for running out of time."""
    deadline, environment = time.monotonic() + seconds, os.environ | variables
    processes = [subprocess.Popen([sys.executable, *command], cwd=ROOT, env=environment) for command in commands]
    try:
        while time.monotonic() < deadline and any(process.poll() is None for process in processes):
            time.sleep(0.1)
        return [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def run_tests(arguments: Sequence[str], workers: int, seconds: float) -> dict[str, str]:
    """Each test's outcome. Compiling takes most of the time, so several processes share the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, f"{index}.log") for index in range(workers)]
        common = ["-m", "pytest", "-m", "gpu", "-qq", "--tb=short", "--no-summary", "--continue-on-collection-errors"]
        common += ["-p", "bench.tally", "-p", "no:cacheprovider", *arguments]
        shares = [[f"--tally={log}", f"--share={index}/{workers}"] for index, log in enumerate(logs)]
        statuses = run_all([common + share for share in shares], seconds)
        outcomes = dict(json.loads(line) for log in logs if log.exists() for line in log.read_text().splitlines())
    for index, status in enumerate(statuses):
        # 1 is for failures, which are already counted if pytest started, and 5 for a share with no tests.
        if status not in (None, 0, 5) and not (status == 1 and outcomes):
            outcomes[f"pytest process {index}, exit status {status}"] = "failed"
    return outcomes if any("::" in test for test in outcomes) else outcomes | {"no GPU test was collected": "failed"}


def counted(outcomes: Sequence[str], names: Sequence[str]) -> str:
    counts = Counter(outcomes)
    return ", ".join(f"{counts[name]} {name}" for name in names)


def cell_outcomes(rows: Sequence[Row], since: str) -> list[str]:
    named = {None: "passed", "failed": "failed", "out of memory": "skipped"}
    return [
        named[row.cells[rival].get("note")] if row.run > since else "not reached"
        for row in rows
        for rival in row.case.rivals
    ]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--suites", nargs="+", choices=list(suites.gpu_suites()), default=[])
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for all stages (default: %(default)s)")
    parser.add_argument("--workers", type=int, help="test processes (default: as many as the card has room for)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: bench/results/CARD.json")
    parser.add_argument("--rehearse", action="store_true", help="the same code in Triton's interpreter, on tiny shapes")
    parser.add_argument("--inside", choices=STAGES[1:], help=argparse.SUPPRESS)
    parser.add_argument("pytest", nargs="*", help="arguments for pytest, after --")
    arguments = parser.parse_args(argv)
    if not arguments.minutes > 0 or (arguments.workers is not None and arguments.workers < 1):
        parser.error("--minutes and --workers must be above zero")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU. --rehearse runs the same code in Triton's interpreter.")
    return arguments


def main(argv: Sequence[str]) -> int:
    start, arguments = time.monotonic(), parse(argv)
    rehearsal = arguments.rehearse
    os.environ["TRITON_INTERPRET"] = str(int(rehearsal))
    setting = Setting(torch.device("cpu" if rehearsal else "cuda"), rehearsal, interpreted=rehearsal)
    folder = Path(tempfile.mkdtemp(prefix="soag-bench-")) if rehearsal and not arguments.output else FOLDER
    path = (arguments.output or default_path(folder, setting.device)).resolve()
    results = Results.resume(path, setting.device, rehearsal)
    if arguments.inside == "first-call":
        return first_call(results, path, setting)
    if arguments.inside == "benchmark":
        return benchmark(results, path, setting, arguments.suites)

    def left() -> float:
        return 60 * arguments.minutes - (time.monotonic() - start)

    since, chosen = max(results.runs, default=""), chosen_suites(arguments.suites)
    results.facts["run"] = results.begin(chosen, setting.device)
    results.save(path)
    summary, outcomes = list[str](), list[str]()
    words = ("passed", "failed", "skipped", "not reached")
    if "tests" in arguments.stages:
        room = 1 if rehearsal else torch.cuda.get_device_properties(0).total_memory // WORKER_BYTES
        workers = arguments.workers or max(1, min(room, (os.cpu_count() or 1) // 2))
        tests = run_tests(arguments.pytest, workers, left() * (TESTS_SHARE if "benchmark" in arguments.stages else 1))
        failed = [test for test, outcome in tests.items() if outcome == "failed"]
        results.facts["tests"] = {**Counter(tests.values()), "failures": failed}
        results.save(path)
        print("", *(f"FAILED {test}" for test in failed), sep="\n", flush=True)
        outcomes += tests.values()
        summary.append(f"tests: {counted(list(tests.values()), words)}")

    inside = ["-m", "bench.gpu", f"--output={path}", *["--rehearse"] * rehearsal]
    if "first-call" in arguments.stages:
        with tempfile.TemporaryDirectory() as cache:
            seconds = min(FIRST_CALL_SECONDS, left())
            (status,) = run_all([[*inside, "--inside=first-call"]], seconds, TRITON_CACHE_DIR=cache)
        outcomes.append("passed" if status == 0 else "not reached" if status is None else "failed")
        summary.append(f"first call: {outcomes[-1]}")
    if "benchmark" in arguments.stages:
        (status,) = run_all([[*inside, "--inside=benchmark", "--suites", *list(chosen)[1:]]], left())
        after = Results.load(path)
        cells = cell_outcomes([row for name in chosen for row in after.suites[name]], since)
        cells += ["failed"] * (status not in (0, None) and "failed" not in cells)  # The process crashed.
        outcomes += cells
        summary.append(f"benchmarks: {counted(cells, words)}")

    results = Results.load(path)
    statuses = [verdict.status for verdict in verdicts(results)]
    summary.append(f"targets: {counted(statuses, ('met', 'missed', 'not measured'))}")
    verdict = "FAILED" if "failed" in outcomes else "INCOMPLETE" if "not reached" in outcomes else "PASSED"
    print(f"\n{tables.report(results)}\n\nWrote {path}\n{'Rehearsal ' * rehearsal}{verdict}. {'; '.join(summary)}")
    return int(verdict != "PASSED")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
