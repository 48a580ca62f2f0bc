"""Finds the stages of a timm or torchvision model."""

import re
from typing import NamedTuple

from torch import nn


class Stage(NamedTuple):
    """A module by its full name, and what timm says of its output, if anything."""

    name: str
    channels: int | None = None
    channels_last: bool = False
    tentative: bool = False  # One of a run of blocks, of which only the last at each resolution ends a stage.


def stages_of(model: nn.Module) -> list[Stage]:
    """The stages of `model`, or of the outermost backbone in it. There are none if we know of no such backbone."""
    for name, module in model.named_modules():
        if stages := timm_stages(module) or torchvision_stages(module):
            return [stage._replace(name=f"{name}.{stage.name}" if name else stage.name) for stage in stages]
    return []


def timm_stages(model: nn.Module) -> list[Stage]:
    info = getattr(model, "feature_info", None)
    if not isinstance(info := getattr(info, "info", info), list | tuple):  # In some of timm's blocks it is a method.
        return []
    entries = [entry for entry in info if isinstance(entry, dict) and {"module", "num_chs"} <= entry.keys()]
    if len({re.sub(r"\d", "", entry["module"]) for entry in entries[:2]}) == 2:
        del entries[0]  # A stem, such as "act1" before "layer1".
    modules, last = dict(model.named_modules()), getattr(model, "output_fmt", None) in ("NHWC", "NLC")
    stages = []
    for entry in entries:
        name = next((each for each in spellings(entry["module"]) if each in modules), None)
        if name is None:  # `features_only` drops the stages after the last one that it returns.
            continue
        if type(blocks := modules[name]) is nn.ModuleList:
            name = f"{name}.{len(blocks) - 1}"
        stages.append(Stage(name, entry["num_chs"], last))
    return stages


def spellings(name: str) -> list[str]:
    """`features_only` flattens or wraps a network, and Twins and MViTv2 say "block" for "blocks" and "stages"."""
    names = [name, name.replace("block.", "blocks."), name.replace("block.", "stages."), name.replace(".", "_", 1)]
    return [prefix + each for prefix in ("", "body.", "model.") for each in names]


def torchvision_stages(model: nn.Module) -> list[Stage]:
    if not any(kind.__module__.startswith("torchvision.") for kind in type(model).__mro__):
        return []
    names = [name for name, _ in model.named_modules()]
    stages = [Stage(name) for name in names if re.fullmatch(r"layer\d|trunk_output\.\w+|encoder\.layers\.\w+", name)]
    return stages or [Stage(name, tentative=True) for name in names if re.fullmatch(r"features\.\w+", name)]
