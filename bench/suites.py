"""What is measured: named suites of cases. Each case is one row of a table, and its rivals are the columns."""

import inspect
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from soag_kernels.measure import PAPER_STAGES
from soag_net import soag_resnet

from .routes import ROUTES

RESNET50_STAGES = ((256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7))
PLAIN, FORMS = ("eager", "compiled"), ("moments", "streamed")
RIVALS = (*PLAIN, "algebra")
WHOLE = ("base", "eager", "fused")  # The rivals for a whole network.
ON_GPU: dict[str, Any] = {"precision": "autocast", "channels_last": True}
GRAPH = "+graph"  # After a rival's name: replayed from a CUDA graph.
PASSES = {"copy": 2, "statistics": 1, "scale": 2, "scale_backward": 2, "input_gradient": 3}  # Reads and writes of x.
LABELS = {
    "eager": "Reference",
    "compiled": "Compiled reference",
    "algebra": "Compiled moments",
    "fused": "Fused",
    "moments": "Moments forced",
    "streamed": "Streamed forced",
    "se": "SE layer",
    "fp32": "Fused in fp32",
    "batch10": "10× batch",
    "pixels10": "10× pixels",
    "base": "No attention",
    "fused_compiled": "Fused, compiled",
    "mm": "torch.mm",
    "conv": "1×1 convolution",
}


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    rivals: tuple[str, ...]
    width: int = 512
    kind: str = "layer"  # A key of `entrants.KINDS`.
    subject: str = ""  # The network or the route, or else a word on where the shape comes from.
    precision: str = "fp32"  # Or "bf16" throughout, or "autocast": a bf16 input and fp32 parameters.
    channels_last: bool = False
    training: bool = True
    rounds: int = 5
    memory: bool = False

    @property
    def size(self) -> str:
        return "×".join(map(str, self.shape))

    @property
    def name(self) -> str:
        """Leaves out the defaults: width 512, fp32, contiguous and training."""
        words = [f"{self.subject} {self.size}".strip()]
        words += [f"width {self.width}"] * (self.width != 512) + [self.precision] * (self.precision != "fp32")
        return ", ".join(words + ["channels_last"] * self.channels_last + ["inference"] * (not self.training))

    def shrunk(self) -> "Case":
        """The same case, small enough for Triton's interpreter."""
        batch, channels, *image = self.shape
        sides = (min(side, 8 if self.kind == "network" else 3) for side in image)
        return replace(self, shape=(min(batch, 2), min(channels, 8), *sides), width=min(self.width, 16))


def label(rival: str) -> str:
    name = rival.removesuffix(GRAPH)
    return LABELS.get(name, name.replace("_", " ").capitalize()) + ", graph" * (name != rival)


def graphed(*rivals: str) -> tuple[str, ...]:
    return tuple(rival + GRAPH for rival in rivals)


