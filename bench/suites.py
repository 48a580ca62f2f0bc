"""What is measured: named suites of cases. Each case is one row of a table, and its rivals are the columns."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from soag_kernels.measure import PAPER_STAGES

RESNET50_STAGES = ((256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7))
PLAIN, FORMS = ("eager", "compiled"), ("moments", "streamed")
COMPILED = ("compiled", "algebra", "fused_compiled")
WHOLE = ("base", "eager", "fused")  # The rivals for a whole network.
GRAPH = "+graph"  # After a rival's name: replayed from a CUDA graph.
PASSES = {"copy": 2, "pool": 1, "scale": 2, "scale_backward": 2, "pool_backward": 3}  # Reads and writes the size of x.
LABELS = {
    "eager": "Reference",
    "compiled": "Compiled reference",
    "algebra": "Compiled moments",
    "moments": "Moments forced",
    "streamed": "Streamed forced",
    "aten": "aten forced",
    "se": "SE",
    "unmasked": "Fused, no mask",
    "relu": "Fused, ReLU",
    "base": "No attention",
    "fused_compiled": "Fused, compiled",
}


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    rivals: tuple[str, ...]
    width: int = 512
    kind: str = "layer"  # A key of `entrants.KINDS`.
    subject: str = ""  # The network, or else a word on where the shape comes from.
    precision: str = "fp32"  # Or "bf16" throughout, or "autocast": a bf16 input and fp32 parameters.
    channels_last: bool = False
    training: bool = True
    rounds: int = 7
    memory: bool = False  # Whether to measure the peak.
    channel_dim: int = 1
    batch_norm: bool = False
    masked: bool = False
    gelu: bool = False  # A gate that runs as modules.

    @property
    def name(self) -> str:
        """Leaves out the defaults: width 512, fp32, contiguous and training."""
        words = [f"{self.subject} {'×'.join(map(str, self.shape))}".strip()]
        words += [f"width {self.width}" * (self.width != 512), "BatchNorm" * self.batch_norm, "GELU" * self.gelu]
        words += ["masked" * self.masked, self.precision * (self.precision != "fp32")]
        return ", ".join(
            filter(None, [*words, "channels_last" * self.channels_last, "inference" * (not self.training)])
        )

    def shrunk(self) -> "Case":
        """The same case, small enough for Triton's interpreter."""
        limits = [
            8 if self.kind in ("network", "head") else 4,
            *[8 if self.kind == "network" else 3] * (len(self.shape) - 1),
        ]
        limits[self.channel_dim] = 8
        return replace(self, shape=tuple(map(min, self.shape, limits)), width=min(self.width, 16), rounds=2)


def label(rival: str) -> str:
    name = rival.removesuffix(GRAPH)
    return LABELS.get(name, name.replace("_", " ").capitalize()) + ", graph" * (name != rival)


def graphed(*rivals: str) -> tuple[str, ...]:
    return tuple(rival + GRAPH for rival in rivals)


def paper() -> Iterator[Case]:
    """Compiling takes longer than timing, so only fp32 training has compiled rivals."""
    shapes = [(128, *stage) for stage in PAPER_STAGES]
    yield from (Case(shape, (*PLAIN, "algebra", "fused", "se"), rounds=11) for shape in shapes)
    yield from (Case(shape, (*PLAIN, "fused", "se"), batch_norm=True) for shape in shapes)
    variants: list[dict[str, Any]] = [{"channels_last": True}, {"precision": "bf16"}, {"training": False}]
    variants.append({"precision": "bf16", "channels_last": True})
    yield from (Case(shape, ("eager", "fused", "se"), rounds=5, **each) for each, shape in product(variants, shapes))


def shapes() -> Iterator[Case]:
    """Each in one layout, taken in turn. Batches are small enough for the reference to take under a second."""
    listed: list[tuple[str, tuple[int, ...]]] = [("ResNet-50", (8, *stage)) for stage in RESNET50_STAGES]
    listed += [("MobileNet", (32, 24, 56, 56)), ("detection", (2, 256, 100, 152))]
    for index, (subject, shape) in enumerate(listed):
        yield Case(shape, (*PLAIN, "fused", "se"), subject=subject, channels_last=bool(index % 2))
    yield Case((2, 64, 16, 28, 28), (*PLAIN, "fused"), subject="video")


def interfaces() -> Iterator[Case]:
    """Each small, then large. The widest head is that of compact bilinear pooling."""
    case = partial(Case, rivals=(*PLAIN, "fused"))
    sequences = [case(shape, subject="sequence") for shape in ((2, 32, 100), (32, 64, 1000))]
    tokens = [case(shape, subject="tokens", channel_dim=-1) for shape in ((1, 197, 384), (32, 1024, 128))]
    grids = [case(shape, subject="channel axis last", channel_dim=-1) for shape in ((1, 7, 7, 768), (8, 56, 56, 96))]
    heads = [case(shape, kind="head", subject="head") for shape in ((8, 64, 4, 4), (128, 64, 16, 16))]
    yield from (*sequences, *tokens, *grids, *heads, case((8, 512, 14, 14), width=8192, kind="head", subject="head"))
    for unmasked in (*sequences, tokens[1], heads[1]):
        yield replace(unmasked, rivals=(*unmasked.rivals, "unmasked"), masked=True, rounds=11)
    for stage in PAPER_STAGES[::2]:
        yield Case((128, *stage), (*PLAIN, "fused", "relu"), gelu=True)


