"""Runs the GPU tests and then the GPU benchmark, within a time limit, and writes results as it goes.

Each stage is a process of its own, so a crash or a hang costs that stage only.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from . import ROOT, suites

STAGES = ("tests", "first-call", "benchmark")
TESTS_SHARE, FIRST_CALL_SECONDS = 0.4, 90  # The benchmark gets whatever time these leave.
GRACE_SECONDS = 10  # For an interrupted pytest to print the failures that it has met.
WORKER_BYTES = 18 * 2**30  # The largest tests hold a few tensors of more than 2^31 elements.


def run(command: Sequence[str], seconds: float, **variables: str) -> str:
    """The outcome of a Python command. When its time is up it is interrupted, and then killed with its workers."""
    process = subprocess.Popen([sys.executable, *command], cwd=ROOT, env=os.environ | variables, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "out of time"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main(argv: Sequence[str] | None = None) -> int:
    first_call, *names = suites.gpu_suites()
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--suites", nargs="+", choices=names, default=names)
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for all stages (default: %(default)s)")
    parser.add_argument("--workers", type=int, help="test processes (default: as many as the card has room for)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: bench/results/CARD.json")
    parser.add_argument("--rehearse", action="store_true", help="the same code in Triton's interpreter, on tiny shapes")
    parser.add_argument("pytest", nargs="*", help="arguments for pytest, after --")
    options = parser.parse_args(argv)
    if not options.minutes > 0:
        parser.error(f"--minutes is {options.minutes}, expected more than zero")
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU. --rehearse runs the same code in Triton's interpreter.")

    deadline = time.monotonic() + 60 * options.minutes
    bench = ["-m", "bench", *(["--device=cpu", "--rehearse"] if options.rehearse else ["--device=cuda"])]
    bench += [f"--output={options.output.resolve()}"] if options.output else []
    # Triton reads this when it is imported, which a stage does before it reads its options.
    stage, outcomes = partial(run, TRITON_INTERPRET=str(int(options.rehearse))), {}
    if "tests" in options.stages:
        room = 1 if options.rehearse else torch.cuda.get_device_properties(0).total_memory // WORKER_BYTES
        workers = options.workers or min(room, (os.cpu_count() or 1) // 2)
        pytest = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors"]
        pytest += [f"-n{workers}"] if importlib.util.find_spec("xdist") else ["--override-ini=addopts="]
        share = TESTS_SHARE if "benchmark" in options.stages else 1
        outcomes["tests"] = stage([*pytest, *options.pytest], share * (deadline - time.monotonic()))
    if "first-call" in options.stages:
        with tempfile.TemporaryDirectory() as cache:
            seconds = min(FIRST_CALL_SECONDS, deadline - time.monotonic())
            outcomes["first call"] = stage([*bench, first_call], seconds, TRITON_CACHE_DIR=cache)
    if "benchmark" in options.stages:
        outcomes["benchmark"] = stage([*bench, *options.suites], deadline - time.monotonic())

    found = set(outcomes.values())
    verdict = "FAILED" if "failed" in found else "INCOMPLETE" if "out of time" in found else "PASSED"
    summary = "; ".join(f"{name}: {outcome}" for name, outcome in outcomes.items())
    print(f"\n{'Rehearsal ' * options.rehearse}{verdict}. {summary}")
    return int(verdict != "PASSED")


if __name__ == "__main__":
    sys.exit(main())
