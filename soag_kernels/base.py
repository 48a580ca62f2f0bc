"""The arguments, children and initialisation that the layers share."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .operands import FLOAT_TYPES, check_channel_dim, check_input, check_size
from .torch_internals import MovableModule, is_fake


def check_number(name: str, value: float | None, above: float = -math.inf) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}, expected a number or None")
    if not above < value < math.inf:
        raise ValueError(f"{name} is {value}, expected a finite number above {above}")


def build(name: str, factory: Callable[..., nn.Module], place: dict[str, Any], *arguments: int) -> nn.Module:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(f"{name} is {factory!r}, expected a class or function that returns a module")
    module = factory(*arguments)
    if not isinstance(module, nn.Module):
        raise TypeError(f"{name} returned a {type(module).__name__}, expected a torch.nn.Module")
    if not any(is_fake(parameter) for parameter in module.parameters()):
        return module.to(**place)
    # `Module.to` swaps fake parameters in place, which fails while `FakeTensorMode` holds weak references to them.
    for part in module.modules():
        for key, parameter in part.named_parameters(recurse=False):
            setattr(part, key, nn.Parameter(parameter.to(**place), parameter.requires_grad))
        for key, buffer in part.named_buffers(recurse=False):
            setattr(part, key, buffer.to(**place) if buffer.is_floating_point() else buffer.to(device=place["device"]))
    return module


def check_gain(gain: tuple[float, float]) -> tuple[float, float]:
    if not isinstance(gain, tuple | list) or len(gain) != 2 or None in gain:
        raise TypeError(f"gain is {gain!r}, expected two numbers: (low, high)")
    check_number("gain's low end", gain[0])
    check_number("gain's high end", gain[1], above=gain[0])
    return float(gain[0]), float(gain[1])


class PoolBase(MovableModule):
    """Two 1×1 projections and a norm for the mean of their product. Sizes are the children's, which may be pruned."""

    __jit_unused_properties__ = ["channels", "width", "hidden"]  # noqa: RUF012

    def __init__(
        self,
        channels: int,
        width: int,
        bias: bool,
        norm_layer: Callable[[int], nn.Module] | None,
        channel_dim: int,
        place: dict[str, Any],
    ) -> None:
        super().__init__()
        channels, width = check_size("channels", channels), check_size("width", width)
        if place["dtype"] is not None and place["dtype"] not in FLOAT_TYPES:
            raise TypeError(f"dtype is {place['dtype']}, expected float32, bfloat16, float16 or float64")
        self.channel_dim = check_channel_dim(channel_dim)
        self.proj_a = nn.Conv2d(channels, width, 1, bias=bias, **place)
        self.proj_b = nn.Conv2d(channels, width, 1, bias=bias, **place)
        self.norm = nn.Identity() if norm_layer is None else build("norm_layer", norm_layer, place, width)

    @property
    def channels(self) -> int:
        return self.proj_a.in_channels

    @property
    def width(self) -> int:
        return self.proj_a.out_channels

    def reset_parameters(self) -> None:
        """Initialises every child again, as after `to_empty`."""
        for child in self.modules():
            if child is not self and callable(reset := getattr(child, "reset_parameters", None)):
                reset()

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        """For a call of the projections. Only a bare `Conv2d`'s weight is sure to say how many channels it takes."""
        bare = type(self.proj_a) is nn.Conv2d and self.proj_a.groups == 1 and hasattr(self.proj_a, "weight")
        shape = self.proj_a.weight.shape if bare else ()
        check_input(x, mask, self.channel_dim, shape[1] if len(shape) == 4 else None)


class SoAGBase(PoolBase):
    def __init__(
        self,
        channels: int,
        width: int = 512,
        *,
        rd_channels: int | None = None,
        rd_ratio: float | None = None,
        bias: bool = True,
        act_layer: Callable[[], nn.Module] = nn.ReLU,
        norm_layer: Callable[[int], nn.Module] | None = None,
        gate_bias: float | None = None,
        channel_dim: int = 1,
        gain: tuple[float, float] = (1, 2),
        gate_layer: Callable[[], nn.Module] | str | None = None,
        activation: Callable[[], nn.Module] | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """
        Args:
            channels: Channels of the input and the output.
            width: Filters in each of the two projections, and so the size of the pooled vector `z`.
            rd_channels: Size of the gate's hidden layer. Defaults to `rd_ratio`'s, or else to `width // 2`.
            rd_ratio: Size of the gate's hidden layer as a share of `channels`.
            bias: Whether the projections have biases.
            act_layer: Makes the gate's activation.
            norm_layer: Called with `width` to make a norm for `z`, as in `nn.BatchNorm1d`.
            gate_bias: Starts `fc2` at zero weights and this bias.
            channel_dim: The channel axis: 1 or -1.
            gain: The range of a channel's factor. With `gate_bias=0`, (0, 2) starts as the identity.
            gate_layer: Makes what replaces the sigmoid. It may be one of timm's names, such as "hard_sigmoid".
            activation: torchvision's name for `act_layer`.
        """
        check_number("rd_ratio", rd_ratio, above=0)
        check_number("gate_bias", gate_bias)
        if activation is not None and act_layer not in (nn.ReLU, activation):
            raise TypeError(f"act_layer is {act_layer!r} and activation is {activation!r}, expected only one of them")
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(channels, width, bias, norm_layer, channel_dim, place)
        if rd_channels is not None:
            hidden = check_size("rd_channels", rd_channels)
        else:
            hidden = max(1, self.width // 2 if rd_ratio is None else round(self.channels * rd_ratio))
        self.gate_bias, self.gain = gate_bias, check_gain(gain)
        self.fc1 = nn.Linear(self.width, hidden, **place)
        self.act = build("activation" if activation else "act_layer", activation or act_layer, place)
        self.fc2 = nn.Linear(hidden, self.channels, **place)
        self.gate = None if gate_layer is None else build("gate_layer", named_gate(gate_layer), place)
        self.init_weights()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 stored the sizes, and had only the paper's axis, gain and sigmoid."""
        if "gain" not in state:
            state = {key: value for key, value in state.items() if key not in ("channels", "width", "hidden")}
            state |= {"channel_dim": 1, "gain": (1.0, 2.0), "gate": None}
        super().__setstate__(state)

    @property
    def hidden(self) -> int:
        return self.fc1.out_features

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.init_weights()

    def init_weights(self) -> None:
        """Applies `gate_bias`. timm calls a method of this name after it has initialised every linear layer itself."""
        if self.gate_bias is not None:
            nn.init.zeros_(self.fc2.weight)
            nn.init.constant_(self.fc2.bias, self.gate_bias)

    def _factor(self, z: Tensor) -> Tensor:
        """The gate, as modules."""
        logits = self.fc2(self.act(self.fc1(self.norm(z))))
        gate = torch.sigmoid(logits) if self.gate is None else self.gate(logits)
        return self.gain[0] + (self.gain[1] - self.gain[0]) * gate


def named_gate(gate_layer: Callable[[], nn.Module] | str) -> Callable[[], nn.Module]:
    if not isinstance(gate_layer, str):
        return gate_layer
    from timm.layers import get_act_layer

    try:
        return get_act_layer(gate_layer)
    except KeyError:
        raise ValueError(f"gate_layer is {gate_layer!r}, expected a class, or a name that timm knows") from None
