"""What defines a run: its settings, their defaults, and the network that they describe."""

import inspect
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from soag_kernels import FusedSoAG, SoAG

from . import backbones
from .errors import SoagError
from .heads import RootNorm
from .networks import NETWORKS, FirstOrderSoAG, soag_resnet
from .preparation import Preparation

Options = dict[str, Any]  # The settings that a user gave, by field name. Here `data` is a name or a whole path.

NORMS: dict[str, type[nn.Module] | None] = {"none": None, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm}
HEAD_NORMS = NORMS | {"root": RootNorm}
LAYERS = {"fused": FusedSoAG, "reference": SoAG, "first-order": FirstOrderSoAG}
GATE_OPTIONS = ("width", "gate_norm", "gate_bias", "gate_weight_decay", "layer")
HEAD_OPTIONS = ("head", "head_width", "head_norm", "dropout", "last_channels")
SHAPE_OPTIONS = (
    "model",
    "width",
    "gate_norm",
    "head",
    "head_width",
    "head_norm",
    "last_channels",
)  # Weights fit these.
SMALLEST_BATCH = 16  # Below this, batch statistics are too noisy to train on.
FULL_RATE_BATCH = 32  # A smaller batch gets a smaller rate. At 4, the recipe's own rate cost 12 points.
RATE_WITHOUT_BATCH_NORM = 1e-4  # The usual rate for fine-tuning transformers and ConvNeXts.
WORDS_FOR_NONE = {"gate_bias": "none", "gate_weight_decay": "same"}
RECIPES: dict[str, Options] = {
    "default": {
        "epochs": 30,
        "schedule": "one-cycle",
        "lr": 0.2,
        "nesterov": True,
        "weight_decay": 5e-4,
        "batch_size": 128,
        "min_steps": 16,
        "label_smoothing": 0.1,
        "padding": "reflect",
    },
    "paper": {
        "epochs": 250,
        "schedule": "steps",
        "lr": 0.1,
        "nesterov": False,
        "weight_decay": 1e-4,
        "batch_size": 64,
        "min_steps": 1,
        "label_smoothing": 0.0,
        "padding": "constant",
    },
    "fine-tune": {
        "epochs": 5,
        "schedule": "one-cycle",
        "optimizer": "adamw",
        "lr": 8e-4,
        "nesterov": False,
        "weight_decay": 0.05,
        "batch_size": 32,
        "min_steps": 16,
        "label_smoothing": 0.1,
        "padding": "reflect",
    },
}
RECIPES["muon"] = RECIPES["default"] | {"optimizer": "muon"}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Every choice behind a run's results, resolved, so that a stored run does not depend on today's defaults."""

    model: str
    data: str  # The set's name, without a path: a run can be shared, and its data can move.
    recipe: str
    epochs: int
    schedule: str
    lr: float
    nesterov: bool
    weight_decay: float
    batch_size: int
    min_steps: int  # On a small set the batch shrinks, and the rate with it, to give an epoch this many steps.
    label_smoothing: float
    padding: str
    flip: bool
    precision: str
    seed: int = 0
    image_size: int = 32
    holdout: int = 0
    svhn_extra: bool = False
    width: int
    gate_norm: str
    gate_bias: float | None
    gate_weight_decay: float | None = None  # None: the same as weight_decay.
    layer: str = "fused"
    optimizer: str = "sgd"
    head: str = "none"
    head_width: int = 1024
    head_norm: str = "batch"
    dropout: float = 0.0
    last_channels: int = 64
    init: str | None = None  # The name of the run whose weights it starts from, without a path.

    def network_options(self) -> Options:
        """The arguments of a CIFAR network's constructor."""
        options: Options = {name: getattr(self, name) for name in HEAD_OPTIONS}
        options |= {"head": None if self.head == "none" else self.head, "head_norm": HEAD_NORMS[self.head_norm]}
        return options | (self._gate_options() if has_gate(self.model) else {})

    def _gate_options(self) -> Options:
        norm_layer, layer = NORMS[self.gate_norm], LAYERS[self.layer]
        return {"width": self.width, "norm_layer": norm_layer, "gate_bias": self.gate_bias, "layer": layer}

    def build(self, num_classes: int, *, pretrained: bool = False) -> nn.Module:
        """Only a `pretrained` timm model needs the network."""
        if not backbones.is_timm(self.model):
            return NETWORKS[self.model](num_classes, **self.network_options())
        gate = None if self.layer == "none" else self._gate_options()
        return backbones.build(self.model, num_classes, self.image_size, self.dropout, gate, pretrained)

    def preparation(self) -> Preparation:
        if backbones.is_timm(self.model):
            return backbones.preparation(self.model, self.image_size)
        return Preparation(self.image_size)


