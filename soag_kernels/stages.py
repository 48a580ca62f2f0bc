"""Finds the stages of a timm or torchvision model."""

import re
from typing import NamedTuple

from torch import nn


class Stage(NamedTuple):
    """A module by its full name, and what timm says of its output, if anything."""

    name: str
    channels: int | None = None
    channels_last: bool = False


def stages_of(model: nn.Module) -> list[Stage]:
    """The stages of `model`, or of the outermost backbone in it. There are none if we know of no such backbone."""
    for name, module in model.named_modules():
        if stages := timm_stages(module) or torchvision_stages(module):
            return [stage._replace(name=f"{name}.{stage.name}" if name else stage.name) for stage in stages]
    return []


def timm_stages(model: nn.Module) -> list[Stage]:
    info = getattr(model, "feature_info", [])
    entries = list(getattr(info, "info", info))
    if len({re.sub(r"\d", "", entry["module"]) for entry in entries[:2]}) == 2:
        del entries[0]  # A stem, such as "act1" before "layer1".
    modules, last = dict(model.named_modules()), getattr(model, "output_fmt", None) in ("NHWC", "NLC")
    stages = []
    for entry in entries:
        name = entry["module"]
        # `features_only` flattens or wraps the network, and drops the stages after the last one that it returns.
        names = [each for each in (name, name.replace(".", "_", 1), f"body.{name}", f"model.{name}") if each in modules]
        stages += [Stage(each, entry["num_chs"], last) for each in names[:1]]
    return stages


def torchvision_stages(model: nn.Module) -> list[Stage]:
    if not any(kind.__module__.startswith("torchvision.") for kind in type(model).__mro__):
        return []
    return [Stage(name) for name, _ in model.named_children() if re.fullmatch(r"layer\d", name)]
