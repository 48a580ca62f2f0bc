"""Things that people do to a layer which send the fused one to plain PyTorch. Both layers are given the same job."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, func, nn
from torch.autograd import forward_ad, grad

from soag_kernels.testing import results

Job = Callable[[], Sequence[Tensor]]


class Subclass(Tensor):
    pass


def backward(layer: nn.Module, x: Tensor, dy: Tensor) -> Job:
    return lambda: list(results(layer, x, dy).values())


def hooked(layer: Any, x: Tensor, dy: Tensor) -> Job:
    layer.proj_a.register_forward_hook(lambda *_: None)
    return backward(layer, x, dy)


def replaced(layer: Any, x: Tensor, dy: Tensor) -> Job:
    layer.proj_a = nn.Sequential(layer.proj_a)
    return backward(layer, x, dy)


def func_grad(layer: nn.Module, x: Tensor, dy: Tensor) -> Job:
    parameters = {name: parameter.detach() for name, parameter in layer.named_parameters()}
    gradient = func.grad(lambda values: (func.functional_call(layer, values, x) * dy).sum())
    return lambda: list(gradient(parameters).values())


def jacrev(layer: nn.Module, x: Tensor, dy: Tensor) -> Job:
    jacobian = func.jacrev(lambda image: (layer(image) * dy).sum((0, 2, 3))[:3])
    return lambda: [jacobian(x)]


def dual(layer: nn.Module, x: Tensor, dy: Tensor) -> Job:
    def job() -> Sequence[Any]:
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, dy)))

    return job


def penalty(layer: Any, x: Tensor, dy: Tensor) -> Job:
    def job() -> Sequence[Tensor]:
        (dx,) = grad(layer(x.requires_grad_()), x, dy, create_graph=True)
        return grad(dx.square().sum(), list(layer.parameters()))

    return job


def batched(layer: nn.Module, x: Tensor, dy: Tensor) -> Job:
    upstream = torch.stack((dy, dy.flip(0)))
    return lambda: grad(layer(x.requires_grad_()), [x, *layer.parameters()], upstream, is_grads_batched=True)


ROUTES: dict[str, Callable[[nn.Module, Tensor, Tensor], Job]] = {
    "hooked projection": hooked,
    "replaced projection": replaced,
    "tensor subclass": lambda layer, x, dy: backward(layer, x.as_subclass(Subclass), dy),
    "torch.fx": lambda layer, x, dy: backward(torch.fx.symbolic_trace(layer), x, dy),
    "func.grad": func_grad,
    "func.vmap": lambda layer, x, dy: lambda: [func.vmap(layer)(x[:, None])],
    "func.jacrev": jacrev,
    "func.jvp": lambda layer, x, dy: lambda: func.jvp(layer, (x,), (dy,)),
    "dual tensors": dual,
    "second derivative": penalty,
    "batched gradients": batched,
}
