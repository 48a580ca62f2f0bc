"""Argument checks, shared by every route."""

from numbers import Integral

import torch
from torch import Tensor

from .backend import Weights

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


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
    return isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing()


def check_input(x: Tensor, channels: int) -> None:
    if is_recorded(x):
        return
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
    device = x.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def check_weight_type(x: Tensor, weight: Tensor) -> None:
    """As for a convolution: the types agree, unless autocast is on and neither is float64."""
    if x.dtype != weight.dtype and (torch.float64 in (x.dtype, weight.dtype) or not autocast_enabled(x)):
        raise TypeError(f"x has dtype {x.dtype}, expected the weights' {weight.dtype}")


def check_operands(x: Tensor, weights: Weights) -> None:
    """Everything that a kernel relies on. fp32 weights may serve a 16-bit `x`."""
    if is_recorded(x):
        return
    first = weights[0]
    check_tensor("weight_a", first)
    shape, dtype = first.shape, first.dtype
    if len(shape) < 2 or shape[2:] not in ((), (1, 1)) or shape[0] == 0 or shape[1] == 0:
        raise ValueError(
            f"weight_a has shape {tuple(shape)}, "
            "expected [width, channels] or [width, channels, 1, 1] with sizes of at least 1"
        )
    check_input(x, shape[1])
    device = x.device
    if first.device != device:
        raise ValueError(f"x is on {device}, expected it on {first.device} with the weights")
    if dtype != torch.float32 or x.dtype == torch.float64:
        check_weight_type(x, first)
    check_like_first("weight_b", weights[1], first, (shape, shape[:2], (shape[0], shape[1], 1, 1)))
    for name, bias in (("bias_a", weights[2]), ("bias_b", weights[3])):
        if bias is not None:
            check_like_first(name, bias, first, ((shape[0],),))


def check_like_first(name: str, value: Tensor, first: Tensor, shapes: tuple[tuple[int, ...], ...]) -> None:
    check_tensor(name, value)
    if value.shape not in shapes:
        raise ValueError(f"{name} has shape {tuple(value.shape)}, expected {tuple(shapes[0])} to match weight_a")
    if value.dtype != first.dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, expected weight_a's {first.dtype}")
    if value.device != first.device:
        raise ValueError(f"{name} is on {value.device}, expected it on {first.device} with weight_a")
