"""Decides which route a call takes. Nothing else does.

| Situation | Route |
| --- | --- |
| An ordinary eager call | The kernels, directly |
| `torch.compile`, `torch.export`, fake tensors, dispatch modes | The kernels, through registered operators |
| Anything that `obstacle` or `resolve` names | Plain PyTorch |
"""

import functools
import importlib
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, cast, get_args

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .backend import Backend, Form, Weights
from .checks import is_recorded
from .plain import hint, products_are_rounded
from .plan import choose_form

BackendName = Literal["triton", "cpu", "reference"]
ORDINARY = (Tensor, nn.Parameter)
TRACED = (FakeTensor, FunctionalTensor)


class Route(NamedTuple):
    """What a call runs, and one sentence on why."""

    backend: BackendName
    form: Form
    reason: str


class Forced(threading.local):
    backend: BackendName | None = None
    form: Form | None = None


forced = Forced()


@contextmanager
def use_backend(backend: BackendName, form: Form | None = None) -> Iterator[None]:
    """Forces a route for this thread's forward calls, and their backward passes wherever those run.

    A call that cannot take the route raises `RuntimeError`. With `form=None`, the kernels follow the plan and
    `"reference"` runs as the paper draws it.
    """
    if backend not in get_args(BackendName):
        raise ValueError(f"backend is {backend!r}, expected 'triton', 'cpu' or 'reference'")
    if form is not None and form not in get_args(Form):
        raise ValueError(f"form is {form!r}, expected None, 'moments' or 'streamed'")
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
        warnings.warn(f"soag_kernels runs plain PyTorch in place of its {backend} kernels: {error}", stacklevel=2)
        return error


def kernels(backend: str) -> Backend:
    return cast(Backend, load(backend))


def intercepted(x: Tensor) -> bool:
    """Whether something is watching operators, and would not see a kernel that was called directly."""
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or type(x) in TRACED


def obstacle(*tensors: Tensor | None) -> tuple[str, bool] | None:
    """Why no kernel can take these tensors, and whether the projections must then run as the paper draws them."""
    if is_recorded(cast(Tensor, tensors[0])):
        return "torch.fx and torch.jit.trace record only PyTorch's own operators", True
    compiling = torch.compiler.is_dynamo_compiling()
    stored = True
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) in ORDINARY:
            stored = stored and (compiling or torch._C._has_storage(tensor))
        elif type(tensor) not in TRACED:
            return f"{type(tensor).__name__} is a tensor subclass with operators of its own", True
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active", False
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active", False
    return None if stored else ("a tensor is batched or wrapped, and has no storage", False)


def unavailable(backend: BackendName, x: Tensor) -> str | None:
    """Why this backend cannot serve this device and type."""
    if not (x.is_cpu or (backend == "triton" and x.is_cuda)):
        return f"there is no {backend} kernel for {x.device.type} tensors"
    module = load(backend)
    if isinstance(module, ImportError):
        return f"the {backend} kernels could not be imported ({module})"
    return None if backend == "cpu" else triton_limit(x.device, x.dtype)


@functools.cache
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


def planned(backend: BackendName, x: Tensor, width: int) -> Form:
    batch, channels, *image = map(hint, x.shape)
    return choose_form(backend, batch, channels, math.prod(image), hint(width), x.dtype)


def plain_route(
    cause: str, x: Tensor, weights: Weights | None, backend: BackendName | None, form: Form | None
) -> Route:
    """Plain PyTorch. Without `weights`, the projections have to run as the paper draws them."""
    if backend not in (None, "reference") or (form == "moments" and weights is None):
        raise RuntimeError(f"use_backend({backend!r}, form={form!r}) cannot be followed: {cause}")
    if backend is None and weights is not None and not products_are_rounded(x.device.type):
        form = planned("reference", x, weights.weight_a.shape[0])
    return Route("reference", form or "streamed", f"Plain PyTorch runs because {cause}.")


def resolve(x: Tensor, weights: Weights, backend: BackendName | None, form: Form | None) -> Route:
    """The route of a call that met no obstacle. Dynamo never traces this."""
    chosen = backend or ("triton" if x.is_cuda else "cpu")
    if intercepted(x) and torch.onnx.is_in_onnx_export():
        return plain_route("ONNX has only standard operators", x, weights, backend, form)
    if cause := "the batch is empty" if x.shape[0] == 0 else unavailable(chosen, x):
        return plain_route(cause, x, weights, None if x.shape[0] == 0 else backend, form)
    if form:
        return Route(chosen, form, "use_backend forces this route.")
    return Route(
        chosen, planned(chosen, x, weights.weight_a.shape[0]), "The plan finds this form cheaper at this shape."
    )


def choose(x: Tensor, weights: Weights | str) -> Route | None:
    """The route of a forward call, or None for the registered operator, which calls `resolve` itself.

    In place of `weights` comes the reason, if the projections must be called as modules.
    """
    backend, form = forced.backend, forced.form
    if isinstance(weights, str):
        return plain_route(weights, x, None, backend, form)
    if found := obstacle(x, *weights):
        return plain_route(found[0], x, None if found[1] else weights, backend, form)
    if backend == "reference":
        return plain_route("use_backend forces it", x, weights, backend, form)
    return None if intercepted(x) else resolve(x, weights, backend, form)


def choose_backward(*tensors: Tensor | None) -> Literal["direct", "registered", "plain"]:
    """The route of a backward pass, from the tensors that it received."""
    if torch.is_grad_enabled() or obstacle(*tensors):
        return "plain"
    return "registered" if intercepted(cast(Tensor, tensors[0])) else "direct"
