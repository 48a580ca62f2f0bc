"""The layer's parts in plain, differentiable PyTorch, for calls that cannot reach a kernel."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F

from .backend import Form, Weights, precise
from .checks import autocast_enabled
from .reference import per_channel

# The most entries of K, [width, channels²], that are built at once: 32 MiB in fp32.
K_LIMIT = 2**23


def hint(size: int | torch.SymInt) -> int:
    """A size to plan with. Reading a symbolic size's example value leaves it free to vary."""
    if isinstance(size, int) and not torch.compiler.is_dynamo_compiling():  # Dynamo shows a symbolic size as an int.
        return size
    from torch.fx.experimental import symbolic_shapes  # Imports SymPy, which is slow.

    name = "optimization_hint" if hasattr(symbolic_shapes, "optimization_hint") else "size_hint"  # As in torch 2.11.
    return getattr(symbolic_shapes, name)(size, 64)


def autocast_off(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocast_enabled(x) else nullcontext()


def switch_rounds_products(device: str) -> bool:
    matmul = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    return matmul.fp32_precision not in ("none", "ieee")


# Dynamo cannot read the switch. This is `torch.compiler.assume_constant_result`, which would import Dynamo.
switch_rounds_products._dynamo_marked_constant = True  # type: ignore[attr-defined]


def products_are_rounded(x: Tensor) -> bool:
    """Whether fp32 matrix products may run in TF32 or 16 bits.

    Turning autocast off around them is not enough: `torch.func.grad` and compiled graphs run backward under it.
    """
    return autocast_enabled(x) or switch_rounds_products("cuda" if x.is_cuda else "cpu")


@torch.fx.wrap
def pool_product(u: Tensor, v: Tensor) -> Tensor:
    """`z` from both projections. fp16 has too little range for their product."""
    if u.dtype == torch.float16:
        u = u.float()
    return (u * v).mean((2, 3))


def pool_streamed(x: Tensor, weights: Weights) -> Tensor:
    image = x.flatten(2, -2)

    def project(weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.conv2d(
            image, weight.flatten(1)[:, :, None, None].to(x.dtype), None if bias is None else bias.to(x.dtype)
        )

    z = pool_product(project(weights.weight_a, weights.bias_a), project(weights.weight_b, weights.bias_b))
    return z.to(torch.promote_types(z.dtype, torch.float32))


def pool_moments(x: Tensor, weights: Weights) -> Tensor:
    dtype = torch.float64 if products_are_rounded(x) else precise(x.dtype)
    a, b = weights.weight_a.flatten(1).to(dtype), weights.weight_b.flatten(1).to(dtype)
    width, channels = hint(a.shape[0]), hint(a.shape[1])
    pixels = x.flatten(2).to(dtype)
    shift = pixels.detach().mean(2)
    centred = pixels - shift[:, :, None]
    drift = centred.mean(2)  # What rounding left out of the mean.
    covariance = centred @ centred.mT / pixels.shape[2] - drift[:, :, None] * drift[:, None, :]
    # Both orders take the same multiply-adds. Their element-wise work is width × channels × (channels or batch).
    if width * channels * channels <= K_LIMIT and channels <= hint(x.shape[0]):
        second = F.linear(covariance.flatten(1), (a[:, :, None] * b[:, None, :]).flatten(1))
    else:
        second = (F.linear(covariance, b) * a.T).sum(1)
    # Filters may cancel a large mean, so these small products are in fp64, where the device is known to have it.
    wide = torch.float64 if (x.is_cpu or x.is_cuda) and not torch.compiler.is_exporting() else dtype
    mean = shift.to(wide) + drift
    u = F.linear(mean, a.to(wide), None if weights.bias_a is None else weights.bias_a.to(wide))
    v = F.linear(mean, b.to(wide), None if weights.bias_b is None else weights.bias_b.to(wide))
    return (second + (u * v).to(dtype)).to(precise(x.dtype))


def pool(x: Tensor, weights: Weights, form: Form) -> Tensor:
    return pool_moments(x, weights) if form == "moments" else pool_streamed(x, weights)


def scale(x: Tensor, logits: Tensor) -> Tensor:
    return x * per_channel((1 + torch.sigmoid(logits)).to(x.dtype), x)
