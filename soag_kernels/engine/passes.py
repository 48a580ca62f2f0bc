"""Finds the passes for a call: its backend, its problem, and the backend's plan for that."""

import functools
import importlib
import warnings
from typing import Literal, cast

import torch
from torch import Tensor

from ..backends.protocol import Backend, Form, Passes, Problem, Rounding
from ..operands import Gate, Rule, Running, Weights, image_of

KernelName = Literal["triton", "cpu", "aten"]
DEVICES = {"triton": ("cpu", "cuda"), "cpu": ("cpu",)}
CURES = {"triton": "Install Triton", "cpu": "Install GCC or Clang, and then reinstall this package"}


@functools.cache
def load(name: KernelName) -> Backend | ImportError:
    """A backend, imported on first use so that importing the package stays quick."""
    try:
        return cast(Backend, importlib.import_module(f"..backends.{name}", __package__))
    except ImportError as error:
        message = f"soag_kernels runs torch's operators in place of its {name} kernels ({error}). {CURES[name]}."
        warnings.warn(message, stacklevel=2)
        return error


def backend(name: KernelName) -> Backend:
    """`load`, for a backend that has given no `refusal`."""
    return cast(Backend, load(name))


@functools.cache
def refusal(name: KernelName, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a backend cannot serve this device and type."""
    if name in DEVICES and device.type not in DEVICES[name]:
        return f"the {name} kernels do not take {device.type} tensors"
    found = load(name)
    if isinstance(found, ImportError):
        return f"the {name} kernels could not be imported ({found})"
    return found.refusal(device, dtype)


def problem_of(
    x: Tensor,
    mask: Tensor | None,
    channel_dim: int,
    weights: Weights,
    rounding: Rounding,
    form: Form,
    rule: Rule | None = None,
    gate: Gate | None = None,
    running: Running | tuple[()] = (),
) -> Problem:
    types = tuple([None if tensor is None else tensor.dtype for tensor in (*weights, *(gate or ()), *running)])
    image, width, hidden = image_of(x, mask, channel_dim), weights.weight_a.shape[0], len(gate.bias1) if gate else 0
    return Problem(image, width, x.dtype, x.device, rounding, form, rule, hidden, types)


@functools.lru_cache(maxsize=1024)
def planned(name: KernelName, problem: Problem) -> Passes:
    return backend(name).plan(problem)
