"""Makes a module's output pass through a new layer, and leaves every existing name as it is."""

from functools import cache, partial
from typing import Any

from torch import nn

from .stages import Stage

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Site:
    """Where a layer goes. A plain `Sequential` takes it as its last child, and any other `host` calls it from a hook.

    Some hosts would run a new child as one of their own. Those keep the layer in `home`, further down.
    """

    def __init__(self, model: nn.Module, stage: Stage) -> None:
        self.stage = stage
        self.host = self.home = model.get_submodule(stage.name)
        self.path: tuple[str, ...] = ()
        self.is_sequence = type(self.host).forward is nn.Sequential.forward and "forward" not in vars(self.host)
        for path, module in self.host.named_modules():
            if hasattr(module, key(path.count(".") + bool(path))):
                raise ValueError(f"{stage.name!r} already has an inserted layer, expected a module without one")
        while isinstance(self.home, CONTAINERS) and len(self.home):
            self.descend()

    def descend(self) -> None:
        for name, child in self.home.named_children():
            self.home, self.path = child, (*self.path, name)
            return
        raise ValueError(f"{self.stage.name!r} runs whatever children it is given, so it cannot hold a layer")

    def reserve(self) -> None:
        """For a trial pass, which raises `Tripped` if the model would call the layer by itself."""
        if not self.is_sequence:
            self.home.add_module(key(len(self.path)), Tripwire(self))

    def attach(self, layer: nn.Module, item: int | None) -> None:
        """`item` is which of the host's outputs to gate, if it has several."""
        if self.is_sequence and item is None:
            self.host.add_module(key(0), layer)
        else:
            self.home.add_module(key(len(self.path)), layer)
            self.host.register_forward_hook(
                partial(run_inserted, (*self.path, key(len(self.path))), item), prepend=True
            )
            self.host.__class__ = hooked(type(self.host))  # type: ignore[arg-type]


@cache
def hooked(kind: Any) -> type[nn.Module]:
    """A subclass that changes nothing. `torch.compile` checks a module's class, but not that it still has no hooks.

    Without this, a graph compiled for the same network with no layers would be reused, and skip them.
    """

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_host, (kind,), self.__getstate__()

    return type(kind.__name__, (kind,), {"__module__": kind.__module__, "__reduce_ex__": reduce})


def blank_host(kind: Any) -> nn.Module:
    """For pickles, which cannot name a class that was made at run time."""
    return object.__new__(hooked(kind))


def key(depth: int) -> str:
    """The name of a layer whose host is `depth` modules above its home."""
    return "soag" + "_outer" * depth


class Tripped(Exception):
    def __init__(self, site: Site) -> None:
        self.site = site


class Tripwire(nn.Module):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site

    def forward(self, *_: Any, **__: Any) -> None:
        raise Tripped(self.site)


def run_inserted(path: tuple[str, ...], item: int | None, host: nn.Module, _: Any, output: Any) -> Any:
    """The forward hook, which users' pickles name. It finds the layer from `host`, so that a copy runs its own."""
    layer = host
    for name in path:
        layer = getattr(layer, name)
    if item is None:
        return layer(output)
    items = [*output[:item], layer(output[item]), *output[item + 1 :]]
    return type(output)(*items) if hasattr(output, "_fields") else type(output)(items)
