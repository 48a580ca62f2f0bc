"""Finds the passes for a call: its backend, which fits `protocol.Backend`, and that backend's plan for its problem."""

import functools
import importlib
import warnings
from types import ModuleType
from typing import Any, Literal, cast

import torch

from ..operands import Problem

KernelName = Literal["triton", "cpu", "aten"]
DEVICES = {"triton": ("cpu", "cuda"), "cpu": ("cpu",)}
CURES = {"triton": "Install Triton", "cpu": "Install GCC or Clang, and then reinstall this package"}


@functools.cache
def load(name: KernelName) -> ModuleType | ImportError:
    """A backend, imported on first use so that importing the package stays quick."""
    try:
        return importlib.import_module(f"..backends.{name}", __package__)
    except ImportError as error:
        message = f"soag_kernels runs torch's operators in place of its {name} kernels ({error}). {CURES[name]}."
        warnings.warn(message, stacklevel=2)
        return error


def backend(name: KernelName) -> ModuleType:
    """`load`, for a backend that has given no `refusal`."""
    return cast(ModuleType, load(name))


@functools.cache
def refusal(name: KernelName, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a backend cannot serve this device and type."""
    if name in DEVICES and device.type not in DEVICES[name]:
        return f"the {name} kernels do not take {device.type} tensors"
    found = load(name)
    if isinstance(found, ImportError):
        return f"the {name} kernels could not be imported ({found})"
    return found.refusal(device, dtype)


@functools.lru_cache(maxsize=1024)
def planned(name: KernelName, problem: Problem) -> Any:
    return backend(name).plan(problem)
