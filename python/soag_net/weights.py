"""Starts a network from trained weights: those that we ship, or an earlier run's."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from . import checkpoints
from .checkpoints import Checkpoint
from .errors import SoagError
from .networks import NETWORKS, ResNet, classifier_of
from .settings import SHAPE_OPTIONS, Options, Settings, flag, without_effect

# The run behind `pretrained=True`, by network and head. Each is a folder in python/results.
PRETRAINED: dict[tuple[str, str | None], str] = {
    ("soag_resnet20", None): "soag_resnet20-cifar100",
    ("soag_resnet20", "second-order"): "best-cifar100",
}


def transfer(checkpoint: Checkpoint, model: nn.Module, classes: Sequence[str | None]) -> None:
    """Loads a run's weights. The classifier takes the rows of the classes that the run had, and keeps its others."""
    weights, own = dict(checkpoint["model"]), model.state_dict(keep_vars=True)
    earlier = {name: label for label, name in enumerate(checkpoint["classes"])}
    shared = {label: earlier[name] for label, name in enumerate(classes) if name in earlier}
    classifier = set(map(id, classifier_of(model).parameters()))
    for key, value in own.items():
        if id(value) in classifier and len(value) == len(classes):
            rows = value.detach().cpu().clone()
            if rows.shape[1:] == weights[key].shape[1:]:  # Or `load_state_dict` names the misfit.
                rows[list(shared)] = weights[key][list(shared.values())].to(rows.dtype)
                weights[key] = rows
    model.load_state_dict(weights)


def inherit(options: Options, init: Checkpoint) -> Options:
    """A new run's options, with the network of the run that it starts from."""
    stored = Settings(**init["settings"])
    names = [name for name in (*SHAPE_OPTIONS, "layer") if name not in without_effect(vars(stored))]
    for name in names:
        own, given = getattr(stored, name), options.get(name, getattr(stored, name))
        if given != own and {given, own} != {"fused", "reference"}:
            raise SoagError(f"--init {options['init']} has weights for {flag(name, own)}, not {flag(name, given)}")
    return {name: getattr(stored, name) for name in (*names, "image_size")} | options


def network(name: str, num_classes: int | None = None, *, pretrained: bool = False, **options: Any) -> ResNet:
    """`num_classes` defaults to 10, or to the pretrained weights' own. Another number gets a new classifier."""
    if not pretrained:
        return NETWORKS[name](10 if num_classes is None else num_classes, **options)
    if (key := (name, options.get("head"))) not in PRETRAINED:
        offered = " and ".join(f"{model} with head={head!r}" for model, head in PRETRAINED)
        raise ValueError(f"there are no pretrained weights for {name} with head={key[1]!r}, only for {offered}")
    checkpoint = checkpoints.read(checkpoints.BUNDLED / PRETRAINED[key])
    classes = checkpoint["classes"]
    if num_classes not in (None, len(classes)):
        classes = [None] * num_classes
    model = NETWORKS[name](len(classes), **Settings(**checkpoint["settings"]).network_options() | options)
    try:
        transfer(checkpoint, model, classes)
    except RuntimeError as error:
        raise ValueError(f"the pretrained weights of {name} do not fit the options {options}") from error
    return model
