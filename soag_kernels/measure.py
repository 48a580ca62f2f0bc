"""What `python -m soag_kernels` and the benchmarks share: a problem, its right answer, and the memory that it keeps."""

import ctypes
import math
import platform
import re
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from . import FusedSoAG, second_order_pool, use_backend
from .testing import reference_of, results

PAPER_STAGES = ((16, 32, 32), (32, 16, 16), (64, 8, 8))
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


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def problem(shape: tuple[int, ...], width: int, device: torch.device) -> tuple[FusedSoAG, Tensor, Tensor]:
    """A seeded layer, an input and a dense upstream gradient, in fp32.

    The gate's biases are moved so that no ReLU input is near zero, where rounding alone would switch a gradient.
    """
    torch.manual_seed(0)
    layer = FusedSoAG(shape[1], width, device=device)
    x = torch.randn(shape, device=device).add_(0.5)
    with torch.no_grad(), use_backend("reference"):
        z = second_order_pool(x[:4], layer.proj_a.weight, layer.proj_b.weight, layer.proj_a.bias, layer.proj_b.bias)
        layer.fc1.bias.fill_(3 * (z @ layer.fc1.weight.T).abs().max())[1::2].neg_()
    return layer, x, torch.randn_like(x)


def exact_results(layer: FusedSoAG, x: Tensor, dy: Tensor) -> dict[str, Tensor]:
    """`results` of the reference in float64, a few samples at a time. The gate must have no batch norm."""
    exact = reference_of(layer)
    step = max(1, CHUNK_ELEMENTS[x.device.type] // (layer.width * math.prod(x.shape[2:])))
    samples: dict[str, list[Tensor]] = {"y": [], "dx": []}
    sums: dict[str, Tensor] = {}
    for part, dpart in zip(x.split(step), dy.split(step), strict=True):
        for name, value in results(exact, part.double(), dpart).items():
            if name in samples:
                samples[name].append(value)
            else:
                sums[name] = value + sums.get(name, 0)
    return {name: torch.cat(parts) for name, parts in samples.items()} | sums


def saved_bytes(layer: nn.Module, x: Tensor) -> int:
    """The memory that a call keeps for backward, beyond its input, its output and the parameters."""
    kept: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.detach()), lambda _: x):
        y = layer(x.detach().requires_grad_())  # Nothing is unpacked: there is no backward pass.
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in kept}
    for tensor in chain((x, y), layer.parameters()):
        sizes.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(sizes.values())
