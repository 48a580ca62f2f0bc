"""Declares the registered operators, and what they count for in FLOPs. operators.py implements them.

`soag::pool` is what Dynamo and `torch.export` record. It picks a route and becomes `soag::pool_forward`, whose
autograd rule, in autograd.py, calls `soag::pool_backward`. Stored programs hold these three, so each may only gain
arguments at its end, with defaults. The layer's two operators run inside its autograd Function, and are never stored.
Their `running` holds those of `Running` that exist.
"""

import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..operands import Form
from ..torch_internals import flop_registries

# The compiler's disk caches know a graph by its operators and their arguments, but hold the route that `soag::pool`
# took and the sizes that `soag::pool_forward` gave. Both take this number, which changes with the installed code.
BUILD = sum(zlib.crc32(p.read_bytes()) for p in Path(__file__).parents[1].rglob("*") if p.suffix in (".py", ".so"))
OPERANDS = "Tensor x, Tensor weight_a, Tensor weight_b, Tensor? bias_a, Tensor? bias_b"
IMAGE = "Tensor? mask=None, int channel_dim=1"
GATE = "Tensor? norm_weight, Tensor? norm_bias, Tensor weight1, Tensor bias1, Tensor weight2, Tensor bias2"
CHOICE = (
    "Tensor? mask, str backend, str form, str rounding, int channel_dim, bool channels_last, "
    "str norm, float eps, str activation, float low, float high"
)
library = torch.library.Library("soag", "DEF")
for schema in (
    f"pool({OPERANDS}, str? backend, str? form, int build, {IMAGE}) -> Tensor",
    f'pool_forward({OPERANDS}, str backend, str form, int build=0, {IMAGE}, str rounding="none") -> (Tensor, Tensor)',
    f"pool_backward({OPERANDS}, str backend, str form, MemoryFormat layout, Tensor saved, Tensor dz, "
    f'bool need_input, bool need_weights, {IMAGE}, str rounding="none") -> Tensor[]',
    f"layer_forward({OPERANDS}, {GATE}, Tensor(a!)[] running, {CHOICE}, float momentum, bool keep) -> Tensor[]",
    f"layer_backward({OPERANDS}, {GATE}, Tensor[] running, {CHOICE}, "
    "Tensor[] saved, Tensor dy, bool need_input, bool need_weights, bool need_gate) -> Tensor[]",
):
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))


def pool_flops(
    x: Tensor, weight: Tensor, form: Form, need_input: bool | None = None, need_weights: bool = False
) -> int:
    """Twice the multiply-adds that a form needs: forward if `need_input` is None, and otherwise backward."""
    batch, (width, channels) = x.shape[0], weight.shape[:2]
    pixels, triangle = x.numel() // max(batch * channels, 1), channels * (channels + 1) // 2
    uses = 1 if need_input is None else need_input + need_weights
    if form == "streamed":
        return 2 * batch * uses * 2 * width * channels * pixels
    over_pixels = triangle if need_input is None else need_input * channels * channels
    return 2 * batch * (pixels * over_pixels + uses * width * (triangle + 2 * channels))


def layer_flops(arguments: tuple[Any, ...], *needs: bool) -> int:
    x, weight, weight1, weight2, form = (arguments[index] for index in (0, 1, 7, 9, 14))
    gate = 2 * x.shape[0] * (weight1.numel() + weight2.numel()) * (1 + sum(needs[2:]))
    return gate + pool_flops(x, weight, form, *needs[:2])


def teach_flop_counters() -> None:
    """Gives any active `FlopCounterMode` our formulas. Registering them at import would also import Triton."""
    if torch.compiler.is_dynamo_compiling():
        return
    soag = torch.ops.soag
    for registry in flop_registries():
        registry.setdefault(soag.pool_forward, lambda *given, **_: pool_flops(given[0], given[1], given[6]))
        registry.setdefault(
            soag.pool_backward, lambda *given, **_: pool_flops(given[0], given[1], given[6], *given[10:12])
        )
        registry.setdefault(soag.layer_forward, lambda *given, **_: layer_flops(given))
        registry.setdefault(soag.layer_backward, lambda *given, **_: layer_flops(given, *given[25:]))
