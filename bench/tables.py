"""Results as Markdown, padded so that the same text reads well in a terminal."""

from collections.abc import Callable, Sequence
from functools import partial

from .results import Results, Row
from .suites import FORMS, GRAPH, PASSES, label

Column = Callable[[Row], str]  # Raises KeyError if the row lacks the figure.
MISSING = "–"
LEGEND = """Unless a row says otherwise: width 512, fp32, contiguous, forward plus backward. Plain is the faster of the
reference in eager and compiled. Times are medians over rounds, in ms, ± half their interquartile range."""


def figure(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(title: str, rows: Sequence[Row], columns: dict[str, Column]) -> str:
    """Leaves out the columns that no row has."""

    def cell(row: Row, show: Column) -> str:
        try:
            return show(row)
        except KeyError:
            return MISSING

    filled = [[name, *(cell(row, show) for row in rows)] for name, show in columns.items()]
    if not (filled := [column for column in filled if set(column[1:]) - {MISSING}]):
        return ""
    padded: list[list[str]] = []
    for column in ([title, *(row.case.name for row in rows)], *filled):
        width = max(3, *map(len, column))
        head, *body = (text.rjust(width) if padded else text.ljust(width) for text in column)
        padded.append([head, ":".rjust(width, "-") if padded else "-" * width, *body])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def milliseconds(rival: str, row: Row) -> str:
    return row.cells[rival].get("note") or f"{figure(1e3 * row.seconds(rival))} ±{row.spread(rival):.0%}"


def mebibytes(key: str, rival: str, row: Row) -> str:
    return figure(row.cells[rival][key] / 2**20)


def times(*rivals: str) -> dict[str, Column]:
    return {label(rival): partial(milliseconds, rival) for rival in rivals}


def ratio(rival: str, other: str) -> Column:
    return lambda row: f"{figure(row.ratio(rival, other))}×"


def plan_loss(row: Row) -> float:
    """The planned form's time over the better form's."""
    return max(row.ratio(row.cells[FORMS[0]]["planned"], form) for form in FORMS)


def comparisons(suffix: str = "") -> dict[str, Column]:
    """Our layer beside its rivals, all with CUDA graphs or all without."""
    fused = "fused" + suffix
    costs = {"SE": "se", "no attention": "base", "no mask": "unmasked", "ReLU": "relu"}
    return {
        "Form": lambda row: row.cells[fused]["form"],
        "Over eager": ratio("eager" + suffix, fused),
        "Over plain": lambda row: f"{figure(row.over_plain('fused', suffix))}×",
        "Over compiled moments": ratio("algebra" + suffix, fused),
        "Streamed over plain": lambda row: f"{figure(row.over_plain('streamed', suffix))}×",
        "aten over eager": ratio("eager" + suffix, "aten" + suffix),
        **{f"Cost over {name}": ratio(fused, rival + suffix) for name, rival in costs.items()},
    }


def share_of_copy(name: str, row: Row) -> str:
    return f"{row.ratio('copy' + GRAPH, name + GRAPH) * PASSES[name] / PASSES['copy']:.0%}"


def suite_tables(name: str, rows: Sequence[Row]) -> str:
    rivals = list(dict.fromkeys(rival for row in rows for rival in row.cells))
    parts: dict[str, dict[str, Column]] = {
        "Time": times(*(rival for rival in rivals if not rival.endswith(GRAPH))),
        "Ratios": comparisons() | {"Plan over the better form": lambda row: f"{plan_loss(row):.2f}×"},
        "Time with CUDA graphs": times(*(rival for rival in rivals if rival.endswith(GRAPH))),
        "Ratios with CUDA graphs": comparisons(GRAPH),
        "Share of a copy's bandwidth": {label(each): partial(share_of_copy, each) for each in list(PASSES)[1:]},
        "MiB kept for backward": {label(rival): partial(mebibytes, "saved_bytes", rival) for rival in rivals},
        "Peak MiB": {label(rival): partial(mebibytes, "peak_bytes", rival) for rival in rivals},
    }
    if name == "gpu-first-call":
        parts = {"First call": {"Seconds": lambda row: figure(row.cells["fused"]["first_seconds"])}}
    return "\n\n".join(filter(None, (table(title, rows, columns) for title, columns in parts.items())))


def setup(results: Results) -> str:
    lines = ["A REHEARSAL on tiny shapes: no figure here is a measurement."] * results.rehearsal
    for run, details in results.used_runs().items():
        versions = ", ".join(f"{name} {version}" for name, version in details["versions"].items())
        commit = f"commit `{details['commit'][:10]}`" if details["commit"] else f"sources `{details['sources']}`"
        commit += " with uncommitted changes" * bool(details["dirty"])
        lines.append(f"Measured on {results.hardware}, on {run[:10]}, at {commit}: {versions}.")
    return "\n".join(dict.fromkeys(lines))


def report(results: Results, names: Sequence[str]) -> str:
    texts = {name: suite_tables(name, [row for row in results.suites[name] if row.cells]) for name in names}
    return "\n\n".join([setup(results), LEGEND, *(f"## {name}\n\n{text}" for name, text in texts.items() if text)])
