"""The registered operators, through which compilers, exporters and dispatch modes reach the kernels.

`soag::pool` is what Dynamo and `torch.export` record. It picks a route and becomes `soag::pool_forward`, whose
autograd rule, in autograd.py, calls `soag::pool_backward`.
"""

import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import passes, plain, routing
from .backend import Backend, Form, Weights, precise
from .checks import FLOAT_TYPES, check_buffer, check_choice, check_operands
from .routing import BackendName

# The compiler's disk caches know a graph by its operators and their arguments, but hold the route that `soag::pool`
# took and the sizes that `soag::pool_forward` gave. Both take this number, which changes with the installed code.
BUILD = sum(zlib.crc32(path.read_bytes()) for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".so"))
OPERANDS = "Tensor x, Tensor weight_a, Tensor weight_b, Tensor? bias_a, Tensor? bias_b"
library = torch.library.Library("soag", "DEF")
for schema in (
    f"pool({OPERANDS}, str? backend, str? form, int build) -> Tensor",
    f"pool_forward({OPERANDS}, str backend, str form, int build=0) -> (Tensor, Tensor)",
    f"pool_backward({OPERANDS}, str backend, str form, MemoryFormat layout, Tensor saved, Tensor dz, "
    "bool need_input, bool need_weights) -> Tensor[]",
):
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))


def checked(x: Tensor, weights: Weights, backend: BackendName, form: Form) -> Backend:
    """An exported program may be run on any tensors, so the operators check their own."""
    check_choice("backend", backend, ("triton", "cpu"))
    check_choice("form", form, routing.FORMS)
    check_operands(x, weights, FLOAT_TYPES)  # A compiled graph runs with autocast off.
    if not x.is_meta and (cause := routing.unavailable(backend, x.device, x.dtype)):
        raise RuntimeError(f"this graph was traced for the {backend} kernels, but {cause}")
    return routing.kernels(backend)


def pool(x: Tensor, *arguments: Any) -> Tensor:
    weights, (backend, form, _) = Weights(*arguments[:4]), arguments[4:]
    route = routing.choose_registered(x, weights, backend, form)
    if route.backend == "reference":
        return plain.pool(x, weights, route.form)
    teach_flop_counters()
    return torch.ops.soag.pool_forward(x, *weights, route.backend, route.form, BUILD)[0]


def pool_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    weights, (backend, form) = Weights(*arguments[:4]), arguments[4:6]
    kernels = checked(x, weights, backend, form)
    if x.shape[0] == 0:  # A batch whose size depends on data is not known to be empty until now.
        return fake_pool_forward(x, *arguments)
    with torch.no_grad():
        return passes.pool_forward(kernels, form, passes.dense(x), weights, True)


def fake_pool_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Also runs when any one tensor is on `meta`, so it checks as much as the real operator."""
    weights, (backend, form) = Weights(*arguments[:4]), arguments[4:6]
    width = weights.weight_a.shape[0]
    shape, dtype = checked(x, weights, backend, form).saved_spec(x, width, form)
    return x.new_empty((x.shape[0], width), dtype=precise(x.dtype)), x.new_empty(shape, dtype=dtype)


def present(dx: Tensor | None, grads: Weights | None) -> list[Tensor]:
    return [tensor for tensor in (dx, *(grads or ())) if tensor is not None]


def checked_backward(
    x: Tensor, weights: Weights, backend: BackendName, form: Form, saved: Tensor, dz: Tensor
) -> Backend:
    kernels, width = checked(x, weights, backend, form), weights.weight_a.shape[0]
    shape, dtype = kernels.saved_spec(x, width, form)
    check_buffer("saved", saved, dtype, x.device, shape)
    check_buffer("dz", dz, precise(x.dtype), x.device, (x.shape[0], width))
    return kernels


def pool_backward(x: Tensor, *arguments: Any) -> list[Tensor]:
    """Returns those of `dx` and the weights' gradients that exist and are needed, in order."""
    if x.shape[0] == 0:
        return [tensor.zero_() for tensor in fake_pool_backward(x, *arguments)]
    weights, (backend, form, layout, saved, dz, *needs) = Weights(*arguments[:4]), arguments[4:]
    kernels = checked_backward(x, weights, backend, form, saved, dz)
    with torch.no_grad():
        return present(*passes.pool_backward(kernels, form, layout, x, weights, saved, dz, *needs))


def fake_pool_backward(x: Tensor, *arguments: Any) -> list[Tensor]:
    weights, (backend, form, layout, saved, dz, need_input, need_weights) = Weights(*arguments[:4]), arguments[4:]
    checked_backward(x, weights, backend, form, saved, dz)
    return present(
        torch.empty_like(x.contiguous(memory_format=layout)) if need_input else None,
        passes.contiguous(weights).empty_like() if need_weights else None,
    )


# Called from a frame that Dynamo gave up on, these would otherwise be traced. The wrapper imports Dynamo on first use.
library.impl("pool", torch._disable_dynamo(pool), "CompositeImplicitAutograd")
library.impl("pool_forward", torch._disable_dynamo(pool_forward), "CompositeExplicitAutograd")
library.impl("pool_backward", torch._disable_dynamo(pool_backward), "CompositeExplicitAutograd")
torch.library.register_fake("soag::pool_forward", fake_pool_forward, lib=library)
torch.library.register_fake("soag::pool_backward", fake_pool_backward, lib=library)


def flops(x: Tensor, width: int, form: Form, need_input: bool | None = None, need_weights: bool = False) -> int:
    """Twice the multiply-adds that a form needs: forward if `need_input` is None, and otherwise backward."""
    batch, channels, *image = x.shape
    pixels, triangle = math.prod(image), channels * (channels + 1) // 2
    uses = 1 if need_input is None else need_input + need_weights
    if form == "streamed":
        return 2 * batch * uses * 2 * width * channels * pixels
    over_pixels = triangle if need_input is None else need_input * channels * channels
    return 2 * batch * (pixels * over_pixels + uses * width * (triangle + 2 * channels))


def teach_flop_counters() -> None:
    """Gives any active `FlopCounterMode` our formulas. Registering them at import would also import Triton."""
    if torch.compiler.is_dynamo_compiling():
        return
    for mode in _get_current_dispatch_mode_stack():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", {})
        registry.setdefault(torch.ops.soag.pool_forward, lambda x, a, *rest, **_: flops(x, a.shape[0], rest[4]))
        registry.setdefault(
            torch.ops.soag.pool_backward, lambda x, a, *rest, **_: flops(x, a.shape[0], rest[4], *rest[-2:])
        )
