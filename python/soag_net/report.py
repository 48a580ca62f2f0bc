"""Turns a grid's finished runs into Markdown tables and plots."""

import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from .experiments import EXPERIMENTS, PAPER, row_options
from .plots import accuracy_name, plot_costs, plot_curves, plot_widths
from .runs import Record, write_atomically
from .settings import GATE_OPTIONS, HEAD_OPTIONS, Settings, flag, has_gate

STEP_TIMES = "step_times.json"
COLUMNS = ["Network", "Mean (%)", "Spread", "By seed", "Paper (%)", "Parameters", "Step (ms)", "Step / plain"]

Rows = dict[str, list[Record]]  # A row's finished runs, one for each seed.
Results = dict[str, Rows]  # By data set.


def _escape(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.split()))


def _scores(records: Sequence[Record]) -> list[float]:
    return [record.metrics[-1]["test_accuracy"] for record in records]


def _plain(row: str) -> str:
    return row.split(",")[0].rpartition("_")[2]


def _classifier_flags(row: str, record: Record) -> list[str]:
    """The classifier's options that a run has from the command, and which its row's name does not show."""
    shown = row_options(row, {})
    values = {name: getattr(record.settings, name) for name in HEAD_OPTIONS if name not in shown}
    return [flag(name, value) for name, value in values.items() if value != getattr(Settings, name)]


def _cells(data: str, row: str, records: list[Record], times: dict[str, float], show_paper: bool) -> list[str]:
    paper = PAPER.get(row.replace("poster_", "soag_"), {}).get(re.sub(r"[-_ ]", "", data.lower()))
    records = sorted(records, key=lambda record: record.settings.seed)
    scores = _scores(records)
    return [
        f"`{row}`",
        f"{statistics.mean(scores):.2f}",
        f"{statistics.stdev(scores):.2f}" if len(scores) > 1 else "",
        ", ".join(f"{record.settings.seed}: {score:.2f}" for record, score in zip(records, scores, strict=True)),
        f"{paper:.2f}" if paper and show_paper and not _classifier_flags(row, records[0]) else "",
        f"{records[0].summary['parameters']:,}",
        f"{times[row]:.1f}" if row in times else "",
        f"{times[row] / times[_plain(row)]:.2f}" if {row, _plain(row)} <= times.keys() else "",
    ]


def _method(rows: Rows) -> str:
    """What the figures are, from the runs' own settings. A row's own options are in its name."""
    record = rows[min(rows, key=lambda row: row.count(","))][0]
    settings = record.settings
    precisions = " and ".join(sorted({run.settings.precision for records in rows.values() for run in records}))
    text = (
        f"The last epoch's {accuracy_name(record.summary['held_out'])}: {settings.epochs} epochs of the "
        f"{settings.recipe} recipe, with batches of up to {settings.batch_size}, in {precisions}."
    )
    if ours := min((row for row in rows if has_gate(row)), key=lambda row: row.count(","), default=None):
        flags = (flag(name, getattr(rows[ours][0].settings, name)) for name in GATE_OPTIONS)
        text += f" `{ours}` has `{' '.join(flags)}`."
    if shared := dict.fromkeys(option for row in rows for option in _classifier_flags(row, rows[row][0])):
        text += f" The rows have `{' '.join(shared)}` where that applies, unless their names say otherwise."
    return text


def _width_plot(rows: Rows, times: dict[str, float]) -> bytes | None:
    """Accuracy and step time over the rows that differ from the first SoAG row in width alone."""
    forms = {row: re.sub(r",width=\d+", "", row) for row in rows if has_gate(rows[row][0].settings.model)}
    if not forms:
        return None
    first = next(iter(forms))
    widths = {rows[row][0].settings.width: row for row, form in forms.items() if form == forms[first]}
    accuracy, step = f"{accuracy_name(rows[first][0].summary['held_out'])} (%)", "training step (ms)"
    panels = {accuracy: {width: _scores(rows[row]) for width, row in widths.items()}}
    if timed := {width: [times[row]] for width, row in widths.items() if row in times}:
        panels[step] = timed
    plain = _plain(first)
    baselines = {accuracy: statistics.mean(_scores(rows[plain]))} if plain in rows else {}
    return plot_widths(panels, baselines | ({step: times[plain]} if plain in times else {}), plain)


def _plots(name: str, rows: Rows, times: dict[str, float], held_out: bool) -> dict[str, bytes | None]:
    series = {row: [record.metrics for record in records] for row, records in rows.items()}
    sizes = {row: (records[0].summary["parameters"] / 1000, _scores(records)) for row, records in rows.items()}
    steps = {row: (times[row], _scores(records)) for row, records in rows.items() if row in times}
    return {
        "curves": plot_curves(series, held_out),
        "parameters": plot_costs(sizes, "parameters (thousands)", held_out),
        "steps": plot_costs(steps, "training step (ms)", held_out) if steps else None,
        "widths": _width_plot(rows, times) if name == "figure2" else None,
    }


def write_report(name: str, data: Sequence[str], asked: Sequence[str], results: Results, out: Path) -> None:
    """Writes and prints `out`/NAME.md. It has a table for each data set, and a row for each network, that was run."""
    timing = json.loads((out / STEP_TIMES).read_bytes()) if (out / STEP_TIMES).exists() else {"ms": {}}
    plots: dict[str, bytes | None] = {}
    lines, columns = [], set()
    for title in dict.fromkeys(title for title in (*data, *results) if title in results):
        found = results[title]
        rows = {row: found[row] for row in (*EXPERIMENTS[name].rows, *asked, *found) if row in found}
        held_out = any(records[0].summary["held_out"] for records in rows.values())
        table = [_cells(title, row, rows[row], timing["ms"], name == "table1" and not held_out) for row in rows]
        shown = [index for index in range(len(COLUMNS)) if any(cells[index] for cells in table)]
        columns |= {COLUMNS[index] for index in shown}
        lines += [f"## {_escape(title)}", "", _method(rows), ""]
        for cells in (COLUMNS, ["---"] * len(COLUMNS), *table):
            lines.append(f"| {' | '.join(cells[index] for index in shown)} |")
        lines.append("")
        plots |= {f"{title}-{kind}.png": plot for kind, plot in _plots(name, rows, timing["ms"], held_out).items()}
    notes = ["Spread is the standard deviation over seeds."] if "Spread" in columns else []
    notes += [f"Step times are {timing['method']}."] if "Step (ms)" in columns else []
    text = "\n".join([*lines, " ".join(notes)]).strip() or "No run has finished."
    write_atomically(out / f"{name}.md", f"{text}\n".encode(errors="replace"))  # First: it marks the plots as ours.
    for file, plot in plots.items():
        if plot:
            write_atomically(out / file, plot)
    print(f"\n{text}\n\nThe table and the plots are in {out}")
