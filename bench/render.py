"""Writes results into the docs: tables between `<!-- bench:NAME -->` and `<!-- /bench -->`, and the headline's plot."""

import argparse
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from . import ROOT, tables
from .results import Results, Row
from .suites import FORMS, GRAPH, PLAIN, label
from .tables import figure, mebibytes, table, times

SECTION = re.compile(r"(<!-- bench:([\w-]+) -->)(?:(?!<!-- bench:).)*?(<!-- /bench -->)", re.DOTALL)
COLOURS = {"eager": "#9aa0a6", "compiled": "#5f6368", "algebra": "#e69f00", "fused": "#0072b2"}
SAME_RESULT = (*PLAIN, "algebra", *FORMS)
WORST = 6  # Rows in the table of where we lose.


def weakest(results: Results) -> str:
    """The rows of every suite where our call fares worst beside another way to the same result."""
    pairs = []
    for row in (row for rows in results.suites.values() for row in rows):
        planned = row.cells.get("moments", {}).get("planned", "")
        ours = "aten" if "aten" in row.cells else "fused" if "fused" in row.cells else planned
        with suppress(KeyError, ValueError):  # The row has no such pair.
            other = min((rival for rival in SAME_RESULT if rival in row.cells and rival != ours), key=row.seconds)
            cells = {"ours": row.cells[ours] | {"name": ours}, "other": row.cells[other] | {"name": other}}
            pairs.append((row.ratio(other, ours), Row(row.case, cells)))
    columns = times("ours", "other") | {
        "Which": lambda row: " / ".join(label(cell["name"]) for cell in row.cells.values()),
        "Speed-up": tables.ratio("other", "ours"),
    }
    return table("Time in ms", [row for _, row in sorted(pairs, key=lambda pair: pair[0])[:WORST]], columns)


def sections(results: Results) -> dict[str, str]:
    """Each by the name that marks its place in a page. A GPU's are `gpu-setup` and its suites, whole."""
    if results.device != "cpu":
        whole = {name: tables.suite_tables(name, rows) for name, rows in results.suites.items()}
        return {f"gpu-{n.removeprefix('gpu-')}": text for n, text in (whole | {"setup": tables.setup(results)}).items()}

    def show(suite: str, rivals: str, ratios: str, extra: Mapping[str, tables.Column] = {}, most: int = 99) -> str:
        columns = times(*rivals.split()) | {name: tables.comparisons()[name] for name in ratios.split(", ")}
        rows = [row for row in results.suites.get(suite, [])[:most] if row.cells]
        return table("Time in ms", rows, columns | dict(extra))

    def memory(title: str, key: str, *rivals: str) -> dict[str, tables.Column]:
        return {title: lambda row: " / ".join(mebibytes(key, rival, row) for rival in rivals)}

    def parameters(row: Row) -> str:
        return f"{row.cells['fused']['parameters'] / row.cells['base']['parameters'] - 1:+.1%}"

    peaks = memory("Peak MiB", "peak_bytes", "base", "eager", "fused") | {"Parameters": parameters}
    kept = partial(memory, "Kept MiB", "saved_bytes", "eager")
    headline = "Over plain, Over compiled moments, Cost over SE"
    return {
        "setup": tables.setup(results),
        "paper": show("paper", "eager compiled algebra fused", headline, kept("fused"), 6),
        "networks": show("networks", "base eager fused fused_compiled", "Cost over no attention", peaks),
        "shapes": show("shapes", "eager compiled fused se", "Form, Over plain, Cost over SE"),
        "interfaces": show("interfaces", "eager compiled fused", "Over plain, Cost over no mask, Cost over ReLU"),
        "aten": show("aten", "eager aten", "aten over eager", kept("aten"), 3),
        "weakest": weakest(results),
    }


def rewrite(page: str, texts: Mapping[str, str]) -> str:
    def replaced(old: re.Match[str]) -> str:
        return f"{old[1]}\n{texts[old[2]] or 'Not in the results file.'}\n{old[3]}" if old[2] in texts else old[0]

    return SECTION.sub(replaced, page)


def draw_headline(results: Results, path: Path) -> bool:
    """Returns whether the results have all its bars."""
    from matplotlib.figure import Figure

    suite, suffix = ("paper", "") if results.device == "cpu" else ("gpu-paper", GRAPH)
    rows = results.suites.get(suite, [])[:3]
    if not rows or not all("seconds" in row.cells.get(rival + suffix, {}) for row in rows for rival in COLOURS):
        return False
    drawn = Figure(figsize=(10, 2.9), dpi=130, layout="constrained")
    title = f"Forward plus backward of one layer: batch 128, width 512, {'bf16, CUDA graphs' if suffix else 'fp32'}"
    drawn.suptitle(f"{title}\n{results.hardware}", fontsize=11, parse_math=False)
    for axes, row in zip(drawn.subplots(1, len(rows), sharey=True), rows, strict=True):
        lengths = [1e3 * row.seconds(rival + suffix) for rival in COLOURS]
        bars = axes.barh(list(map(label, COLOURS)), lengths, 0.7, color=list(COLOURS.values()))
        texts = axes.bar_label(bars, [f"{figure(length)} ms" for length in lengths], padding=4)
        texts[-1].set(color=COLOURS["fused"], fontweight="bold")
        channels, *image = row.case.shape[1:]
        axes.set_title(f"{channels} channels, {'×'.join(map(str, image))}", loc="left", fontsize=10)
        axes.set(xlim=(0, 1.35 * max(lengths)), ylim=(len(COLOURS) - 0.4, -0.6), xticks=[])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(exist_ok=True)
    drawn.savefig(path)
    return True


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.render", description=__doc__)
    parser.add_argument("results", type=Path, help="a file from bench/results")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="default: %(default)s")
    parser.add_argument("--print", action="store_true", help="print every row of the file, and write nothing")
    options = parser.parse_args(argv)
    page, results = options.page, Results.load(options.results)
    if options.print:
        return print(tables.report(results, list(results.suites)))
    if results.rehearsal:
        parser.error(f"{options.results} is from a rehearsal, which measures nothing")
    if not page.is_file():
        parser.error(f"--page is {page}, expected a Markdown file with marked sections")

    texts, old = sections(results), page.read_text(encoding="utf-8")
    page.write_text(rewrite(old, texts), encoding="utf-8")
    marked = {found[2] for found in SECTION.finditer(old)}
    print(f"Rewrote {page}.", *(f"It has no marks for {name}." for name in texts if name not in marked))
    plot = page.parent / "images" / f"{'cpu' if results.device == 'cpu' else 'gpu'}-headline.png"
    print("Drew" if draw_headline(results, plot) else "Too few results to draw", plot)


if __name__ == "__main__":
    main()
