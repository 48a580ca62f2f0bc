"""Declares the registered operators, and what they count for in FLOPs. operators.py implements them.

`soag::pool` is what Dynamo and `torch.export` record. It picks a route and becomes `soag::pool_forward`, whose
autograd rule, in autograd.py, calls `soag::pool_backward`. Stored programs hold these three, so each may only gain
arguments at its end, with defaults. The layer's two operators run inside its autograd Function, and are never stored.
Their `running` holds those of `Running` that exist.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..torch_internals import defaults_of, flop_registries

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


def by_name(name: str, function: Callable[[SimpleNamespace], Any]) -> Callable[..., Any]:
    """Gives `function` an operator's arguments under their names in its schema, with the defaults filled in."""
    defaults = defaults_of(getattr(torch.ops.soag, name))
    return lambda *given, **_: function(SimpleNamespace(**defaults | dict(zip(defaults, given, strict=False))))


def pool_flops(given: SimpleNamespace, *needs: bool) -> int:
    """Twice the multiply-adds that a form needs: forward, or backward given `need_input` and `need_weights`."""
    batch, (width, channels) = given.x.shape[0], given.weight_a.shape[:2]
    pixels, triangle = given.x.numel() // max(batch * channels, 1), channels * (channels + 1) // 2
    uses = sum(needs) if needs else 1
    if given.form == "streamed":
        return 2 * batch * uses * 2 * width * channels * pixels
    over_pixels = needs[0] * channels * channels if needs else triangle
    return 2 * batch * (pixels * over_pixels + uses * width * (triangle + 2 * channels))


def pool_backward_flops(given: SimpleNamespace) -> int:
    return pool_flops(given, given.need_input, given.need_weights)


def gate_flops(given: SimpleNamespace) -> int:
    return 2 * given.x.shape[0] * (given.weight1.numel() + given.weight2.numel())


FLOPS = {
    getattr(torch.ops.soag, name): by_name(name, formula)
    for name, formula in (
        ("pool_forward", pool_flops),
        ("pool_backward", pool_backward_flops),
        ("layer_forward", lambda given: pool_flops(given) + gate_flops(given)),
        ("layer_backward", lambda given: pool_backward_flops(given) + gate_flops(given) * (1 + given.need_gate)),
    )
}


def teach_flop_counters() -> None:
    """Gives any active `FlopCounterMode` our formulas. Registering them at import would also import Triton."""
    if not torch.compiler.is_dynamo_compiling():
        for registry in flop_registries():
            registry.update(FLOPS | registry)
