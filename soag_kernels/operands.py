"""What the layer works on, and the checks that every route shares."""

import math
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

Tensors = TypeVar("Tensors", bound=NamedTuple)
Form = Literal["moments", "streamed"]
Rounding = Literal["none", "tf32", "bfloat16", "float16"]
make: Any = tuple.__new__  # `make(Weights, values)` spares a hot path the Python call in a named tuple's constructor.
FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Image(NamedTuple):
    """An input of any rank and channel axis, as the passes see it.

    In memory it is [batch, channels, pixels], or with `channels_last` [batch, pixels, channels]. With `masked`, each
    pass also gets a mask, which in memory is [batch, pixels].
    """

    batch: int
    channels: int
    pixels: int
    channels_last: bool
    masked: bool


class Weights(NamedTuple):
    """Both projections, or their gradients: [width, channels] or [width, channels, 1, 1], and [width]."""

    weight_a: Tensor
    weight_b: Tensor
    bias_a: Tensor | None
    bias_b: Tensor | None


class Gate(NamedTuple):
    """The gate's parameters or their gradients. `weight1` is [hidden, width], and `weight2` is [channels, hidden]."""

    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight1: Tensor
    bias1: Tensor
    weight2: Tensor
    bias2: Tensor


class Running(NamedTuple):
    """BatchNorm's buffers. `mean` and `variance` are both [width] or both None, and `count` is one int64."""

    mean: Tensor | None = None
    variance: Tensor | None = None
    count: Tensor | None = None  # type: ignore[assignment]  # It hides `tuple.count`.


class Rule(NamedTuple):
    """What the gate computes: `factor = low + (high − low) sigmoid(fc2(activation(fc1(norm(z)))))`.

    The norm "batch" uses the batch's statistics and moves any running ones, and "running" uses those as they are.
    """

    norm: Literal["none", "batch", "running", "layer"]
    eps: float
    activation: Literal["relu", "silu"]
    low: float
    high: float


class StockGate(NamedTuple):
    """A gate whose modules need not be called. `momentum` is BatchNorm's, where None asks for a plain average."""

    parameters: Gate
    running: Running
    rule: Rule
    momentum: float | None
    min_batch: int = 2  # Below this, the norm "batch" is left to its module.


class Problem(NamedTuple):
    """All that a backend may plan by. Calls with equal problems share one `Passes`."""

    image: Image
    width: int
    dtype: torch.dtype  # Of `x`.
    device: torch.device
    rounding: Rounding  # What plain PyTorch would round the projections' operands to, for TF32 or autocast.
    form: Form
    rule: Rule | None = None  # None for the pool alone.
    hidden: int = 0
    types: tuple[torch.dtype | None, ...] = ()  # Of the weights and any `Gate` and `Running`. None: no such tensor.

    @property
    def exact(self) -> bool:
        """Whether plain PyTorch would multiply in true fp32 or fp64, which fp32 moments do not always match."""
        return self.rounding == "none" and self.dtype.itemsize >= 4

    @property
    def product_type(self) -> torch.dtype:
        """The type of the reference's projections."""
        return self.dtype if self.rounding in ("none", "tf32") else getattr(torch, self.rounding)


def empty_like(parameters: Tensors) -> Tensors:
    """Room for gradients, with the parameters' own strides, as DistributedDataParallel expects."""
    return parameters._make([None if each is None else torch.empty_like(each) for each in parameters])


