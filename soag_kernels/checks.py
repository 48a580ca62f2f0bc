"""Argument checks, shared by every route."""

from numbers import Integral

import torch
from torch import Tensor
from torch.fx import Proxy

from .backend import Weights

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_choice(name: str, value: str | None, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")


def check_size(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}, expected an integer")
    if value < 1:
        raise ValueError(f"{name} is {value}, expected at least 1")
    return int(value)


def check_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a torch.Tensor")
    if value.dtype not in FLOAT_TYPES:
        raise TypeError(f"{name} has dtype {value.dtype}, expected float32, bfloat16, float16 or float64")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is {'nested' if value.is_nested else value.layout}, expected an ordinary tensor")


def is_recorded(x: Tensor) -> bool:
    """Whether `torch.fx` or `torch.jit.trace` is recording. Neither can branch on a shape."""
    return isinstance(x, Proxy) or torch.jit.is_tracing()


def check_input(x: Tensor, channels: int) -> None:
    check_tensor("x", x)
    shape = x.shape
    if len(shape) not in (4, 5):
        raise ValueError(
            f"x has {len(shape)} dimensions, shape {tuple(shape)}, "
            "expected 4 or 5: [batch, channels, H, W] or [batch, channels, D, H, W]"
        )
    if shape[1] != channels:
        raise ValueError(f"x has {shape[1]} channels, shape {tuple(shape)}, expected {channels}")
    if shape[2] == 0 or shape[3] == 0 or shape[-1] == 0:
        raise ValueError(f"x has no pixels, shape {tuple(shape)}, expected every side to be at least 1")


def autocast_enabled(x: Tensor) -> bool:
    if x.is_cpu or x.is_cuda:  # Five times as quick as reading the device's type.
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def check_operands(x: Tensor, weights: Weights, mixable: tuple[torch.dtype, ...] = ()) -> None:
    """Everything that a kernel relies on.

    As for a convolution, the types agree unless autocast is on or the weights' is `mixable`. fp64 never mixes.
    """
    first, second, bias_a, bias_b = weights
    check_tensor("weight_a", first)
    shape, dtype, device = first.shape, first.dtype, first.device
    if not (len(shape) == 2 or (len(shape) == 4 and shape[2] == shape[3] == 1)) or shape[0] == 0 or shape[1] == 0:
        raise ValueError(
            f"weight_a has shape {tuple(shape)}, "
            "expected [width, channels] or [width, channels, 1, 1] with sizes of at least 1"
        )
    width, channels = shape[0], shape[1]
    check_input(x, channels)
    if x.device != device:
        raise ValueError(f"x is on {x.device}, expected it on {device} with the weights")
    if x.dtype != dtype and (torch.float64 in (x.dtype, dtype) or not (dtype in mixable or autocast_enabled(x))):
        raise TypeError(f"x has dtype {x.dtype}, expected the weights' {dtype}")
    check_buffer("weight_b", second, dtype, device, shape, (width, channels), (width, channels, 1, 1))
    if bias_a is not None:
        check_buffer("bias_a", bias_a, dtype, device, (width,))
    if bias_b is not None:
        check_buffer("bias_b", bias_b, dtype, device, (width,))


def check_buffer(name: str, value: Tensor, dtype: torch.dtype, device: torch.device, *shapes: tuple[int, ...]) -> None:
    check_tensor(name, value)
    if value.shape not in shapes:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {tuple(shapes[0])}")
    if value.dtype != dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, expected {dtype}")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, expected it on {device} with weight_a")
