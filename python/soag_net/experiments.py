"""The grids that `soag reproduce` runs, and the paper's figures for them.

A row of a grid is a model with options of its own, as in `soag_resnet20,width=256,gate-norm=batch`.
"""

import argparse
from dataclasses import dataclass

from .errors import SoagError
from .networks import NETWORKS
from .options import add_options, given_options
from .settings import Options, without_effect

# Two more families that a row can name: SoAG as the paper's poster draws it, and ours without the covariance term.
FAMILIES: dict[str, Options] = {
    "poster": {"width": 512, "gate_norm": "none", "gate_bias": None, "gate_weight_decay": None, "head": "none"},
    "control": {"layer": "first-order"},
}

# Table 1 of Chen et al., "Second-order Attention Guided Convolutional Activations for Visual Recognition", ICPR 2020.
PAPER = {
    "resnet20": {"cifar10": 92.28, "cifar100": 68.20, "svhn": 97.70},
    "se_resnet20": {"cifar10": 92.63, "cifar100": 69.07},
    "sort_resnet20": {"cifar10": 92.65, "cifar100": 68.35, "svhn": 97.74},
    "soag_resnet20": {"cifar10": 93.53, "cifar100": 72.72, "svhn": 98.07},
    "resnet32": {"cifar10": 93.17, "cifar100": 69.72, "svhn": 97.46},
    "se_resnet32": {"cifar10": 93.33, "cifar100": 71.55},
    "sort_resnet32": {"cifar10": 93.67, "cifar100": 70.39, "svhn": 97.78},
    "soag_resnet32": {"cifar10": 94.07, "cifar100": 72.87, "svhn": 98.29},
}


@dataclass(frozen=True)
class Experiment:
    data: list[str]
    rows: list[str]
    options: Options


EXPERIMENTS = {
    "table1": Experiment(
        ["cifar10", "cifar100", "svhn"],
        [
            f"{family}resnet{depth}"
            for depth in (20, 32)
            for family in ("", "se_", "sort_", "poster_", "soag_", "control_")
        ],
        {},
    ),
    "figure2": Experiment(
        ["cifar100"], ["resnet20", *(f"soag_resnet20,width={width}" for width in (64, 128, 256, 512, 1024))], {}
    ),
    "forms": Experiment(
        ["cifar100"],
        [
            "resnet20",
            "poster_resnet20",
            "poster_resnet20,gate-norm=layer",
            "poster_resnet20,gate-norm=batch",
            "poster_resnet20,gate-norm=batch,gate-bias=0",
            "poster_resnet20,gate-norm=batch,gate-bias=-2",
            "poster_resnet20,gate-norm=batch,gate-weight-decay=0",
            "poster_resnet20,gate-norm=batch,gate-weight-decay=0.002",
            "poster_resnet20,gate-norm=batch,width=256",
        ],
        {"holdout": 5000},
    ),
    "tuning": Experiment(
        ["cifar100"],
        [
            "soag_resnet20",
            "soag_resnet20,recipe=default",
            "soag_resnet20,lr=0.4",
            "soag_resnet20,weight-decay=0.001",
            "soag_resnet20,dropout=0",
            "soag_resnet20,head-norm=root",
            "soag_resnet20,head-width=512",
            "soag_resnet20,width=64",
        ],
        {"holdout": 5000, "recipe": "muon", "width": 128, "head": "second-order", "dropout": 0.2},
    ),
    "controls": Experiment(
        ["cifar100"],
        [
            "resnet20",
            "resnet20,last-channels=102",
            "control_resnet20,head=first-order,dropout=0.2",
            "soag_resnet20,head=second-order,dropout=0.2",
        ],
        {"recipe": "muon", "width": 128},
    ),
}


def row_options(row: str, shared: Options) -> Options:
    """The options of a row's runs: the shared ones that apply to its model, then its family's, then its own."""
    name, *pairs = row.split(",")
    family, _, backbone = name.partition("_")
    model = f"soag_{backbone}" if family in FAMILIES else name
    if model not in NETWORKS:
        raise SoagError(f"{name} is not a model; expected [se_|sort_|soag_|poster_|control_]resnet{{20,32,44,56,110}}")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_options(parser)
    try:
        own, unknown = parser.parse_known_args([f"--{pair}" for pair in pairs])
    except argparse.ArgumentError as error:
        raise SoagError(f"in {row}: {error}") from None
    if unknown:
        raise SoagError(f"in {row}: {unknown[0]} is not a setting; expected one such as width=256")
    if "holdout" in own:
        raise SoagError(f"in {row}: the rows of a table are scored on the same images, so give --holdout to all")
    inherited, chosen = shared | FAMILIES.get(family, {}), given_options(own) | {"model": model}
    useless = without_effect(inherited | chosen)
    return {key: value for key, value in inherited.items() if key not in useless} | chosen
