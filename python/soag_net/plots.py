"""Draws training curves and accuracy against width, as PNG bytes."""

import io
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
styled = matplotlib.rc_context(STYLE)  # type: ignore[arg-type]


def accuracy_name(held_out: bool) -> str:
    return "held-out accuracy" if held_out else "test accuracy"


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()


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
    names = [name.encode(errors="replace").decode() for name in series]  # A folder's name need not be valid UTF-8.
    figure.legend(axes.lines, names, loc="outside upper center", ncols=2)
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
