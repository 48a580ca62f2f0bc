"""The plots: the headline, speed-up by shape, and time and memory against width."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .results import Results, Row
from .suites import GRAPH, RIVALS, label
from .tables import figure

COLOURS = {"eager": "#9aa0a6", "compiled": "#5f6368", "algebra": "#e69f00", "fused": "#0072b2", "streamed": "#56b4e9"}
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,g}")


def canvas(results: Results, title: str, width: float, height: float) -> Figure:
    drawn = Figure(figsize=(width, height), dpi=130, layout="constrained")
    drawn.suptitle(f"{'REHEARSAL. ' * results.rehearsal}{title}\n{results.hardware}", fontsize=11, parse_math=False)
    return drawn


def timed(row: Row, rival: str) -> bool:
    return "seconds" in row.cells.get(rival, {})


def suffix_of(row: Row) -> str:
    return GRAPH * ("fused" + GRAPH in row.case.rivals)


def headline(results: Results) -> Figure | None:
    rows = (results.suites.get("gpu-paper") or results.suites.get("paper", []))[:3]
    if not rows or not all(timed(row, "fused" + suffix_of(row)) for row in rows):
        return None
    suffix, rivals = suffix_of(rows[0]), (*RIVALS, "fused")
    setting = "bf16 autocast, CUDA graphs" if suffix else "fp32"
    drawn = canvas(results, f"Forward plus backward of one layer: batch 128, width 512, {setting}", 10, 2.9)
    for axes, row in zip(drawn.subplots(1, len(rows), sharey=True), rows, strict=True):
        times = [1e3 * row.seconds(rival + suffix) if timed(row, rival + suffix) else 0 for rival in rivals]
        bars = axes.barh(list(map(label, rivals)), times, 0.7, color=[COLOURS[rival] for rival in rivals])
        texts = axes.bar_label(bars, [f"{figure(time)} ms" if time else "not run" for time in times], padding=4)
        texts[-1].set(color=COLOURS["fused"], fontweight="bold")
        channels, *image = row.case.shape[1:]
        axes.set_title(f"{channels} channels, {'×'.join(map(str, image))}", loc="left", fontsize=10)
        axes.set(xlim=(0, 1.35 * max(times)), ylim=(len(rivals) - 0.4, -0.6), xticks=[])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return drawn


def logarithmic(axes: Axes, names: str) -> None:
    for name in names:
        axes.set(**{f"{name}scale": "log"})
        axis = axes.xaxis if name == "x" else axes.yaxis
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if names == "x" else (1,)))
        axis.set_major_formatter(PLAIN_NUMBERS)
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def speed_up(results: Results) -> Figure | None:
    suites = ("paper", "shapes", "random", "gpu-paper", "gpu-resnet50", "gpu-batch")
    rows = [row for suite in suites for row in results.suites.get(suite, [])]
    over: dict[str, tuple[str, Callable[[Row], float]]] = {
        "fused": ("Over the faster reference, eager or compiled", lambda row: row.over_plain(suffix=suffix_of(row))),
        "algebra": (
            "Over compiled moments",
            lambda row: row.ratio(*(n + suffix_of(row) for n in ("algebra", "fused"))),
        ),
    }
    points: dict[str, dict[str, float]] = {key: {} for key in over}
    for row in rows:
        for key, (_, gain) in over.items():
            with suppress(KeyError):
                points[key][row.case.name] = gain(row)
    names = [row.case.name for row in rows if any(row.case.name in found for found in points.values())]
    if not names:
        return None
    title = "Speed-up by batch × channels × image. Unless stated: width 512, fp32, forward plus backward"
    drawn = canvas(results, title, 9, 1.8 + 0.22 * len(names))
    axes = drawn.subplots()
    for (key, found), marker in zip(points.items(), "oD", strict=True):
        axes.plot(list(found.values()), list(map(names.index, found)), marker, color=COLOURS[key], label=over[key][0])
    axes.axvline(1, color="black", linewidth=1)
    logarithmic(axes, "x")
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(ylim=(len(names) - 0.4, -0.6), xlabel="Times as fast. Left of 1, the fused layer loses.")
    drawn.legend(loc="outside lower center", ncols=2, frameon=False)
    return drawn


def against_width(results: Results) -> Figure | None:
    rows = [row for row in results.suites.get("widths", []) if timed(row, "fused")]
    if not rows:
        return None
    drawn = canvas(results, f"Forward plus backward of one layer at {rows[0].case.size}, fp32", 10, 4.4)
    left, right = drawn.subplots(1, 2)
    for rival, colour in COLOURS.items():
        times = {row.case.width: 1e3 * row.seconds(rival) for row in rows if timed(row, rival)}
        cells = {row.case.width: row.cells.get(rival, {}) for row in rows}
        peaks = {width: cell["peak_bytes"] / 2**20 for width, cell in cells.items() if cell.get("peak_bytes")}
        left.plot(list(times), list(times.values()), "o-", color=colour, label=label(rival))
        right.plot(list(peaks), list(peaks.values()), "o-", color=colour)
    for axes, name in ((left, "Time, ms"), (right, "Peak memory, MiB")):
        logarithmic(axes, "xy")
        axes.set(xlabel="Width", ylabel=name, xticks=[row.case.width for row in rows])
        axes.tick_params(axis="x", which="minor", length=0)
    drawn.legend(loc="outside lower center", ncols=len(COLOURS), frameon=False)
    return drawn


def draw(results: Results, folder: Path, prefix: str) -> list[Path]:
    """Saves the plots for which there are results."""
    paths = []
    for name, plot in (("headline", headline), ("speed-up", speed_up), ("width", against_width)):
        if drawn := plot(results):
            folder.mkdir(parents=True, exist_ok=True)
            paths.append(folder / f"{prefix}-{name}.png")
            drawn.savefig(paths[-1])
    return paths
