"""What defines a run: its settings, their command-line options and defaults, and the network that they describe."""

import argparse
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from torch import nn

from soag_kernels import FusedSoAG, SoAG

from . import MODELS, FirstOrderSoAG, ResNet, soag_resnet
from .errors import SoagError
from .heads import HEADS, RootNorm

Options = dict[str, Any]  # The settings that a user gave, by field name. Here `data` is a name or a whole path.

NORMS: dict[str, type[nn.Module] | None] = {"none": None, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm}
HEAD_NORMS = NORMS | {"root": RootNorm}
LAYERS = {"fused": FusedSoAG, "reference": SoAG, "first-order": FirstOrderSoAG}
GATE_OPTIONS = ("width", "gate_norm", "gate_bias", "gate_weight_decay", "layer")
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

    def build(self, num_classes: int) -> ResNet:
        options: Options = {
            "head": None if self.head == "none" else self.head,
            "head_width": self.head_width,
            "head_norm": HEAD_NORMS[self.head_norm],
            "dropout": self.dropout,
            "last_channels": self.last_channels,
        }
        if not has_gate(self.model):
            return MODELS[self.model](num_classes, **options)
        return MODELS[self.model](
            num_classes,
            width=self.width,
            norm_layer=NORMS[self.gate_norm],
            gate_bias=self.gate_bias,
            layer=LAYERS[self.layer],
            **options,
        )


def has_gate(model: str) -> bool:
    return model.startswith("soag_")


def data_name(data: str) -> str:
    return os.path.basename(os.path.abspath(data))


def resolve(options: Options, precision: str) -> Settings:
    """Fills in what `options` leaves open. `precision` is the one that suits the device."""
    if missing := [f"--{name}" for name in ("model", "data") if name not in options]:
        raise SoagError(f"a new run needs {' and '.join(missing)}")
    if not has_gate(options["model"]) and (unused := [flag(n, options[n]) for n in GATE_OPTIONS if n in options]):
        raise SoagError(f"{unused[0]} is for the soag_resnet models, and --model is {options['model']}")
    if options.get("svhn_extra") and options["data"] != "svhn":
        raise SoagError(f"--svhn-extra is for --data svhn, and --data is {options['data']}")
    recipe, data = options.get("recipe", "default"), data_name(options["data"])
    gate = {name: parameter.default for name, parameter in inspect.signature(soag_resnet).parameters.items()}
    defaults: Options = RECIPES[recipe] | {
        "recipe": recipe,
        "precision": precision,
        "flip": data.lower() != "svhn",
        "width": gate["width"],
        "gate_norm": next(name for name, norm in NORMS.items() if norm is gate["norm_layer"]),
        "gate_bias": gate["gate_bias"],
    }
    if "batch_size" in options:
        defaults["min_steps"] = 1
    return Settings(**{**defaults, **options, "data": data})


def flag(name: str, value: Any) -> str:
    """The command-line spelling of one setting."""
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option}={WORDS_FOR_NONE[name] if value is None else value}"


def require_same(stored: Settings, options: Options, folder: Path) -> None:
    """Names each option that differs from a stored run's. The data is compared elsewhere, by its content."""
    changes = [
        f"it has {flag(name, getattr(stored, name))}, not {flag(name, value)}"
        for name, value in options.items()
        if name != "data" and value != getattr(stored, name)
    ]
    if changes:
        raise SoagError(f"{folder} holds a run with other settings: {'; '.join(changes)}")


def bounded(kind: type, low: float, high: float, none: str | None = None) -> Callable[[str], Any]:
    """An argparse type: a number from `low` to `high`, or the word `none`."""

    def parse(text: str) -> Any:
        if text == none:
            return None
        try:
            if low <= kind(text) <= high:
                return kind(text)
        except ValueError:
            pass
        expected = f"{'a whole' if kind is int else 'a'} number from {low} to {high}" + (f", or {none}" if none else "")
        raise argparse.ArgumentTypeError(f"got {text!r}, expected {expected}")

    return parse


SEED = bounded(int, 0, 2**32 - 1)


def add_options(parser: argparse.ArgumentParser) -> None:
    """Adds the settings other than model, data and seed. Those that are not given stay out of the namespace."""
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument_group("training", argument_default=argparse.SUPPRESS).add_argument
    add("--recipe", choices=RECIPES, help="default: SGD in one cycle; muon: the same with Muon; paper: the authors'")
    add("--epochs", type=bounded(int, 1, 100_000), metavar="N", help="default: 30, or 250 with --recipe paper")
    add("--lr", type=bounded(float, 0, 1e30), help="the highest learning rate")
    add("--batch-size", type=bounded(int, 2, 65_536), metavar="N", help="over all processes together")
    add("--weight-decay", type=bounded(float, 0, 1), metavar="X", help="default: the recipe's")
    add("--label-smoothing", type=bounded(float, 0, 1), metavar="X", help="default: the recipe's")
    add("--precision", choices=["fp32", "bf16"], help="default: bf16 where the hardware has it")

    add = parser.add_argument_group("data", argument_default=argparse.SUPPRESS).add_argument
    add("--image-size", type=bounded(int, 8, 1024), metavar="N", help="scale images to N × N (default: 32)")
    add("--holdout", type=bounded(int, 0, 10**7), metavar="N", help="score on N training images, not on the test set")
    add("--flip", action=switch, help="mirror images at random (default: yes, except for SVHN)")
    add("--svhn-extra", action=switch, help="also train on SVHN's extra split")

    add = parser.add_argument_group("SoAG layers", argument_default=argparse.SUPPRESS).add_argument
    add("--width", type=bounded(int, 1, 8192), metavar="N", help="the number of second-order features")
    add("--gate-norm", choices=NORMS, help="the norm on those features")
    add(
        "--gate-bias",
        type=bounded(float, -100, 100, WORDS_FOR_NONE["gate_bias"]),
        metavar="X|none",
        help="start each gate at sigmoid(X); none: a random start",
    )
    add(
        "--gate-weight-decay",
        type=bounded(float, 0, 1, WORDS_FOR_NONE["gate_weight_decay"]),
        metavar="X|same",
        help="weight decay of the SoAG layers",
    )
    add("--layer", choices=LAYERS, help="reference: plain PyTorch; first-order: a control without the covariance term")

    add = parser.add_argument_group("classifier", argument_default=argparse.SUPPRESS).add_argument
    add("--head", choices=["none", *HEADS], help="what replaces average pooling; first-order and conv are controls")
    add("--head-width", type=bounded(int, 1, 65_536), metavar="N", help="the number of features that the head gives")
    add("--head-norm", choices=HEAD_NORMS, help="the norm on those features; root: a signed square root, then batch")
    add("--dropout", type=bounded(float, 0, 0.99), metavar="X", help="the share of the classifier's inputs to drop")
    add("--last-channels", type=bounded(int, 1, 4096), metavar="N", help="the last stage's channels (default: 64)")


def given_options(args: argparse.Namespace) -> Options:
    return {field.name: getattr(args, field.name) for field in fields(Settings) if hasattr(args, field.name)}
