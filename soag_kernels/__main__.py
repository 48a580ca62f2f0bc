"""Checks this install: the fused layer against the reference at the paper's stages, then a few training steps."""

import argparse
import copy
import math
import sys
from functools import partial
from statistics import median
from typing import Any

import torch

from soag_net import soag_resnet20

from . import SoAG, __version__, explain, fuse
from .measure import (
    PAPER_STAGES,
    default_device,
    describe,
    exact_results,
    keep_pages,
    problem,
    saved_bytes,
    take_turns,
)
from .testing import assert_accurate, errors, reference_of, results

WIDTH, TURNS, STEPS = 512, 3, 6
ROW = "{:<14}{:<20}{:>8}{:>12}{:>10}{:>10}{:>13}{:>11}"


def compare(shape: tuple[int, ...], device: torch.device) -> tuple[str, str | None]:
    """Prints one stage's row. Returns the route's reason, and what is wrong if parity fails."""
    torch.manual_seed(0)
    reference = SoAG(shape[1], WIDTH, device=device)
    x, dy = problem(reference, shape)
    fused: Any = fuse(copy.deepcopy(reference))
    layers = reference, fused
    stage, route = " x ".join(map(str, shape[1:])), explain(fused, x)
    jobs = {type(layer).__name__: partial(results, layer, x, dy) for layer in layers}
    want, got, fault = exact_results(reference_of(fused), x, dy), jobs["FusedSoAG"](), None
    try:
        assert_accurate(got, want, x.dtype, jobs["SoAG"])
    except AssertionError as error:
        fault = f"{stage}: {error}"

    slow, fast = map(median, take_turns(jobs, TURNS, device).values())
    worst = torch.tensor(list(errors(got, want).values())).max()  # Unlike Python's, this keeps a NaN.
    cells = [f"{worst:.0e}", f"{slow * 1e3:.1f} ms", f"{fast * 1e3:.1f} ms", f"{slow / fast:.1f}x"]
    cells += [f"{saved_bytes(layer, x) / 2**20:.1f} MiB" for layer in layers]
    print(ROW.format(stage, f"{route.backend}, {route.form}", *cells), flush=True)
    return route.reason, fault


def train(batch: int, device: torch.device) -> list[float]:
    torch.manual_seed(0)
    model = soag_resnet20(num_classes=10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    images, labels = torch.randn(batch, 3, 32, 32, device=device), torch.randint(10, (batch,), device=device)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(batch: int = 128) -> int:
    device = default_device()
    print(f"soag-kernels {__version__}, torch {torch.__version__}, on {device.type} ({describe(device)})\n")
    print(f"Forward plus backward in fp32, batch {batch}, width {WIDTH}, against the reference in eager PyTorch.")
    print("The error is the largest over the output and all gradients, relative to the reference in float64.\n")
    print(f"{'':42}{f'time, median of {TURNS}':^32}{'kept for backward':>24}")
    print(ROW.format("stage", "route", "error", "reference", "fused", "speed-up", "reference", "fused"), flush=True)
    reasons, found = zip(*(compare((batch, *stage), device) for stage in PAPER_STAGES), strict=True)
    print("", *dict.fromkeys(reasons), sep="\n")

    print("\nSoAG-ResNet-20, loss on one batch of random images:", end=" ", flush=True)
    losses = train(batch, device)
    print(*(f"{loss:.3f}" for loss in losses))
    faults = [f"Parity FAILED at {fault}" for fault in found if fault]
    if not all(map(math.isfinite, losses)):
        faults.append("Training FAILED: the loss is not finite")
    print("", *faults or ["Parity holds."], sep="\n", file=sys.stderr if faults else sys.stdout)
    return 1 if faults else 0


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m soag_kernels", description=__doc__).parse_args()
    keep_pages()
    sys.exit(main())
