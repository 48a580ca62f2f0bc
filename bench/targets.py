"""The project's speed and memory targets, each judged from a results file."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from soag_kernels.measure import PAPER_STAGES

from .results import Results, Row
from .suites import FORMS, GRAPH, PASSES, label

Figure = Callable[[Row], float]
OVER_PLAIN = dict(zip(PAPER_STAGES, (100, 22, 4.5), strict=True))
# The compiled moments route's own speed-up when the targets were set. Below it, that rival would be too easy.
ALGEBRA_OVER_PLAIN = dict(zip(PAPER_STAGES, (24.5, 7.2, 1.24), strict=True))
GPU_OVER_PLAIN = {GRAPH: (15, 5, 2), "": (4, 2, 1.5)}
TENFOLD = 11  # Growth in step with the work gives 10 itself, so a tenth is left for noise.


class Verdict(NamedTuple):
    name: str
    sign: str
    bound: float
    value: float | None

    @property
    def status(self) -> str:
        if self.value is None:
            return "not measured"
        return "met" if (self.value >= self.bound if self.sign == "≥" else self.value <= self.bound) else "missed"


def judge(
    sign: str,
    name: str,
    bound: float,
    rows: Sequence[Row],
    figure: Figure,
    summary: Callable[[Iterable[float]], float] | None = None,
) -> Verdict:
    """By the worst row, unless a `summary` is given. With any row missing there is no verdict."""
    try:
        values = [figure(row) for row in rows]
    except (KeyError, ZeroDivisionError):
        values = []
    return Verdict(name, sign, bound, (summary or (min if sign == "≥" else max))(values) if values else None)


at_least, at_most = partial(judge, "≥"), partial(judge, "≤")


def ratio(rival: str, other: str) -> Figure:
    return lambda row: row.ratio(rival, other)


def plan_loss(row: Row) -> float:
    """The planned form's time over the better form's."""
    return max(row.ratio(row.cells[FORMS[0]]["planned"], form) for form in FORMS)


def memory_growth(rival: str, row: Row) -> float:
    return row.cells[rival]["peak_bytes"] / row.cells["fused"]["peak_bytes"]


def share_of_k(row: Row) -> float:
    """Peak memory over the size of K, packed and in fp32."""
    return row.cells["moments"]["peak_bytes"] / (2 * row.case.width * row.case.shape[1] ** 2)


def share_of_copy(name: str, row: Row) -> float:
    return row.ratio("copy" + GRAPH, name + GRAPH) * PASSES[name] / PASSES["copy"]


def cpu_targets(suite: str, rows: Sequence[Row]) -> Iterator[Verdict]:
    if suite == "paper":
        headline = [row for row in rows if row.case.training and row.case.precision == "fp32"]
        for row in headline:
            name, stage = row.case.name, row.case.shape[1:]
            yield at_least(f"{name}: over plain", OVER_PLAIN[stage], [row], Row.over_plain)  # type: ignore[index]
            yield at_least(f"{name}: over compiled moments", 2, [row], ratio("algebra", "fused"))
        for row in headline[: len(PAPER_STAGES)]:
            bound, figure = ALGEBRA_OVER_PLAIN[row.case.shape[1:]], partial(Row.over_plain, rival="algebra")  # type: ignore[index]
            yield at_least(f"{row.case.name}: the rival, compiled moments, over plain", bound, [row], figure)
        contiguous = headline[: len(PAPER_STAGES)]
        yield at_least(
            "Kept for backward over the three stages: reference over fused",
            50,
            contiguous[:1],
            lambda _: kept(contiguous, "eager") / kept(contiguous, "fused"),
        )
        halves = [row for row in rows if row.case.precision == "bf16"]
        yield at_most("bf16 time over fp32 time, worst", 1, halves, ratio("fused", "fp32"))
        inference = [row for row in rows if not row.case.training]
        yield at_most("Bytes kept for backward in inference", 0, inference, lambda row: kept([row], "fused"))
    elif suite == "random":
        yield at_least("Random shapes: over plain, geometric mean", 4, rows, Row.over_plain, statistics.geometric_mean)
        yield at_least("Random shapes: over plain, worst", 1, rows, Row.over_plain)
    elif suite == "small":
        for mode, training in (("training", True), ("inference", False)):
            chosen = [row for row in rows if row.case.training == training]
            yield at_least(
                f"Batch 1, 2 and tiny layers, {mode}: over eager, worst", 1.1, chosen, ratio("eager", "fused")
            )
    elif suite == "plan":
        yield at_most("Planned form over the better form, worst", 1.15, rows, plan_loss)
    elif suite == "scaling":
        for rival in ("batch10", "pixels10"):
            yield at_most(f"Time at {label(rival)}, worst", TENFOLD, rows[:-1], ratio(rival, "fused"))
            yield at_most(f"Peak memory at {label(rival)}, worst", TENFOLD, rows[:-1], partial(memory_growth, rival))
        yield at_most("Peak memory over a width × channels² / 2 buffer", 0.1, rows[-1:], share_of_k)
    elif suite == "routes":
        yield at_most("Plain-PyTorch routes: time over the reference's, worst", 1.05, rows, ratio("fused", "eager"))
    elif suite == "step":
        for row in rows:
            yield at_most(f"{row.case.name}: step with SoAG over step without", 1.1, [row], ratio("fused", "base"))
    elif suite == "compiled":
        yield at_most("SoAG-ResNet-20 step: compiled over eager", 1, rows, ratio("fused_compiled", "fused"))


def kept(rows: Sequence[Row], rival: str) -> int:
    return sum(row.cells[rival]["saved_bytes"] for row in rows)


def gpu_targets(suite: str, rows: Sequence[Row]) -> Iterator[Verdict]:
    modes = {GRAPH: "with CUDA graphs", "": "without CUDA graphs"}
    over_algebra, over_plain = ratio("algebra" + GRAPH, "fused" + GRAPH), partial(Row.over_plain, suffix=GRAPH)
    if suite == "gpu-paper":
        for suffix, mode in modes.items():
            for row, bound in zip(rows, GPU_OVER_PLAIN[suffix], strict=True):
                figure = partial(Row.over_plain, suffix=suffix)
                yield at_least(f"{row.case.size}: over plain, {mode}", bound, [row], figure)
            figure = partial(Row.over_plain, rival="streamed", suffix=suffix)
            yield at_least(f"{rows[0].case.size}: streamed forced, over plain, {mode}", 2, rows[:1], figure)
    if suite in ("gpu-paper", "gpu-batch"):
        for row in rows:
            name = f"{row.case.size}: over compiled moments, {modes[GRAPH]}"
            yield at_least(name, 1 if suite == "gpu-paper" else 2, [row], over_algebra)
    elif suite == "gpu-resnet50":
        yield at_least(
            "ResNet-50 stages, graphs: over plain, geometric mean", 2, rows, over_plain, statistics.geometric_mean
        )
        yield at_least("ResNet-50 stages, graphs: over plain, worst", 1, rows, over_plain)
    elif suite == "gpu-passes":
        for name in list(PASSES)[1:]:
            yield at_least(
                f"{label(name)} pass: share of copy bandwidth, worst", 0.8, rows, partial(share_of_copy, name)
            )
    elif suite == "gpu-step":
        for suffix, mode in modes.items():
            name = f"ResNet-20: step with SoAG over step without, {mode}"
            yield at_most(name, 1.15, rows, ratio("fused" + suffix, "base" + suffix))


def verdicts(results: Results) -> list[Verdict]:
    """For the suites in the file. The targets set for CPUs are not applied to a GPU."""
    found: list[Verdict] = []
    for suite, rows in results.suites.items():
        found += gpu_targets(suite, rows)
        found += cpu_targets(suite, rows) if results.device == "cpu" else ()
    if "gpu-paper" in results.suites:
        found.append(Verdict("First call on a cold Triton cache, seconds", "≤", 10, results.facts.get("first_call")))
    return found
