"""How this project measures: the one timing harness, a problem with its right answer, and the memory that it keeps.

`python -m soag_kernels`, the benchmarks and `soag reproduce` share this. It takes any layer, and imports none.
"""

import ctypes
import gc
import math
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

PAPER_STAGES = ((16, 32, 32), (32, 16, 16), (64, 8, 8))
TURN_SECONDS = 0.025  # A job's turn is as many calls as fit in this, and at least one.
QUEUE_SECONDS = 0.005  # On a GPU, calls are queued for this long between synchronisations.
# The most entries of one float64 projection that `exact_results` builds at once, if a sample is no larger.
CHUNK_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
GLIBC = platform.libc_ver()[0] == "glibc"
TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # From malloc.h.


def keep_pages(below: int | None = None) -> None:
    """Has malloc keep freed blocks for reuse: all of them, or those `below` a number of bytes.

    By default each wide tensor is mapped afresh, and its page faults would slow the rivals more than us.
    """
    if GLIBC:
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(*((MMAP_MAX, 0) if below is None else (MMAP_THRESHOLD, below)))
        libc.mallopt(TRIM_THRESHOLD, -1)


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    threads = torch.get_num_threads()
    return f"{model[1] if model else platform.machine()}, {threads} thread{'s' * (threads > 1)}"


def seconds_each(job: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The wall time of a call, with the device's queue empty before the first and after the last."""

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        job()
    return (now() - start) / calls


def take_turns(
    jobs: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    between: Callable[[], object] = lambda: None,
) -> dict[str, list[float]]:
    """Each job's median seconds a call, in each round. Jobs take turns, so that a busy moment slows them alike.

    Each is warmed up first. `between` is called, untimed, before every turn.
    """
    turns = {}
    for name, job in jobs.items():
        warm_up = [seconds_each(job, device) for _ in range(2)]
        while warm_up[-1] < TURN_SECONDS and sum(warm_up[1:]) < TURN_SECONDS:
            warm_up.append(seconds_each(job, device))
        calls = 1 if device.type == "cpu" else max(1, round(QUEUE_SECONDS / min(warm_up)))
        turns[name] = calls, max(1, round(TURN_SECONDS / min(warm_up) / calls))

    times: dict[str, list[float]] = {name: [] for name in jobs}
    collecting = gc.isenabled()
    gc.disable()
    try:
        for _ in range(rounds):
            for name, (calls, samples) in turns.items():
                gc.collect(0)  # All that the last turn left behind is in the youngest generation.
                between()
                if samples > 1:  # A short call runs once untimed, as the job before it has emptied the caches.
                    jobs[name]()
                times[name].append(median(seconds_each(jobs[name], device, calls) for _ in range(samples)))
    finally:
        if collecting:
            gc.enable()
    return times


def typical_times(rounds: Sequence[Sequence[float]]) -> list[float]:
    """Each job's median over the rounds, after scaling every round to the median pace, so that drift cancels."""
    usual = [median(job) for job in zip(*rounds, strict=True)]
    paces = [median(taken / each for taken, each in zip(times, usual, strict=True)) for times in rounds]
    return [
        median(paces) * median(taken / pace for taken, pace in zip(job, paces, strict=True))
        for job in zip(*rounds, strict=True)
    ]


def problem(layer: Any, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """An input for a reference layer or head, whose samples differ in scale, and a dense upstream gradient.

    A gate's biases are moved so that no ReLU input is near zero, where rounding alone would switch a gradient.
    """
    x = torch.randn(shape, device=layer.proj_a.weight.device).add_(0.5)
    x.movedim(0, -1).mul_(torch.linspace(1.25, 0.75, len(x), device=x.device))
    if not hasattr(layer, "fc1"):
        return x, x.new_empty(len(x), layer.width).normal_()
    with torch.no_grad():
        hidden: list[Tensor] = []
        with layer.fc1.register_forward_hook(lambda fc1, _, output: hidden.append(output - fc1.bias)):
            layer(x[:4])
        layer.fc1.bias.fill_(3 * hidden[0].abs().max())[1::2].neg_()
    return x, torch.randn_like(x)


def exact_results(exact: Any, x: Tensor, dy: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """What `testing.results` gives for a float64 layer, a few samples at a time unless a batch norm ties them."""
    pixels = math.prod(x.shape[1:]) // exact.channels
    step = CHUNK_ELEMENTS.get(x.device.type, 0) // (exact.width * pixels)
    step = len(x) if any(isinstance(part, nn.BatchNorm1d) for part in exact.modules()) else max(1, step)
    exact.zero_grad()
    outputs, gradients = [], []
    for start in range(0, len(x), step):
        some = slice(start, start + step)
        part = x[some].detach().double().requires_grad_()
        y = exact(part, None if mask is None else mask[some])
        y.backward(dy[some].double())
        outputs.append(y.detach())
        gradients.append(part.grad)
    sums = {f"d{name}": parameter.grad for name, parameter in exact.named_parameters()}
    return {"y": torch.cat(outputs), "dx": torch.cat(gradients)} | sums  # type: ignore[arg-type]


def saved_bytes(layer: nn.Module, x: Tensor, *others: Tensor | None) -> int:
    """The memory that a call keeps for backward, beyond its input, its output and the parameters."""
    kept: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.detach()), lambda _: x):
        y = layer(x.detach().requires_grad_(), *others)  # Nothing is unpacked: there is no backward pass.
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in kept}
    for tensor in chain((x, y), layer.parameters()):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
