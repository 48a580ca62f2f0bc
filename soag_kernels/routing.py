"""Decides which route a call takes. Nothing else does.

| Situation | Route |
| --- | --- |
| An ordinary eager call | The kernels, directly |
| `torch.compile`, `torch.export`, fake tensors, dispatch modes | The kernels, through registered operators |
| Anything that `obstacle`, `blocked` or `resolve` names | Plain PyTorch |
"""

import functools
import importlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, cast, get_args

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .backend import Backend, Form, Weights
from .checks import check_choice, is_recorded
from .plain import hint, products_are_rounded
from .plan import choose_form

BackendName = Literal["triton", "cpu", "reference"]
BACKENDS, FORMS = get_args(BackendName), get_args(Form)
ORDINARY = (Tensor, nn.Parameter)
TRACED = (FakeTensor, FunctionalTensor)


class Route(NamedTuple):
    """What a call runs, and one sentence on why."""

    backend: BackendName
    form: Form
    reason: str


class Forced(threading.local):
    def __init__(self) -> None:
        # Dynamo guards an instance's attributes. It would not notice one that came to hide a default on the class.
        self.backend: BackendName | None = None
        self.form: Form | None = None


forced = Forced()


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


@functools.cache
def load(backend: str) -> Backend | ImportError:
    """A backend, imported on first use so that importing the package stays quick."""
    try:
        return cast(Backend, importlib.import_module(f"{__package__}.{backend}_backend"))
    except ImportError as error:
        cure = "Install GCC or Clang, and then reinstall this package" if backend == "cpu" else "Install Triton"
        warnings.warn(
            f"soag_kernels runs plain PyTorch in place of its {backend} kernels ({error}). {cure}.", stacklevel=2
        )
        return error


# `load`, for a backend that `unavailable` has let through.
kernels = cast(Callable[[str], Backend], load)


def intercepted(x: Tensor) -> bool:
    """Whether something is watching operators, and would not see a kernel that was called directly."""
    return (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or is_in_torch_dispatch_mode()  # Also knows pre-dispatch modes, but another thread can clear it.
        or type(x) in TRACED
    )


def obstacle(*tensors: Tensor | None) -> tuple[str, bool] | None:
    """Why no kernel can take these tensors, and whether the projections must then run as the paper draws them."""
    compiling = torch.compiler.is_dynamo_compiling()
    stored = True
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) in ORDINARY:
            if not compiling and (not torch._C._has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor()):
                stored = False
        elif type(tensor) not in TRACED:
            return f"{type(tensor).__name__} is a tensor subclass with operators of its own", True
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active", False
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active", False
    return None if stored else ("a tensor is batched, wrapped or lazy, so its values are not in memory", False)


@functools.cache
def unavailable(backend: BackendName, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this backend cannot serve this device and type."""
    if device.type not in (("cpu", "cuda") if backend == "triton" else ("cpu",)):
        return f"the {backend} kernels do not take {device.type} tensors"
    module = load(backend)
    if isinstance(module, ImportError):
        return f"the {backend} kernels could not be imported ({module})"
    return None if backend == "cpu" else triton_limit(device, dtype)


def triton_limit(device: torch.device, dtype: torch.dtype) -> str | None:
    from . import triton_backend

    if dtype not in triton_backend.DTYPES:
        return f"the Triton kernels do not take {dtype}"
    if device.type == "cpu":
        return None if triton_backend.INTERPRETED else "Triton takes CPU tensors only under TRITON_INTERPRET=1"
    # A graph may be traced with fake CUDA tensors on a machine that has no GPU.
    if torch.version.hip or (torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0)):
        return "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return None


def planned(backend: BackendName, shape: Sequence[int], width: int, dtype: torch.dtype) -> Form:
    return choose_form(
        backend, hint(shape[0]), hint(shape[1]), math.prod([hint(side) for side in shape[2:]]), hint(width), dtype
    )


def plain_route(
    cause: str, x: Tensor, weights: Weights | None, backend: BackendName | None, form: Form | None
) -> Route:
    """Plain PyTorch. Without `weights`, the projections have to run as the paper draws them."""
    if backend not in (None, "reference") or (form == "moments" and weights is None):
        raise RuntimeError(f"use_backend({backend!r}, form={form!r}) cannot be followed: {cause}")
    if backend is None and weights is not None:
        form = planned("reference", x.shape, weights.weight_a.shape[0], x.dtype)
        if form == "moments" and products_are_rounded(x):
            form = "streamed"
    return Route("reference", form or "streamed", f"Plain PyTorch runs because {cause}.")


@functools.lru_cache(maxsize=1024)
def kernel_route(
    backend: BackendName, form: Form | None, shape: tuple[int, ...], width: int, dtype: torch.dtype
) -> Route:
    if form:
        return Route(backend, form, "use_backend forces this route.")
    return Route(backend, planned(backend, shape, width, dtype), "The plan finds this form cheaper at this shape.")


def resolve(x: Tensor, weights: Weights, backend: BackendName | None, form: Form | None, traced: bool) -> Route:
    """The route of a call that met no obstacle. Dynamo never traces this."""
    chosen = backend or ("triton" if x.is_cuda else "cpu")
    shape: tuple[int, ...] = x.shape
    width = weights.weight_a.shape[0]
    if traced:
        if torch.onnx.is_in_onnx_export():
            return plain_route("ONNX has only standard operators", x, weights, backend, form)
        shape, width = tuple(map(hint, shape)), hint(width)
    if cause := unavailable(chosen, x.device, x.dtype):
        return plain_route(cause, x, weights, backend, form)
    if shape[0] == 0:
        return plain_route("the batch is empty", x, None, None, None)
    return kernel_route(chosen, form, shape, width, x.dtype)


def blocked(x: Tensor, weights: Weights | None, backend: BackendName | None, form: Form | None) -> Route | None:
    """The plain route, if the call must take it on any device. `weights` are None if they cannot just be read."""
    if weights is None:
        recorded = "torch.fx and torch.jit.trace record only PyTorch's own operators"
        return plain_route(recorded if is_recorded(x) else "a projection is hooked or replaced", x, None, backend, form)
    if found := obstacle(x, *weights):
        return plain_route(found[0], x, None if found[1] else weights, backend, form)
    return plain_route("use_backend forces it", x, weights, backend, form) if backend == "reference" else None


def choose(x: Tensor, weights: Weights | None) -> Route | None:
    """The route of a forward call, or None for the registered operator, which calls `choose_registered`."""
    backend, form = forced.backend, forced.form
    route = blocked(x, weights, backend, form)
    if route or weights is None or intercepted(x):
        return route
    return resolve(x, weights, backend, form, False)


def choose_registered(x: Tensor, weights: Weights, backend: BackendName | None, form: Form | None) -> Route:
    """The route of the registered operator. An exported program may meet obstacles that its tracing did not."""
    return blocked(x, weights, backend, form) or resolve(x, weights, backend, form, True)


def choose_backward(*tensors: Tensor | None) -> Literal["direct", "registered", "plain"]:
    """The route of a backward pass, from the tensors that it received."""
    if torch.is_grad_enabled() or obstacle(*tensors):
        return "plain"
    return "registered" if intercepted(cast(Tensor, tensors[0])) else "direct"
