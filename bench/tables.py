"""Results as Markdown, padded so that the same text reads well in a terminal."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from .limits import input_bytes, least_seconds, rate
from .results import Results, Row, source_digest
from .suites import GRAPH, PASSES, label
from .targets import plan_loss, share_of_copy, verdicts

Columns = dict[str, Callable[[Row], str]]
MISSING = "–"
SECTION = re.compile(r"(<!-- bench:([\w-]+) -->)(?:(?!<!-- bench:).)*?(<!-- /bench -->)", re.DOTALL)


def figure(value: float) -> str:
    """Three significant digits, or all of those before the point."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in (header, rule, *body))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def by_case(title: str, rows: Sequence[Row], columns: Columns) -> str:
    """Leaves out the columns that no row has."""

    def cell(row: Row, show: Callable[[Row], str]) -> str:
        try:
            return show(row)
        except KeyError:
            return MISSING

    filled = {name: [cell(row, show) for row in rows] for name, show in columns.items()}
    filled = {name: cells for name, cells in filled.items() if set(cells) != {MISSING}}
    body = list(zip((row.case.name for row in rows), *filled.values(), strict=True))
    return table([title, *filled], body) if filled else ""


def milliseconds(rival: str, row: Row) -> str:
    return row.cells[rival].get("note") or f"{figure(1e3 * row.seconds(rival))} ±{row.spread(rival):.0%}"


def comparisons(results: Results, suffix: str) -> Columns:
    """The fused layer beside its rivals, all with CUDA graphs or all without."""
    fused = "fused" + suffix

    def times(rival: str, other: str) -> Callable[[Row], str]:
        return lambda row: f"{figure(row.ratio(rival, other))}×"

    def share(row: Row) -> str:
        return f"{least_seconds(row.case, results) / row.seconds(fused):.0%}" if row.case.kind == "layer" else MISSING

    return {
        "Form": lambda row: row.cells[fused]["form"],
        "Over eager": times("eager" + suffix, fused),
        "Over plain": lambda row: f"{figure(row.over_plain(suffix=suffix))}×",
        "Over compiled moments": times("algebra" + suffix, fused),
        "Cost over no attention": times(fused, "base" + suffix),
        "Share of limit": share,
        "Error": lambda row: f"{row.cells[fused]['error']:.0e}",
    }


def suite_tables(results: Results, rows: Sequence[Row]) -> str:
    rivals = list(dict.fromkeys(rival for row in rows for rival in row.case.rivals))

    def each(show: Callable[[str, Row], str], names: Sequence[str] = rivals) -> Columns:
        return {label(rival): partial(show, rival) for rival in names}

    parts = []
    for suffix, mode in (("", ""), (GRAPH, ", with CUDA graphs")):
        names = [rival for rival in rivals if rival.endswith(GRAPH) == bool(suffix)]
        times = {name.removesuffix(", graph"): show for name, show in each(milliseconds, names).items()}
        if names == ["moments", "streamed"]:
            times["Plan"] = lambda row: row.cells["moments"]["planned"]
            times["Over the better"] = lambda row: f"{plan_loss(row):.2f}×"
        parts += [
            by_case(f"Time in ms{mode}", rows, times),
            by_case(f"Fused{mode}", rows, comparisons(results, suffix)),
        ]
    parts.append(by_case("Peak MiB", rows, each(lambda rival, row: figure(row.cells[rival]["peak_bytes"] / 2**20))))
    if rows[0].case.kind == "network":
        speed = each(lambda rival, row: figure(row.case.shape[0] / row.seconds(rival)))
        sizes = each(lambda rival, row: f"{row.cells[rival]['parameters']:,}", rivals[:3])
        parts += [by_case("Images a second", rows, speed), by_case("Parameters", rows, sizes)]
    if rows[0].case.kind == "passes":
        shares = each(lambda name, row: f"{share_of_copy(name, row):.0%}", list(PASSES)[1:])
        parts.append(by_case("Share of copy bandwidth", rows, shares))
    return "\n\n".join(filter(None, parts))


def machine_table(rows: Sequence[Row]) -> str:
    body = [
        (f"Copy of {input_bytes(row.case) >> 20} MiB", f"{figure(rate(row, rival) / 1e9)} GB/s")
        if rival == "copy"
        else (f"{label(rival)}, {row.case.precision}", f"{figure(rate(row, rival) / 1e9)} GFLOP/s")
        for row in rows
        for rival, cell in row.cells.items()
        if "seconds" in cell
    ]
    return table(["The machine", "Rate"], body)


def setup(results: Results) -> str:
    lines = []
    for run, details in results.used_runs().items():
        versions = ", ".join(f"{name} {version}" for name, version in details["versions"].items())
        commit = f"commit `{details['commit'][:10]}`" if details["commit"] else "no commit recorded"
        commit += " with uncommitted changes" * bool(details["dirty"])
        seeds = {row.run for row in results.suites.get("random", [])}
        seed = f" Random shapes are from seed {details['seed']}." if run in seeds else ""
        changed = " The library has changed since." * (details["sources"] != source_digest())
        lines += [f"Measured on {results.hardware}, on {run[:10]}, at {commit}: {versions}.{changed}", seed.strip()]
    warning = ["A REHEARSAL on tiny shapes: no figure here is a measurement."] * results.rehearsal
    return "\n".join(warning + list(filter(None, dict.fromkeys(lines))))


def sections(results: Results) -> dict[str, str]:
    """Each by the name that marks its place in a page. For a GPU's results, every name starts with `gpu-`."""
    found = {"setup": setup(results)}
    for suite, rows in results.suites.items():
        found[suite] = machine_table(rows) if suite == "machine" else suite_tables(results, rows)
    body = [
        (name, f"{sign} {bound:g}", MISSING if value is None else f"{value:.4g}", verdict.status)
        for verdict in verdicts(results)
        for name, sign, bound, value in [verdict]
    ]
    found["targets"] = table(["Target", "Wanted", "Measured", "Result"], body) if body else ""
    prefix = "gpu-" * (results.device != "cpu")
    return {prefix + name.removeprefix(prefix): text for name, text in found.items() if text}


def report(results: Results, hidden: Sequence[str] = ()) -> str:
    shown = {name: text for name, text in sections(results).items() if name not in hidden}
    legend = "Unless a row says otherwise: width 512, fp32, contiguous, forward plus backward. Plain is the faster of "
    legend += "the reference in eager and compiled.\nTimes are medians over rounds, ± half their interquartile range."
    return "\n\n".join([legend, *(f"## {name}\n\n{text}" for name, text in shown.items())])


def rewrite(page: str, texts: Mapping[str, str]) -> str:
    """Replaces what lies between `<!-- bench:NAME -->` and `<!-- /bench -->`, for each name in `texts`."""
    return SECTION.sub(lambda old: f"{old[1]}\n\n{texts[old[2]]}\n\n{old[3]}" if old[2] in texts else old[0], page)
