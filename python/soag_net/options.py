"""The command-line options for a run's settings, and the types that check arguments."""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from .heads import HEADS
from .settings import HEAD_NORMS, LAYERS, NORMS, RECIPES, WORDS_FOR_NONE, Options, Settings


def location(text: str) -> str:
    """An argparse type: a name or a path. Shells leave the ~ in --option=~/folder, and an unset variable gives ""."""
    if not text:
        raise argparse.ArgumentTypeError("it is empty; write . for the current folder")
    return os.path.expanduser(text)


def path(text: str) -> Path:
    return Path(location(text))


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
    add(
        "--recipe",
        choices=RECIPES,
        help="default: SGD in one cycle; muon: the same with Muon; paper: the authors'; fine-tune: AdamW, for timm",
    )
    add("--epochs", type=bounded(int, 1, 100_000), metavar="N", help="default: the recipe's")
    add("--lr", type=bounded(float, 0, 1e30), help="the highest learning rate")
    add("--batch-size", type=bounded(int, 2, 65_536), metavar="N", help="over all processes together")
    add("--weight-decay", type=bounded(float, 0, 1), metavar="X", help="default: the recipe's")
    add("--label-smoothing", type=bounded(float, 0, 1), metavar="X", help="default: the recipe's")
    add("--precision", choices=["fp32", "bf16"], help="default: bf16 where the hardware has it")

    add = parser.add_argument_group("data", argument_default=argparse.SUPPRESS).add_argument
    add("--image-size", type=bounded(int, 8, 1024), metavar="N", help="scale images to N × N (default: 32, or timm's)")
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
    add(
        "--layer",
        choices=[*LAYERS, "none"],
        help="reference: plain PyTorch; first-order: a control without the covariance term; none: timm's model alone",
    )

    add = parser.add_argument_group("classifier", argument_default=argparse.SUPPRESS).add_argument
    add("--head", choices=["none", *HEADS], help="what replaces average pooling; first-order and conv are controls")
    add("--head-width", type=bounded(int, 1, 65_536), metavar="N", help="the number of features that the head gives")
    add("--head-norm", choices=HEAD_NORMS, help="the norm on those features; root: a signed square root, then batch")
    add("--dropout", type=bounded(float, 0, 0.99), metavar="X", help="the share of the classifier's inputs to drop")
    add("--last-channels", type=bounded(int, 1, 4096), metavar="N", help="the last stage's channels (default: 64)")


def given_options(args: argparse.Namespace) -> Options:
    return {field.name: getattr(args, field.name) for field in fields(Settings) if hasattr(args, field.name)}