def machine(gpu: bool) -> Iterator[Case]:
    """Copies of 1 to 256 MiB, as caches make small ones faster, and a large product by two of torch's routes."""
    for mebibytes in (1, 2, 4, 8, 16, 32, 256):
        yield Case((mebibytes, 64, 64, 64), ("copy",), kind="machine", subject="copy")
    size = 4096 if gpu else 1024
    for precision in ("fp32", "bf16"):
        yield Case(
            (size // 256, size, 32, 32), ("mm", "conv"), size, "machine", "product", precision, channels_last=True
        )


def paper() -> Iterator[Case]:
    """To bound the time spent compiling, other than in fp32 training each type is compiled in one layout."""
    for training, precision, last, stage in product((True, False), ("fp32", "bf16"), (False, True), PAPER_STAGES):
        headline = training and precision == "fp32"
        rivals: tuple[str, ...] = RIVALS if headline or last == (precision == "bf16") else ("eager",)
        rivals += ("fused", *FORMS, "se") + ("fp32",) * (precision == "bf16")
        yield Case(
            (128, *stage), rivals, precision=precision, channels_last=last, training=training, rounds=5 + 6 * headline
        )


def quick() -> Iterator[Case]:
    """The paper's stages. Only the first is compiled."""
    for stage in PAPER_STAGES:
        yield Case((128, *stage), (*(RIVALS if stage == PAPER_STAGES[0] else ("eager",)), "fused", *FORMS, "se"))


def shapes() -> Iterator[Case]:
    """Each in one layout, taken in turn. Batches are small enough for the reference to take under a second."""
    listed: list[tuple[str, tuple[int, ...]]] = [("ResNet-50", (8, *stage)) for stage in RESNET50_STAGES]
    listed += [("MobileNet", (32, *stage)) for stage in ((24, 56, 56), (40, 28, 28), (112, 14, 14))]
    listed += [("detection", (2, 256, 100, 152)), ("video", (2, 64, 16, 28, 28))]
    for index, (subject, shape) in enumerate(listed):
        yield Case(shape, (*RIVALS, "fused", *FORMS, "se"), subject=subject, channels_last=bool(index % 2))


def widths() -> Iterator[Case]:
    for width in (16, 32, 64, 128, 256, 512, 1024, 2048):
        rivals = RIVALS if width in (16, 256, 2048) else ("eager",)
        yield Case((32, *PAPER_STAGES[0]), (*rivals, "fused", *FORMS), width, memory=True)


def reference_cost(channels: int, pixels: int, width: int) -> int:
    """Roughly, in multiply-adds for a sample. The constant stands for the passes over the wide tensors."""
    return 6 * width * pixels * (channels + 64)


def untuned(seed: int) -> Iterator[Case]:
    """Channels (8 to 1,024), side (6 to 80) and width (64 to 512) are log-uniform, and the layout is a coin toss.

    The batch is the largest, up to 128, that keeps the reference within 3e10 multiply-adds.
    """
    draw = random.Random(seed)
    for _ in range(12):
        channels, side, width = (
            round(low * (high / low) ** draw.random()) for low, high in ((8, 1024), (6, 80), (64, 512))
        )
        batch = min(128, int(3e10 / reference_cost(channels, side * side, width)))
        yield Case((batch, channels, side, side), (*PLAIN, "fused"), width, channels_last=draw.random() < 0.5)


def small() -> Iterator[Case]:
    sized = [((batch, *stage), 512) for batch in (1, 2) for stage in (*PAPER_STAGES, RESNET50_STAGES[3])]
    sized += [((1, 8, 4, 4), 16), ((4, 16, 8, 8), 32)]
    for training, (shape, width) in product((True, False), sized):
        yield Case(shape, ("eager", "fused"), width, training=training, rounds=9)


def plan() -> Iterator[Case]:
    """A grid, without the points at which either form would take more than a fraction of a second."""
    for channels, side, width, batch in product((32, 128, 256, 512), (7, 28), (64, 512), (2, 32)):
        if batch * reference_cost(channels, side * side, width) < 4e10:
            yield Case((batch, channels, side, side), FORMS, width)


def scaling() -> Iterator[Case]:
    """The smaller size is already too large for a cache, or else bound by arithmetic."""
    for shape, width in (((128, 16, 64, 64), 128), ((32, 128, 28, 28), 256), ((4, 1024, 14, 14), 256)):
        yield Case(shape, ("fused", "batch10", "pixels10"), width, memory=True)
    yield Case((2, 1024, 7, 7), ("moments",), 1024, subject="large K", rounds=3, memory=True)


def routes() -> Iterator[Case]:
    """One shape at which the moments identity helps, and one at which it cannot."""
    for route, shape in product(ROUTES, ((8, 32, 16, 16), (4, 512, 7, 7))):
        yield Case(shape, ("eager", "fused"), kind="route", subject=route, rounds=15)


def soag_net_case(subject: str, rivals: tuple[str, ...], **options: Any) -> Case:
    """A step of a CIFAR network, as `soag_net` builds it by default."""
    width = inspect.signature(soag_resnet).parameters["width"].default
    return Case((128, 3, 32, 32), rivals, width, "network", subject, **options)


def networks() -> Iterator[Case]:
    for subject in ("resnet20", "resnet56"):
        yield soag_net_case(subject, WHOLE, memory=True)
    yield Case((8, 3, 224, 224), WHOLE, kind="network", subject="resnet50", memory=True)


def step() -> Iterator[Case]:
    """A difference of a few percent, so many rounds."""
    for last in (False, True):
        yield soag_net_case("resnet20", ("base", "fused"), channels_last=last, rounds=61)


def compiled() -> Iterator[Case]:
    yield soag_net_case("resnet20", ("fused", "fused_compiled"), rounds=31)


def on_gpu(shape: tuple[int, ...], rivals: tuple[str, ...], **options: Any) -> Case:
    return Case(shape, rivals, **ON_GPU, **options)


def gpu_suites() -> dict[str, list[Case]]:
    """In order of worth, as a slow machine may not reach the last."""
    both = (*RIVALS, "fused", "streamed")
    return {
        "gpu-paper": [on_gpu((128, *stage), (*both, *graphed(*both, "moments", "se"))) for stage in PAPER_STAGES],
        "gpu-step": [soag_net_case("resnet20", WHOLE + graphed(*WHOLE), **ON_GPU, rounds=15, memory=True)],
        # 256 MiB each, which is twice the largest L2 cache. These passes do not depend on the width.
        "gpu-passes": [
            on_gpu((2**15 // channels, channels, 64, 64), graphed(*PASSES), kind="passes", width=16)
            for channels in (16, 32, 64)
        ],
        "gpu-resnet50": [on_gpu((64, *stage), graphed(*PLAIN, "fused")) for stage in RESNET50_STAGES],
        "gpu-batch": [on_gpu((1024, *stage), graphed("algebra", "fused")) for stage in PAPER_STAGES],
    }


def default_suites(seed: int, gpu: bool = False) -> dict[str, list[Case]]:
    """Scaling is last, as it leaves the largest heap."""
    first = {suite.__name__: list(suite()) for suite in (widths, paper, shapes)}
    last = {suite.__name__: list(suite()) for suite in (small, plan, routes, step, compiled, networks, scaling)}
    return {"machine": list(machine(gpu))} | first | {"random": list(untuned(seed))} | last
