"""Draws training curves, accuracy against width or cost, and confusion matrices, as PNG bytes."""

import io
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Metrics = Sequence[Mapping[str, float]]
STYLE = {
    "text.parse_math": False,  # Names come from users' folders, and stay text.
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
MARKERS = "osD^vP*"  # Seven, against ten colours, so that 70 rows all differ.
styled = matplotlib.rc_context(STYLE)  # type: ignore[arg-type]


def accuracy_name(held_out: bool) -> str:
    return "held-out accuracy" if held_out else "test accuracy"


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name in a script that the font lacks is drawn as boxes.
        figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


def _label(name: str) -> str:
    return name.encode(errors="replace").decode()  # A folder's name need not be valid UTF-8.


@styled
def plot_curves(series: Mapping[str, Sequence[Metrics]], held_out: bool) -> bytes:
    """Loss and accuracy by epoch: one line for each name, the mean over its runs."""
    figure = Figure((9, 3.6 + 0.22 * ((len(series) + 1) // 2)), layout="constrained")
    panels = {"train_loss": "training loss", "test_accuracy": f"{accuracy_name(held_out)} (%)"}
    for axes, (key, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for index, runs in enumerate(series.values()):
            values = np.mean([[row[key] for row in metrics] for metrics in runs], axis=0)
            marker = "." if len(values) <= 40 else ""
            axes.plot(range(1, len(values) + 1), values, "--" if index >= 10 else "-", marker=marker)
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(axes.lines, list(map(_label, series)), loc="outside upper center", ncols=2)
    return _png(figure)


@styled
def plot_widths(
    panels: Mapping[str, Mapping[int, Sequence[float]]], baselines: Mapping[str, float], baseline: str
) -> bytes:
    """One panel for each quantity: every value as a dot, their mean as a line, and the plain network's level."""
    figure = Figure((4.5 * len(panels), 3.8), layout="constrained")
    for axes, (label, points) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        widths = sorted(points)
        axes.plot(widths, [np.mean(points[width]) for width in widths], "o-", label="with SoAG")
        for width in widths:
            axes.plot([width] * len(points[width]), points[width], ".", color="C0", alpha=0.5)
        if label in baselines:
            axes.axhline(baselines[label], color="grey", linestyle="--", label=baseline)
        axes.set_xscale("log", base=2)
        axes.set_xticks(widths, [str(width) for width in widths])
        axes.minorticks_off()
        axes.set(xlabel="width", ylabel=label)
        axes.legend()
    return _png(figure)


@styled
def plot_costs(points: Mapping[str, tuple[float, Sequence[float]]], cost: str, held_out: bool) -> bytes:
    """Accuracy against a cost: a marker at each name's mean, and a dot for each of its runs."""
    figure = Figure((9, max(4.2, 0.6 + 0.25 * len(points))), layout="constrained")
    axes = figure.subplots()
    for index, (name, (x, scores)) in enumerate(points.items()):
        colour, marker = f"C{index % 10}", MARKERS[index % len(MARKERS)]
        axes.plot(x, np.mean(scores), marker, color=colour, markersize=8, label=_label(name))
        axes.plot([x] * len(scores), scores, ".", color=colour, alpha=0.5)
    axes.set(xlabel=cost, ylabel=f"{accuracy_name(held_out)} (%)")
    figure.legend(loc="outside right upper")
    return _png(figure)


@styled
def plot_confusion(counts: np.ndarray, totals: np.ndarray, names: Sequence[str], title: str) -> bytes:
    """`counts[true, predicted]`, shaded by its share of the true class's total."""
    few = len(names) <= 20
    side = 3.5 + (0.35 if few else 0.13) * len(names)
    figure = Figure((side + 1, side), layout="constrained")
    axes, shares = figure.subplots(), 100 * counts / np.maximum(totals, 1)[:, None]
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="share of the true class (%)", shrink=0.7
    )
    labels = [_label(name if len(name) <= 24 else f"{name[:12]}…{name[-11:]}") for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=9 if few else 7)
    axes.set_yticks(range(len(names)), labels, fontsize=9 if few else 7)
    for row, column in np.argwhere(counts) if few else ():
        colour = "white" if shares[row, column] > 50 else "black"
        axes.text(column, row, str(counts[row, column]), color=colour, ha="center", va="center", fontsize=8)
    axes.set(xlabel="predicted class", ylabel="true class", title=title)
    axes.grid(False)
    return _png(figure)