def precise(dtype: torch.dtype) -> torch.dtype:
    """The type of `z` and of the gate's values, for an input of this type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_channels_last(x: Tensor, channel_dim: int) -> bool:
    """Which dense layout is nearest to that of `x`."""
    return not x.movedim(channel_dim, 1).is_contiguous() and x.stride(channel_dim) == 1


def laid_out(tensor: Tensor, channel_dim: int, channels_last: bool) -> Tensor:
    """`tensor` in a dense layout, with its shape unchanged. It is copied only if it has to be."""
    place = -1 if channels_last else 1
    moved = tensor.movedim(channel_dim, place)
    return tensor if moved.is_contiguous() else moved.contiguous().movedim(place, channel_dim)


def image_of(x: Tensor, mask: Tensor | None, channel_dim: int) -> Image:
    sides = x.shape[2:] if channel_dim == 1 else x.shape[1:-1]
    return Image(x.shape[0], x.shape[channel_dim], math.prod(sides), is_channels_last(x, channel_dim), mask is not None)


def is_recorded(x: Tensor) -> bool:
    """Whether `torch.fx` or `torch.jit.trace` is recording. Neither can branch on a shape."""
    return isinstance(x, torch.fx.Proxy) or torch.jit.is_tracing()


def problem_of(
    x: Tensor,
    mask: Tensor | None,
    channel_dim: int,
    weights: Weights,
    rounding: Rounding,
    form: Form,
    rule: Rule | None = None,
    gate: Gate | None = None,
    running: Running | tuple[()] = (),
) -> Problem:
    types = tuple([None if tensor is None else tensor.dtype for tensor in (*weights, *(gate or ()), *running)])
    image, width, hidden = image_of(x, mask, channel_dim), weights.weight_a.shape[0], len(gate.bias1) if gate else 0
    return Problem(image, width, x.dtype, x.device, rounding, form, rule, hidden, types)


def autocast_enabled(x: Tensor) -> bool:
    if x.is_cpu or x.is_cuda:  # Five times as quick as reading the device's type.
        return torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")


def check_size(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r}, expected an integer")
    if value < 1:
        raise ValueError(f"{name} is {value}, expected at least 1")
    return int(value)


def check_channel_dim(channel_dim: int) -> int:
    if isinstance(channel_dim, bool) or not isinstance(channel_dim, int) or channel_dim not in (1, -1):
        raise ValueError(f"channel_dim is {channel_dim!r}, expected 1 (channels first) or -1 (channels last)")
    return channel_dim


def check_tensor(name: str, value: Tensor, types: tuple[torch.dtype, ...] = FLOAT_TYPES) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a torch.Tensor")
    if value.dtype not in types:
        expected = "float32, bfloat16, float16 or float64" if len(types) > 1 else "bool, True at real positions"
        raise TypeError(f"{name} has dtype {value.dtype}, expected {expected}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is {'nested' if value.is_nested else value.layout}, expected an ordinary tensor")


def check_input(x: Tensor, mask: Tensor | None, channel_dim: int, channels: int | None) -> None:
    check_channel_dim(channel_dim)
    check_tensor("x", x)
    shape = tuple(x.shape)
    if len(shape) < 3:
        axes = "[batch, channels, *positions]" if channel_dim == 1 else "[batch, *positions, channels]"
        raise ValueError(f"x has {len(shape)} dimensions, shape {shape}, expected 3 or more: {axes}")
    if channels is not None and shape[channel_dim] != channels:
        advice = f"; for the other axis, pass channel_dim={-channel_dim}" if shape[-channel_dim] == channels else ""
        raise ValueError(
            f"x has {shape[channel_dim]} channels, shape {shape} with channel_dim={channel_dim}, "
            f"expected {channels}{advice}"
        )
    sides = shape[2:] if channel_dim == 1 else shape[1:-1]
    for side in sides:
        if side == 0:
            raise ValueError(f"x has no pixels, shape {shape}, expected every side to be at least 1")
    if mask is not None:
        check_tensor("mask", mask, (torch.bool,))
        if tuple(mask.shape) != (shape[0], *sides):
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}, expected {(shape[0], *sides)}: that of x less its channel axis"
            )
        if mask.device != x.device:
            raise ValueError(f"mask is on {mask.device}, expected it on {x.device} with x")


def check_operands(
    x: Tensor, mask: Tensor | None, channel_dim: int, weights: Weights, mixable: tuple[torch.dtype, ...] = ()
) -> None:
    """Everything that the pool's passes rely on.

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
    check_input(x, mask, channel_dim, channels)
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


def gate_fits(x: Tensor, channel_dim: int, width: int, gate: StockGate) -> bool:
    """Whether the passes can run this gate. Otherwise its modules are called, and raise any error themselves."""
    (norm_weight, norm_bias, *linear), (mean, variance, count) = gate.parameters, gate.running
    norm = [tensor for tensor in (norm_weight, norm_bias, mean, variance) if tensor is not None]
    if any(tensor is None for tensor in linear) or (gate.rule.norm == "batch" and x.shape[0] < max(2, gate.min_batch)):
        return False
    channels, hidden = x.shape[channel_dim], len(linear[0])
    shapes = [(hidden, width), (hidden,), (channels, hidden), (channels,), *[(width,)] * len(norm)]
    mixed = x.dtype != torch.float64 and autocast_enabled(x)
    types = FLOAT_TYPES[:3] if mixed else (x.dtype,)
    return (
        hidden > 0
        and [tuple(tensor.shape) for tensor in (*linear, *norm)] == shapes
        and all(tensor.device == x.device for tensor in (*linear, *norm))
        and all(tensor.dtype == linear[0].dtype and tensor.dtype in types for tensor in linear)
        and all(tensor.dtype == norm[0].dtype and tensor.dtype in (*types, precise(x.dtype)) for tensor in norm)
        and (count is None or (count.dtype, count.numel(), count.device) == (torch.int64, 1, x.device))
        and all(tensor is None or tensor.is_contiguous() for tensor in gate.running)
    )