def has_gate(model: str) -> bool:
    return model.startswith("soag_")


def data_name(data: str) -> str:
    return os.path.basename(os.path.abspath(data))


def without_effect(options: Options) -> dict[str, str]:
    """The settings that the network of `options` has no use for, each with the reason."""
    model, head = options["model"], options.get("head", "none")
    reasons: dict[str, str] = {}
    if backbones.is_timm(model):
        reason = f"is for the CIFAR networks, and --model is {model}"
        reasons |= dict.fromkeys(("head", "head_width", "head_norm", "last_channels"), reason)
        if options.get("layer") == "none":
            reasons |= {name: "is for SoAG layers, and --layer is none" for name in GATE_OPTIONS if name != "layer"}
        return reasons
    if not has_gate(model):
        reasons |= dict.fromkeys(GATE_OPTIONS, f"is for the soag_resnet models and timm's, and --model is {model}")
    if head == "none":
        reasons |= dict.fromkeys(("head_width", "head_norm"), "needs a --head, such as second-order")
    if head == "conv":
        reasons["head_norm"] = "is not for --head conv, which has its own norm"
    return reasons


def _require_sense(options: Options) -> None:
    if missing := [f"--{name}" for name in ("model", "data") if name not in options]:
        raise SoagError(f"a new run needs {' and '.join(missing)}")
    model, layer = options["model"], options.get("layer")
    if model not in NETWORKS and not backbones.is_timm(model):
        raise SoagError(f"--model is {model}, expected timm/NAME or one of {', '.join(NETWORKS)}")
    for name, reason in without_effect(options).items():
        if name in options:
            raise SoagError(f"{flag(name, options[name])} {reason}")
    if layer == "none" and has_gate(model):
        raise SoagError(f"--layer=none is for timm models; without its layers, {model} is --model {model[5:]}")
    if layer == "first-order" and not has_gate(model):
        raise SoagError(f"--layer=first-order is for the soag_resnet models, and --model is {model}")
    if options.get("recipe") == "muon" and backbones.is_timm(model):
        raise SoagError(f"--recipe=muon is for the CIFAR networks, and --model is {model}")
    if options.get("svhn_extra") and options["data"] != "svhn":
        raise SoagError(f"--svhn-extra is for --data svhn, and --data is {options['data']}")


def resolve(options: Options, precision: str) -> Settings:
    """Fills in what `options` leaves open. `precision` is the one that suits the device."""
    _require_sense(options)
    timm, data = backbones.is_timm(options["model"]), data_name(options["data"])
    recipe = options.get("recipe", "fine-tune" if timm else "default")
    gate = {name: parameter.default for name, parameter in inspect.signature(soag_resnet).parameters.items()}
    defaults: Options = RECIPES[recipe] | {
        "recipe": recipe,
        "precision": precision,
        "flip": data.lower() != "svhn",
        "width": gate["width"],
        "gate_norm": next(name for name, norm in NORMS.items() if norm is gate["norm_layer"]),
        "gate_bias": gate["gate_bias"],
    }
    if timm:
        defaults |= backbones.GATE_DEFAULTS | {"image_size": backbones.preparation(options["model"]).size}
    if timm and recipe == "fine-tune" and "lr" not in options and not backbones.has_batch_norm(options["model"]):
        defaults["lr"] = RATE_WITHOUT_BATCH_NORM
    if "batch_size" in options:
        defaults["min_steps"] = 1
        if options["batch_size"] < FULL_RATE_BATCH:
            defaults["lr"] *= options["batch_size"] / defaults["batch_size"]
    init = data_name(options["init"]) if options.get("init") else None
    return Settings(**{**defaults, **options, "data": data, "init": init})


def flag(name: str, value: Any) -> str:
    """The command-line spelling of one setting."""
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option}={WORDS_FOR_NONE.get(name, 'none') if value is None else value}"


def require_same(stored: Settings, options: Options, folder: Path) -> None:
    """Names each option that differs from a stored run's. The data is compared elsewhere, by its content."""
    options = options | ({"init": data_name(options["init"])} if options.get("init") else {})
    changes = [
        f"it has {flag(name, getattr(stored, name))}, not {flag(name, value)}"
        for name, value in options.items()
        if name != "data" and value != getattr(stored, name)
    ]
    if changes:
        raise SoagError(f"{folder} holds a run with other settings: {'; '.join(changes)}")
