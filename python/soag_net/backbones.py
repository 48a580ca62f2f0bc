"""timm's pretrained models, named `timm/NAME`, with our layers inserted. Only they pay for importing timm."""

import difflib
from typing import Any

import torch
from torch import nn

import soag_kernels

from .errors import SoagError, some
from .networks import classifier_of
from .preparation import Preparation

PREFIX = "timm/"
# `insert`'s defaults, spelled out, so that a stored run does not depend on them. The layers start as the identity.
GATE_DEFAULTS = {"width": 32, "gate_norm": "batch", "gate_bias": 0.0}
GAIN, HIDDEN_RATIO = (0, 2), 4


def is_timm(model: str) -> bool:
    return model.startswith(PREFIX)


def _config(model: str) -> dict[str, Any]:
    """From timm's own list, which needs no network."""
    import timm

    name = model.removeprefix(PREFIX)
    offered = timm.list_pretrained()
    config = timm.get_pretrained_cfg(name) if name in offered or timm.is_model_pretrained(name) else None
    if config is None:
        close = difflib.get_close_matches(name, offered)
        raise SoagError(f"timm has no pretrained model named {name}" + f"; it has {some(close)}" * bool(close))
    return config.to_dict()


def preparation(model: str, size: int | None = None) -> Preparation:
    from timm.data import resolve_data_config

    config = resolve_data_config(pretrained_cfg=_config(model))
    size = size or max(config["input_size"][1:])
    crop = {name: config[name] for name in ("crop_mode", "crop_pct", "interpolation")}
    return Preparation(size, tuple(config["mean"]), tuple(config["std"]), **crop)


def has_batch_norm(model: str) -> bool:
    import timm

    return any(isinstance(module, nn.BatchNorm2d) for module in timm.create_model(model.removeprefix(PREFIX)).modules())


def build(
    model: str, num_classes: int, size: int, dropout: float, gate: dict[str, Any] | None, pretrained: bool
) -> nn.Module:
    import timm

    name = model.removeprefix(PREFIX)
    options: dict[str, Any] = {
        "drop_rate": dropout or None,
        "img_size": size if _config(model)["fixed_input_size"] else None,
    }
    try:
        network = timm.create_model(name, pretrained, num_classes=num_classes, **options)
    except MemoryError:
        raise
    except Exception as error:  # From the network, the hub's client, the disk or the model's own checks.
        raise SoagError(f"timm could not load {name}: {error}") from None
    for parameter in classifier_of(network).parameters():
        if len(parameter) == num_classes:
            nn.init.zeros_(parameter)  # A random classifier's first gradients would only blur the features.
    if gate is not None:
        layer = gate.pop("layer")
        gate |= {"gain": GAIN, "rd_channels": HIDDEN_RATIO * gate["width"]}
        try:
            soag_kernels.insert(network, torch.zeros(2, 3, size, size), **gate)
        except (ValueError, TypeError, RuntimeError) as error:
            raise SoagError(
                f"cannot add SoAG layers to {name} ({error}); --layer none trains it without them"
            ) from None
        if layer is soag_kernels.SoAG:
            soag_kernels.unfuse(network)
    return network
