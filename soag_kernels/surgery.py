"""Swaps the reference and the fused layer throughout a model."""

from typing import TypeVar

from torch import nn

from .layer import FusedSoAG
from .reference import SoAG

Model = TypeVar("Model", bound=nn.Module)


def swap(model: Model, old: type[nn.Module], new: type[nn.Module]) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    for module in model.modules():
        # The two classes hold the same state. Changing only the class keeps parameters, hooks and sharing.
        if type(module) is old:
            module.__class__ = new
    return model


def fuse(model: Model) -> Model:
    """Turns every `SoAG` in `model` into a `FusedSoAG`, in place, and returns `model`. Subclasses are left alone."""
    return swap(model, SoAG, FusedSoAG)


def unfuse(model: Model) -> Model:
    """Turns every `FusedSoAG` in `model` into a `SoAG`, in place, and returns `model`. Subclasses are left alone."""
    return swap(model, FusedSoAG, SoAG)