def aten() -> Iterator[Case]:
    """The backend of devices that have no kernels, forced here."""
    for shape in ((128, 16, 32, 32), (128, 64, 8, 8), (8, 1024, 14, 14)):
        yield Case(shape, ("eager", "aten"), precision="autocast")
    for shape in ((128, 16, 32, 32), (8, 1024, 14, 14), (1, 2048, 7, 7), (2, 128, 7, 7), (1, 16, 32, 32)):
        yield Case(shape, ("eager", "aten"))


def reference_cost(channels: int, pixels: int, width: int) -> int:
    """Roughly, in multiply-adds for a sample. The constant stands for the passes over the wide tensors."""
    return 6 * width * pixels * (channels + 64)


def untuned(seed: int) -> Iterator[Case]:
    """Channels (8 to 1,024), side (6 to 80) and width (64 to 512) are log-uniform, and the layout is a coin toss.

    The batch is the largest, up to 128, that keeps the reference within 3e10 multiply-adds.
    """
    draw = random.Random(seed)
    for _ in range(6):
        channels, side, width = (
            round(low * (high / low) ** draw.random()) for low, high in ((8, 1024), (6, 80), (64, 512))
        )
        batch = min(128, int(3e10 / reference_cost(channels, side * side, width)))
        yield Case((batch, channels, side, side), (*PLAIN, "fused"), width, channels_last=draw.random() < 0.5)


def small() -> Iterator[Case]:
    sized = [((batch, *stage), 512) for batch in (1, 2) for stage in (*PAPER_STAGES, RESNET50_STAGES[3])]
    for training, (shape, width) in product((True, False), [*sized, ((1, 8, 4, 4), 16)]):
        yield Case(shape, ("eager", "fused"), width, training=training, rounds=9)


def plan() -> Iterator[Case]:
    """A grid about the crossover of the two forms, without the points that would take over a fraction of a second."""
    for channels, side, width, batch in product((128, 256, 512), (7, 28), (64, 512), (2, 32)):
        if batch * reference_cost(channels, side * side, width) < 1e10:
            yield Case((batch, channels, side, side), FORMS, width)


def scaling() -> Iterator[Case]:
    """Time and peak memory against width, at ten times the batch and the pixels, and where K would be huge."""
    for width in (16, 256, 2048):
        yield Case((32, *PAPER_STAGES[0]), ("eager", "fused"), width, memory=True)
    for shape in ((32, 128, 28, 28), (320, 128, 28, 28), (32, 128, 280, 28)):
        yield Case(shape, ("fused",), 256, memory=True)
    yield Case((2, 1024, 7, 7), ("moments",), 1024, subject="large K", memory=True)


def cifar(subject: str, rivals: tuple[str, ...], **options: Any) -> Case:
    return Case((128, 3, 32, 32), rivals, 256, "network", subject, **options)


def networks() -> Iterator[Case]:
    """The differences are a few percent, so there are many rounds."""
    yield cifar("resnet20", (*WHOLE, "fused_compiled"), rounds=41, memory=True)
    yield cifar("resnet20", ("base", "fused"), channels_last=True, rounds=41)
    yield cifar("resnet20 with the head", WHOLE, rounds=21, memory=True)
    yield Case((8, 3, 224, 224), WHOLE, kind="network", subject="resnet50 with insert", rounds=11, memory=True)


def gpu_suites() -> dict[str, list[Case]]:
    """In order of worth, as a time limit may cut off the last."""
    usual: dict[str, Any] = {"precision": "autocast", "channels_last": True}
    case: Any = partial(Case, **usual)
    rivals: tuple[str, ...] = (*PLAIN, "algebra", "fused", "streamed")
    rivals += graphed(*rivals, "moments", "se")
    stages, late = (list(product((False, True), each)) for each in (PAPER_STAGES, RESNET50_STAGES))
    return {
        # The reference goes first, so that starting CUDA and its libraries is not counted.
        "gpu-first-call": [case((128, *PAPER_STAGES[0]), ("eager", "fused"), batch_norm=True)],
        "gpu-paper": [case((128, *stage), rivals, batch_norm=on) for on, stage in stages],
        # The card finishes so small a batch before the next call arrives, so this is the host's time.
        "gpu-host": [case((4, *stage), ("se", "fused"), batch_norm=on) for on, stage in stages],
        "gpu-step": [cifar("resnet20", WHOLE + graphed(*WHOLE), rounds=15, memory=True, **usual)],
        # 256 MiB each, which is twice the largest L2 cache. The width is small, so that reading `x` is what counts.
        "gpu-passes": [case((2**15 // n, n, 64, 64), graphed(*PASSES), 16, "passes") for n in (16, 32, 64)],
        "gpu-resnet50": [case((64, *stage), graphed(*PLAIN, "fused"), batch_norm=on) for on, stage in late],
    }


def default_suites(seed: int) -> dict[str, list[Case]]:
    listed = (paper, shapes, interfaces, aten, small, plan, networks, scaling)
    return {suite.__name__: list(suite()) for suite in listed} | {"random": list(untuned(seed))}
