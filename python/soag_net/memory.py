"""Works out what training will need from a small trial step, and refuses it if it cannot fit."""

import copy

import torch
from torch import Tensor, nn

from .backbones import is_timm
from .errors import SoagError
from .machine import Machine
from .settings import Settings

TRIAL_SIZE = 32  # The CIFAR networks keep the same for each pixel at any size.
HEADROOM = 2.0  # A step's peak over what it saves for the backward pass. On a CPU we measured 1.5 and 1.9.
COPIES = 8  # Of each weight: its gradient, two moments, and a checkpoint of three that is serialised in memory.


def _saved_bytes(model: nn.Module, x: Tensor, precision: str) -> int:
    storages = {}

    def keep(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks, torch.autocast(x.device.type, torch.bfloat16, enabled=precision == "bf16"):
        model(x.contiguous(memory_format=torch.channels_last))
    return sum(storage.nbytes() for storage in storages.values())


def training_bytes(model: nn.Module, settings: Settings, batch: int) -> int:
    """What training adds to the process's memory. Weights are saved too, so two trials give an image's share."""
    device = next(model.parameters()).device
    size = settings.image_size if is_timm(settings.model) else min(settings.image_size, TRIAL_SIZE)
    trial = copy.deepcopy(model).train()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        two, three = (
            _saved_bytes(trial, torch.rand(n, 3, size, size, device=device), settings.precision) for n in (2, 3)
        )
    saved = (three - two) * batch * (settings.image_size / size) ** 2
    return int(HEADROOM * saved + COPIES * sum(parameter.nbytes for parameter in model.parameters()))


def require_room(model: nn.Module, settings: Settings, batch: int, machine: Machine) -> None:
    needed, free = training_bytes(model, settings, batch), machine.free_memory(on_host=False)
    if needed > free:
        raise SoagError(
            f"steps on {batch} images of {settings.image_size} × {settings.image_size} need {needed / 2**30:.1f} GiB, "
            f"and {free / 2**30:.1f} GiB is free; lower --batch-size or --image-size"
        )
