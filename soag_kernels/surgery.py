"""Changes a model in place: adds layers to it, or swaps the reference and the fused layer."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from .layer import FusedSoAG
from .norm import AnyBatchNorm1d
from .operands import FLOAT_TYPES, check_channel_dim, check_size
from .probe import TIME_FIRST, Findings, probe, undone
from .reference import SoAG
from .sites import Site, Tripped
from .stages import Stage, stages_of
from .torch_internals import is_compiled

Model = TypeVar("Model", bound=nn.Module)
INSERTED: dict[str, Any] = {"width": 32, "gain": (0, 2), "gate_bias": 0, "norm_layer": AnyBatchNorm1d}


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")


def swap(model: Model, old: type[nn.Module], new: type[nn.Module]) -> Model:
    check_model(model)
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


def insert(model: Model, example_input: Any, *, after: str | Iterable[str] | None = None, **options: Any) -> Model:
    """Adds a `FusedSoAG` after each stage of `model`, in place, and returns `model`. On an error it adds none.

    Existing `state_dict` keys stay, and with the default options so do the outputs. To reload, insert again and load.

    Args:
        model: A timm or torchvision model, one that holds such a backbone, or with `after` any model.
        example_input: For one forward pass, which changes nothing. A tuple or a dict is unpacked into arguments.
        after: Names from `model.named_modules()`. Where one returns a tuple or a list, its first item is gated.
        **options: For each layer, in place of `width=32, gain=(0, 2), gate_bias=0, norm_layer=AnyBatchNorm1d`, and
            a hidden size of four times the width.
    """
    check_model(model)
    check_changeable(model)
    sites = [Site(model, stage) for stage in chosen(model, after)]
    found = survey(model, example_input, sites)
    sites = [site for site in sites if not site.stage.tentative] or stage_ends(sites, found) or sites
    layers = [layer_for(model, site, found, options) for site in sites]
    for site, layer in zip(sites, layers, strict=True):
        site.attach(layer, found.outputs[site.host][0].item)
    return model


def check_changeable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        where = repr(name) if name else "model"
        if is_compiled(module) or isinstance(module, nn.parallel.DistributedDataParallel):
            raise TypeError(f"{where} is compiled or distributed, expected a plain module: call insert before that")
        if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():  # type: ignore[misc]
            raise ValueError(f"{where} is lazy, expected its parameters to exist: call the model once before insert")


def chosen(model: nn.Module, after: str | Iterable[str] | None) -> list[Stage]:
    stages = {stage.name: stage for stage in stages_of(model)}
    if after is None:
        if not stages:
            raise ValueError(f"insert knows no stages of a {type(model).__name__}: pass after=[names of its modules]")
        return list(stages.values())
    names = [after] if isinstance(after, str | nn.Module) or not isinstance(after, Iterable) else list(after)
    if not names:
        raise ValueError("after is empty, expected at least one name")
    modules, seen = dict(model.named_modules(remove_duplicate=False)), dict[nn.Module, str]()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"after holds a {type(name).__name__}, expected names from model.named_modules()")
        if name not in modules:
            near = "".join(f", such as {each!r}" for each in difflib.get_close_matches(name, modules, 1))
            raise ValueError(f"after holds {name!r}, expected a name from model.named_modules(){near}")
        if modules[name] in seen:
            raise ValueError(f"after holds {seen[modules[name]]!r} and {name!r}, expected each module only once")
        seen[modules[name]] = name
    return [stages.get(name, Stage(name))._replace(tentative=False) for name in names]


def survey(model: nn.Module, example_input: Any, sites: list[Site]) -> Findings:
    """One forward pass, and one more each time that a site has to move its layer."""
    while True:
        try:
            with undone(model):
                for site in sites:
                    site.reserve()
                return probe(model, example_input, {site.host: site.stage.channels for site in sites})
        except Tripped as tripped:
            tripped.site.descend()


def stage_ends(sites: list[Site], found: Findings) -> list[Site]:
    """The last block at each of the last four resolutions. The axis before the last is a side in every layout."""
    ends = {each.shape[-2]: site for site in sites for each in found.outputs[site.host] if len(each.shape) > 2}
    return list(ends.values())[-4:]


def layer_for(model: nn.Module, site: Site, found: Findings, options: dict[str, Any]) -> FusedSoAG:
    name, outputs = site.stage.name, found.outputs[site.host]
    if not outputs:
        raise ValueError(f"{name!r} was not called on example_input in eval mode, expected a module that is")
    for output in outputs:
        if output.dtype is None:
            raise TypeError(
                f"{name!r} returns a {output.kind.__name__}, expected a tensor, or a tuple or list that starts with one"
            )
        if output.dtype not in FLOAT_TYPES or len(output.shape) < 3:
            raise ValueError(
                f"{name!r} returns {output.dtype} of shape {output.shape}, expected floats in 3 or more dimensions"
            )
    first = outputs[0]
    axis = channel_axis(site.stage, first.shape, found.axes_of(first.shape), options.get("channel_dim"))
    if len({(output.item, len(output.shape), output.shape[axis]) for output in outputs}) > 1:
        shapes = [output.shape for output in outputs]
        raise ValueError(f"{name!r} is shared, and returns shapes {shapes}, expected the same channels in every call")
    dtype = first.dtype
    if first.autocast:
        dtype = next((each.dtype for each in model.parameters() if each.dtype in FLOAT_TYPES), None)
    options = INSERTED | {"device": first.device, "dtype": dtype} | options | {"channel_dim": axis}
    if options.get("rd_channels") is None and options.get("rd_ratio") is None:
        # `fc2` starts at zero, and under SGD the factors move faster the more inputs it has.
        options["rd_channels"] = 4 * check_size("width", options["width"])
    return FusedSoAG(first.shape[axis], **options).train(site.host.training)


def channel_axis(stage: Stage, shape: tuple[int, ...], seen: set[int], given: int | None) -> int:
    """The caller's word, else timm's, else that of torch's layers in the model."""
    if TIME_FIRST in seen and stage.channels is None:
        raise ValueError(
            f"{stage.name!r} returns shape {shape}, as does a layer with batch_first=False, expected the batch first"
        )
    if given is not None:
        return check_channel_dim(given)
    axes = {axis for axis in (1, -1) if shape[axis] == stage.channels}
    if len(axes) == 2:
        return -1 if stage.channels_last or len(shape) == 3 else 1
    if len(axes := axes or seen) != 1:
        raise ValueError(
            f"{stage.name!r} returns shape {shape}, whose channel axis is unclear: pass channel_dim=1 or channel_dim=-1"
        )
    return next(iter(axes))
