"""`soag reproduce`: runs what a grid still lacks, times its networks, and writes the report."""

import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from soag_kernels.measure import take_turns, typical_times

from . import runs
from .batches import normalise
from .data import load_data
from .errors import SoagError
from .experiments import EXPERIMENTS, row_options
from .machine import Machine
from .report import STEP_TIMES, Results, write_report
from .settings import GATE_OPTIONS, Options, data_name, flag, has_gate, require_same, resolve
from .trainer import Trainer
from .training import train

TIMED_STEPS = 41  # Rows differ by a few percent, and single steps by tens.


def reproduce(
    name: str,
    data: Sequence[str],
    rows: Sequence[str],
    seeds: Sequence[int],
    shared: Options,
    out: Path,
    jobs: int,
    skip: Sequence[str],
    machine: Machine,
) -> None:
    """Each run lives in `out`/DATA/ROW/seedN. The report covers all that are there, so parts of a grid add up."""
    experiment = EXPERIMENTS[name]
    data, rows, shared = data or experiment.data, rows or experiment.rows, experiment.options | shared
    if len({data_name(source) for source in data}) < len(set(data)):
        raise SoagError(f"two of the data sets have the same name: {', '.join(data)}")
    grid = {
        out / data_name(source) / row / f"seed{seed}": _run_options(row, source, seed, shared)
        for source in data
        for seed in seeds
        for row in rows
    }
    for options in grid.values():
        resolve(options, machine.precision)
    with ExitStack() as cleanup:
        cleanup.callback(runs.lock(out).release)
        failures = []
        if "training" not in skip:
            failures = _train_all(_pending(grid, shared, out, machine), out, jobs, machine)
        results: Results = {}
        for folder, record in _records(out).items():
            if record.finished:
                results.setdefault(folder.parents[1].name, {}).setdefault(folder.parent.name, []).append(record)
        if results and "timing" not in skip:
            timing = _time_steps(results, shared.get("precision", machine.precision), machine)
            runs.write_atomically(out / STEP_TIMES, (json.dumps(timing) + "\n").encode())
        write_report(name, [data_name(source) for source in data], rows, results, out)
    if failures:
        raise SoagError("these runs failed, and are left out of the report:\n" + "\n".join(failures))


def _run_options(row: str, source: str, seed: int, shared: Options) -> Options:
    options = row_options(row, shared) | {"data": source, "seed": seed}
    if source != "svhn":
        options.pop("svhn_extra", None)
    return options


def _records(out: Path) -> dict[Path, runs.Record]:
    return {path.parent: runs.read_record(path.parent) for path in sorted(out.glob(f"*/*/seed*/{runs.SUMMARY}"))}


def _pending(grid: dict[Path, Options], shared: Options, out: Path, machine: Machine) -> dict[Path, Options]:
    """The unfinished runs. First makes sure that their data loads, and that they compare with the runs in `out`."""
    records = _records(out)
    for folder, record in records.items():
        stored = record.settings
        wanted = asdict(resolve(_run_options(folder.parent.name, stored.data, stored.seed, shared), stored.precision))
        ignored = ["min_steps", *([] if has_gate(stored.model) else GATE_OPTIONS)]
        require_same(stored, {key: value for key, value in wanted.items() if key not in ignored}, folder)
    pending = {
        folder: options for folder, options in grid.items() if not (folder in records and records[folder].finished)
    }
    checked = set()
    for options in pending.values():
        settings = resolve(options, machine.precision)
        if (key := (settings.data, settings.image_size)) in checked:
            continue
        checked.add(key)
        fingerprint = load_data(options["data"], settings, machine).fingerprint
        for folder, record in records.items():
            same_name = (record.settings.data, record.settings.image_size) == key
            if same_name and record.summary["data_fingerprint"] != fingerprint:
                raise SoagError(f"--data {options['data']} holds other images than the run in {folder} was trained on")
    return pending


def _train_all(pending: dict[Path, Options], out: Path, jobs: int, machine: Machine) -> list[str]:
    """Returns a line for each run that failed. One that diverges does not stop the others."""
    threads = max(torch.get_num_threads() // jobs, 1)

    def here(folder: Path) -> str | None:
        print(f"\n{folder.relative_to(out)}", flush=True)
        try:
            train(pending[folder], folder, True, replace(machine, threads=threads))
        except SoagError as error:
            return f"{folder}: {error}"
        return None

    def in_a_process(folder: Path) -> str | None:
        options = pending[folder] | {"out": folder, "resume": True, "threads": threads, "device": machine.device}
        options |= {"data_dir": machine.data_dir} | ({"compile": True} if machine.compile else {})
        command = [sys.executable, "-m", "soag_net", "train", *(flag(*item) for item in options.items())]
        line = ""
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            for line in process.stdout or ():
                print(f"{folder.relative_to(out)}: {line}", end="", flush=True)
        return f"{folder}: exit status {process.returncode} after: {line.strip()}" if process.returncode else None

    with ThreadPoolExecutor(jobs) as pool:
        outcomes = map(here, pending) if jobs == 1 else pool.map(in_a_process, pending)
        return [failure for failure in outcomes if failure]


def _time_steps(results: Results, precision: str, machine: Machine) -> dict[str, object]:
    """Each row's median training step on random images. Rows take turns, so that a busy moment slows them alike."""
    print("\nTiming a training step of each network ...", flush=True)
    steps = {}
    for row, (record, *_) in {row: records for rows in results.values() for row, records in rows.items()}.items():
        # A stored precision suited the machine that trained the run, and the rows may come from several machines.
        settings = replace(record.settings, precision=row_options(row, {"precision": precision})["precision"])
        classes = len(record.summary["classes"])
        shape = (settings.batch_size, settings.image_size, settings.image_size, 3)
        x = normalise(torch.randint(256, shape, dtype=torch.uint8, device=machine.device))
        labels = torch.randint(classes, shape[:1], device=machine.device)
        steps[row] = partial(Trainer(settings, classes, machine).step, x, labels, lr=1e-3)
    rounds = list(zip(*take_turns(steps, TIMED_STEPS, torch.device(machine.device)).values(), strict=True))
    mode = "compiled" if machine.compile else "eager"
    return {
        "method": f"the median of {TIMED_STEPS}, {mode}, in {precision}, on {machine.describe()}",
        "ms": {row: round(1e3 * seconds, 2) for row, seconds in zip(steps, typical_times(rounds), strict=True)},
    }
