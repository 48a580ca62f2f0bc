"""`soag reproduce`: runs what a grid still lacks, times its networks, and writes the report."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from soag_kernels.measure import take_turns, typical_times

from . import runs
from .data import load_data, require_data
from .errors import SoagError, note
from .experiments import EXPERIMENTS, row_options
from .folders import require_no_data_in
from .jobs import train_all
from .machine import Machine
from .named_sets import NAMED_SETS
from .preparation import normalise
from .report import STEP_TIMES, Results, write_report
from .settings import HEAD_OPTIONS, Options, Settings, data_name, flag, require_same, resolve, without_effect
from .trainer import Trainer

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
    for source in data:
        require_data(source)
        require_no_data_in(out, source)
    with ExitStack() as cleanup:
        cleanup.callback(runs.lock(out).release)
        records, strays = _records(out)
        for folder in strays:
            note(f"Leaving out {folder}, as the run in it belongs in a folder of another name.")
        finished = {folder for folder, record in records.items() if record.finished}
        pending = {} if "training" in skip else {folder: grid[folder] for folder in grid if folder not in finished}
        _require_same_settings(records, rows, shared, given_only="training" in skip)
        _require_same_data(records, data, list(pending.values()), machine)
        failures = train_all(pending, out, jobs, machine)
        results: Results = {}
        for folder, record in _records(out)[0].items():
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


def _belongs(folder: Path, record: runs.Record) -> bool:
    """Whether the folder's names describe its run, which those of a copy such as "seed0 copy" do not."""
    stored = asdict(record.settings)
    try:
        named = row_options(folder.parent.name, {})
    except SoagError:
        return False
    same = folder.name == f"seed{stored['seed']}" and folder.parents[1].name == stored["data"]
    return same and named["model"] == stored["model"]


def _records(out: Path) -> tuple[dict[Path, runs.Record], list[Path]]:
    """The grid's runs, and the folders of any others."""
    found = {path.parent: runs.read_record(path.parent) for path in sorted(out.glob(f"*/*/seed*/{runs.SUMMARY}"))}
    records = {folder: record for folder, record in found.items() if _belongs(folder, record)}
    return records, [folder for folder in found if folder not in records]


def _require_same_settings(
    records: dict[Path, runs.Record], rows: Sequence[str], shared: Options, *, given_only: bool
) -> None:
    """A command that trains must resolve to the stored runs' settings. One that only reports may leave them open."""
    every_row = [row_options(row, shared) for row in {*rows, *(folder.parent.name for folder in records)}]
    for name in HEAD_OPTIONS:
        if name in shared and not any(options.get(name) == shared[name] for options in every_row):
            raise SoagError(f"{flag(name, shared[name])} applies to none of the rows")
    for folder, record in records.items():
        stored = record.settings
        wanted = _run_options(folder.parent.name, stored.data, stored.seed, shared)
        if not given_only:
            wanted = asdict(resolve(wanted, stored.precision))
        ignored = ["min_steps", *without_effect(asdict(stored)), *(["precision"] if given_only else [])]
        require_same(stored, {key: value for key, value in wanted.items() if key not in ignored}, folder)


def _require_same_data(
    records: dict[Path, runs.Record], data: Sequence[str], pending: Sequence[Options], machine: Machine
) -> None:
    """Makes sure that the data loads, and is what the stored runs had. A named set is fetched only to train on it."""
    fingerprints: dict[tuple[str, int, int, bool], str] = {}

    def fingerprint(source: str, settings: Settings) -> str:
        key = (source, settings.image_size, settings.holdout, settings.svhn_extra)
        if key not in fingerprints:
            fingerprints[key] = load_data(source, settings, machine).fingerprint
        return fingerprints[key]

    for source in data:
        if source in NAMED_SETS and not any(options["data"] == source for options in pending):
            continue
        for folder, record in records.items():
            same_name = record.settings.data == data_name(source)
            if same_name and record.summary["data_fingerprint"] != fingerprint(source, record.settings):
                raise SoagError(f"--data {source} holds other images than the run in {folder} was trained on")
    for options in pending:
        fingerprint(options["data"], resolve(options, machine.precision))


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
