"""Decides where a call goes. Nothing else does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..backends import costs
from ..backends.protocol import Passes
from ..operands import (
    Form,
    Image,
    Problem,
    Rounding,
    StockGate,
    Weights,
    autocast_enabled,
    check_choice,
    check_input,
    check_operands,
    gate_fits,
    is_recorded,
    laid_out,
    problem_of,
)
from ..torch_internals import ORDINARY, hint, is_undisturbed, signatures
from . import passes
from .obstacles import foreign, is_compiling, obstacle, overriding_mode
from .passes import KernelName

BackendName = Literal["triton", "cpu", "aten", "reference"]
Mode = Literal["direct", "operators", "traced", "plain", "modules"]
BACKENDS, FORMS = get_args(BackendName), get_args(Form)
MOST_PLANS = 1024


class Route(NamedTuple):
    """What a call runs, and one sentence on why.

    `gate` is "fused" if it shares the pool's autograd node, "modules" if they are called, and "none" for a head.

    | `mode` | Meaning |
    | --- | --- |
    | "direct" | An autograd Function calls the backend. |
    | "operators" | It does so through registered operators, for a dispatch mode to see. |
    | "traced" | A compiler, an exporter or a fake tensor gets the operator `soag::pool`. |
    | "plain" | The weights are read, and the pool is differentiable PyTorch. |
    | "modules" | The projections are called, as the reference calls them. |
    """

    backend: BackendName
    form: Form
    gate: Literal["fused", "modules", "none"]
    mode: Mode
    reason: str


class Plan(NamedTuple):
    """A route, and what its call needs to know. Only the modes "direct" and "operators" have passes."""

    route: Route
    channel_dim: int
    passes: Passes | None = None
    dense: bool = True  # Whether the passes can take the tensors as they are.
    carried: bool = False  # Whether any is of a subclass, which the result must be given back to.


class Forced(threading.local):
    def __init__(self) -> None:
        # Dynamo guards an instance's attributes. It would not notice one that came to hide a default on the class.
        self.backend: BackendName | None = None
        self.form: Form | None = None


forced = Forced()
plans: dict[tuple[Any, ...], Plan] = {}


@contextmanager
def use_backend(backend: BackendName, form: Form | None = None) -> Iterator[None]:
    """Forces a route for this thread's forward calls, and their backward passes wherever those run.

    A call that cannot take the route raises `RuntimeError`. With `form=None`, the kernels follow the plan and
    `"reference"` runs as the paper draws it.
    """
    check_choice("backend", backend, BACKENDS)
    check_choice("form", form, (None, *FORMS))
    before = forced.backend, forced.form
    forced.backend, forced.form = backend, form
    try:
        yield
    finally:
        forced.backend, forced.form = before


def choose(
    x: Tensor,
    mask: Tensor | None,
    channel_dim: int,
    weights: Weights | None,
    gate: StockGate | None = None,
    mixable: tuple[torch.dtype, ...] = (),
) -> Plan:
    """Checks a forward call and plans it. An ordinary call is looked up by all that its plan depends on.

    Without `weights` the projections must be called, and their layer checks its own input.
    """
    if weights is None:
        return Plan(as_drawn(x), channel_dim)
    tensors = (x, mask, *weights, *gate[0], *gate[1]) if gate else (x, mask, *weights)
    if not (is_undisturbed() and x is not None and (described := signatures(tensors))):
        return decide(x, mask, channel_dim, weights, gate, mixable)
    key = (
        described,
        channel_dim,
        type(channel_dim),
        gate and (gate.rule, gate.min_batch),
        mixable,
        forced.backend,
        forced.form,
        rounding(x),
    )
    if (plan := plans.get(key)) is None:
        if len(plans) >= MOST_PLANS:
            plans.clear()
        plan = decide(x, mask, channel_dim, weights, gate, mixable)
        if plan.passes:  # What makes a call plain may be passing, as an ONNX export is.
            plans[key] = plan
    return plan


def decide(
    x: Tensor,
    mask: Tensor | None,
    channel_dim: int,
    weights: Weights,
    gate: StockGate | None,
    mixable: tuple[torch.dtype, ...],
) -> Plan:
    backend, form = forced.backend, forced.form
    tensors: tuple[Tensor | None, ...] = (x, mask, *weights)
    if is_recorded(x):
        return Plan(as_drawn(x), channel_dim)
    if cause := overriding_mode() or foreign(tensors):
        check_input(x, mask, channel_dim, None)
        return Plan(as_drawn(x, cause), channel_dim)
    if not mixable and len({weight.dtype for weight in weights if weight is not None}) > 1:  # Autocast allows that.
        return Plan(as_drawn(x, "the projections have several types"), channel_dim)
    check_operands(x, mask, channel_dim, weights, mixable)
    if is_compiling() and not (obstacle(tensors) or backend == "reference"):
        reason = "A compiler is tracing, and the operator picks its backend and form later."
        return Plan(Route(backend or "aten", form or "moments", "modules", "traced", reason), channel_dim)
    route = resolve(x, mask, channel_dim, weights, backend, form)
    if route[:2] == ("reference", "streamed") and not mixable:  # A layer then does just what the reference does.
        route = route._replace(mode="modules")
    if route.backend == "reference" or internals.is_traced(x):
        return Plan(route, channel_dim)

    whole: tuple[Any, ...] = ()
    own = (*gate.parameters, *gate.running) if gate else ()
    if gate and not (foreign(own) or obstacle(own)) and gate_fits(x, channel_dim, len(weights.weight_a), gate):
        tensors, whole = (*tensors, *own), (gate.rule, gate.parameters, gate.running)
    problem = problem_of(x, mask, channel_dim, weights, rounding(x), route.form, *whole)
    route = route._replace(
        gate="fused" if whole else "modules", mode="operators" if internals.is_watched() else "direct"
    )
    present = [tensor for tensor in tensors if tensor is not None]
    dense = laid_out(x, channel_dim, problem.image.channels_last) is x and all(t.is_contiguous() for t in present[1:])
    carried = any(type(tensor) not in ORDINARY for tensor in present)
    return Plan(route, channel_dim, passes.planned(route.backend, problem), dense, carried)


def resolve(
    x: Tensor, mask: Tensor | None, channel_dim: int, weights: Weights, backend: BackendName | None, form: Form | None
) -> Route:
    """The backend and form for checked operands. The operator asks too: an exported program meets new obstacles."""
    cause = "use_backend forces it" if backend == "reference" else obstacle((x, mask, *weights))
    if not cause and torch.onnx.is_in_onnx_export():
        cause = "ONNX has only standard operators"
    if not cause and hint(x.shape[0]) == 0:
        return Route("reference", "streamed", "modules", "plain", "Plain PyTorch runs because the batch is empty.")
    if cause:
        require_plain(cause, backend, form)
        if backend is None:
            form = plain_form(sketch(x, channel_dim, weights))
        return Route("reference", form or "streamed", "modules", "plain", f"Plain PyTorch runs because {cause}.")

    name: KernelName = "triton" if x.is_cuda else "cpu"
    name = name if backend is None or backend == "reference" else backend
    reason = "use_backend forces this route." if form else "The plan finds this form cheaper at this shape."
    if cause := passes.refusal(name, x.device, x.dtype):
        require_plain(cause, backend, form)
        name, reason = "aten", f"Torch's operators run the passes because {cause}."
    form = form or cheaper(*passes.backend(name).costs(sketch(x, channel_dim, weights)))
    return Route(name, form, "modules", "traced", reason)


def choose_backward(tensors: tuple[Tensor | None, ...]) -> Mode:
    """The mode of a backward pass that is not an ordinary one, from the tensors that it received."""
    if torch.is_grad_enabled() or foreign(tensors) or obstacle(tensors):
        return "plain"
    assert tensors[0] is not None
    return "operators" if internals.is_traced(tensors[0]) or internals.is_watched() else "direct"


def as_drawn(x: Tensor, cause: str = "a projection is hooked or replaced") -> Route:
    """The route of a call whose projections must be called, and cannot just be read."""
    if is_recorded(x):
        cause = "torch.fx and torch.jit.trace record only PyTorch's own operators"
    require_plain(cause, forced.backend, forced.form, "streamed")
    return Route("reference", "streamed", "modules", "modules", f"Plain PyTorch runs because {cause}.")


def require_plain(cause: str, backend: BackendName | None, form: Form | None, only: Form | None = None) -> None:
    if backend not in (None, "reference") or (only and form not in (None, only)):
        raise RuntimeError(f"use_backend({backend!r}, form={form!r}) cannot be followed: {cause}")


def cheaper(moments: float, streamed: float) -> Form:
    return "moments" if moments <= streamed else "streamed"


def plain_form(problem: Problem) -> Form:
    """Plain moments are in fp64, where autocast cannot reach their backward pass. Rounded products are cheaper."""
    return cheaper(*costs.in_torch(problem)) if problem.exact else "streamed"


def sketch(x: Tensor, channel_dim: int, weights: Weights) -> Problem:
    """Enough of a problem to cost it, with any symbolic size replaced by its example."""
    sizes, pixels = [hint(size) for size in x.shape], 1
    channels = sizes.pop(channel_dim)
    for side in sizes[1:]:
        pixels *= side
    image = Image(sizes[0], channels, pixels, False, False)
    return Problem(image, hint(weights.weight_a.shape[0]), x.dtype, x.device, rounding(x), "moments")


def rounding(x: Tensor) -> Rounding:
    """What plain PyTorch would round the operands of a convolution of `x` to."""
    if x.dtype != torch.float64 and autocast_enabled(x):
        return "bfloat16" if torch.get_autocast_dtype(x.device.type) == torch.bfloat16 else "float16"
    if (
        x.is_cuda
        and x.dtype == torch.float32
        and internals.cuda_convolutions_round()
        and internals.has_tf32(x.get_device())
    ):
        return "tf32"
    return "none"
