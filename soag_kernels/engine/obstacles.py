"""What keeps a call from the backends: modes, transforms and tensor subclasses. Each function gives the cause."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..torch_internals import ORDINARY, TRACED

# Subclasses whose `__torch_function__` only passes metadata along, by package and name.
CARRIERS = {("monai", "MetaTensor"), ("torchvision", "TVTensor")}
is_compiling = torch.compiler.is_dynamo_compiling


def overriding_mode() -> str | None:
    """Torch's own function modes place tensors or record calls. Any other may change what a projection computes."""
    for mode in internals.function_modes():
        if not type(mode).__module__.startswith("torch."):
            return f"the function mode {type(mode).__name__} is active"
    return None


def foreign(tensors: Iterable[Tensor | None]) -> str | None:
    """Why these tensors must meet the reference's own operators."""
    for tensor in tensors:
        kind = type(tensor)
        if isinstance(tensor, Tensor) and kind not in ORDINARY and kind not in TRACED and overrides_operators(kind):
            return f"{kind.__name__} is a tensor subclass with operators of its own"
    return None


@internals.constant_while_compiling
def overrides_operators(kind: Any) -> bool:
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    if (owner.__module__.partition(".")[0], owner.__name__) in CARRIERS:
        return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return internals.has_own_operators(kind)


def obstacle(tensors: Iterable[Tensor | None]) -> str | None:
    """Why no backend can take these tensors, though their values may be used."""
    if transform := internals.transform():
        return f"{transform} is active"
    if not is_compiling() and not all(tensor is None or internals.is_in_memory(tensor) for tensor in tensors):
        return "a tensor is batched, wrapped or lazy, so its values are not in memory"
    return None
