"""Changes a model in place: adds layers to it, or swaps the reference and the fused layer."""

import difflib
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from .layer import FusedSoAG
from .norm import AnyBatchNorm1d
from .operands import FLOAT_TYPES, check_channel_dim
from .probe import TIME_FIRST, Findings, probe, undone
from .reference import SoAG
from .stages import Stage, stages_of
from .torch_internals import is_compiled

Model = TypeVar("Model", bound=nn.Module)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
INSERTED = {"width": 64, "gain": (0, 2), "gate_bias": 0, "norm_layer": AnyBatchNorm1d}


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
        **options: For each layer, in place of `width=64, gain=(0, 2), gate_bias=0, norm_layer=AnyBatchNorm1d`.
    """
    check_model(model)
    check_changeable(model)
    sites = [Site.of(model, stage) for stage in chosen(model, after)]
    with undone(model):
        for site in sites:
            site.reserve()
        found = probe(model, example_input, [site.host for site in sites])
    layers = [layer_for(model, site, found, options) for site in sites]
    for site, layer in zip(sites, layers, strict=True):
        site.attach(layer, all(issubclass(output.kind, Tensor) for output in found.outputs[site.host]))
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
    if after is None and not stages:
        raise ValueError(f"insert knows no stages of a {type(model).__name__}: pass after=[names of its modules]")
    one = isinstance(after, str | nn.Module) or not isinstance(after, Iterable)
    names: list[Any] = list(stages) if after is None else [after] if one else list(after)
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
    return [stages.get(name, Stage(name)) for name in names]


class Site(NamedTuple):
    """Where a layer goes. A plain `Sequential` takes it as its last child, and any other `host` calls it from a hook.

    A container would run a new child as one of its own, so a hooked one keeps its layer in `home`, further down.
    """

    stage: Stage
    host: nn.Module
    home: nn.Module
    path: tuple[str, ...]  # From the host to the hooked layer.

    @classmethod
    def of(cls, model: nn.Module, stage: Stage) -> "Site":
        host = home = model.get_submodule(stage.name)
        path = []
        while isinstance(home, CONTAINERS) and len(home):
            name, home = next(home.named_children())
            path.append(name)
        key = "soag" + "_outer" * len(path)
        if hasattr(host, "soag") or hasattr(home, key):
            raise ValueError(f"{stage.name!r} already has an inserted layer, expected a module without one")
        return cls(stage, host, home, (*path, key))

    @property
    def is_sequence(self) -> bool:
        return type(self.host).forward is nn.Sequential.forward and "forward" not in vars(self.host)

    def reserve(self) -> None:
        if not self.is_sequence:
            self.home.add_module(self.path[-1], Tripwire(self.stage.name))

    def attach(self, layer: nn.Module, returns_tensor: bool) -> None:
        if self.is_sequence and returns_tensor:
            self.host.add_module("soag", layer)
        else:
            self.home.add_module(self.path[-1], layer)
            self.host.register_forward_hook(partial(run_inserted, self.path), prepend=True)


class Tripwire(nn.Module):
    """Stands where a hooked layer will, in case the model would call that by itself."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *_: Any, **__: Any) -> None:
        raise ValueError(f"{self.name!r} runs whatever children it has, so it cannot hold a layer: name one of those")


def run_inserted(path: tuple[str, ...], host: nn.Module, _: Any, output: Any) -> Any:
    """The forward hook, which pickles name. It finds the layer from `host`, so that a copy runs its own."""
    layer = host
    for name in path:
        layer = getattr(layer, name)
    if not isinstance(output, tuple | list):
        return layer(output)
    items = [layer(output[0]), *output[1:]]
    return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)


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
    axis = channel_axis(site.stage, first.shape, found.axes[first.shape], options.get("channel_dim"))
    if len(sizes := {output.shape[axis] for output in outputs}) > 1:
        raise ValueError(f"{name!r} is shared, and returns {sorted(sizes)} channels, expected the same in every call")
    dtype = first.dtype
    if first.autocast:
        dtype = next((each.dtype for each in model.parameters() if each.dtype in FLOAT_TYPES), None)
    options = INSERTED | {"device": first.device, "dtype": dtype} | options | {"channel_dim": axis}
    return FusedSoAG(first.shape[axis], **options).train(site.host.training)


def channel_axis(stage: Stage, shape: tuple[int, ...], seen: set[int], given: int | None) -> int:
    """The caller's word, else timm's, else that of the layers which returned the same shape."""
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
