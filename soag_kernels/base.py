"""The arguments, children and initialisation that `SoAG` and `FusedSoAG` share."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from .checks import FLOAT_TYPES, check_size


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
    if not any(isinstance(parameter, FakeTensor) for parameter in module.parameters()):
        return module.to(**place)
    # `Module.to` swaps fake parameters in place, which fails while `FakeTensorMode` holds weak references to them.
    for part in module.modules():
        for key, parameter in part.named_parameters(recurse=False):
            setattr(part, key, nn.Parameter(parameter.to(**place), parameter.requires_grad))
        for key, buffer in part.named_buffers(recurse=False):
            setattr(part, key, buffer.to(**place) if buffer.is_floating_point() else buffer.to(device=place["device"]))
    return module


class SoAGBase(nn.Module):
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
            gate_bias: Starts `fc2` at zero weights and this bias. At -6 the layer starts near the identity.
        """
        super().__init__()
        self.channels = check_size("channels", channels)
        self.width = check_size("width", width)
        check_number("rd_ratio", rd_ratio, above=0)
        check_number("gate_bias", gate_bias)
        if dtype is not None and dtype not in FLOAT_TYPES:
            raise TypeError(f"dtype is {dtype}, expected float32, bfloat16, float16 or float64")
        if rd_channels is not None:
            self.hidden = check_size("rd_channels", rd_channels)
        else:
            self.hidden = max(1, self.width // 2 if rd_ratio is None else round(self.channels * rd_ratio))
        self.gate_bias = gate_bias

        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.proj_a = nn.Conv2d(self.channels, self.width, 1, bias=bias, **place)
        self.proj_b = nn.Conv2d(self.channels, self.width, 1, bias=bias, **place)
        self.norm = nn.Identity() if norm_layer is None else build("norm_layer", norm_layer, place, self.width)
        self.fc1 = nn.Linear(self.width, self.hidden, **place)
        self.act = build("act_layer", act_layer, place)
        self.fc2 = nn.Linear(self.hidden, self.channels, **place)
        self._start_gate()

    def reset_parameters(self) -> None:
        """Initialises every child again, as after `to_empty`."""
        for child in self.modules():
            if child is not self and callable(reset := getattr(child, "reset_parameters", None)):
                reset()
        self._start_gate()

    def _start_gate(self) -> None:
        if self.gate_bias is not None:
            nn.init.zeros_(self.fc2.weight)
            nn.init.constant_(self.fc2.bias, self.gate_bias)
