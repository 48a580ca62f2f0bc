"""Holds a result to the accuracy contract. The tests, the benchmarks and `python -m soag_kernels` all use this."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from .head import SecondOrderPool
from .surgery import unfuse

LIMITS = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def relative_error(got: Tensor, want: Tensor) -> float:
    """‖got − want‖ / ‖want‖, which is 0 for equal tensors, and NaN if either is not finite."""
    want = want.detach().double()
    difference = (got.detach().to(want) - want).norm()
    return 0.0 if difference == 0 else (difference / want.norm()).item()


def reference_of(model: nn.Module, dtype: torch.dtype | None = torch.float64) -> nn.Module:
    """A copy of a layer or a model that runs the reference, in float64 by default."""
    model = unfuse(copy.deepcopy(model)).to(dtype=dtype)
    for module in model.modules():
        if type(module) is SecondOrderPool:  # It has no reference class to turn into.
            module.forward = module._as_drawn  # type: ignore[method-assign]
    return model


def results(
    model: nn.Module, x: Tensor, dy: Tensor, call: Callable[[Tensor], Tensor] | None = None
) -> dict[str, Tensor]:
    """The output of `call`, or else of `model`, and the gradients of `x` and of each trainable parameter."""
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    inputs = {"x": x} | {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    grads = torch.autograd.grad(y, list(inputs.values()), dy.to(y.dtype))
    return {"y": y.detach()} | {f"d{name}": grad for name, grad in zip(inputs, grads, strict=True)}


def errors(got: Mapping[str, Tensor], want: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: relative_error(got[name], want[name]) for name in want}


def assert_accurate(
    got: Mapping[str, Tensor],
    want: Mapping[str, Tensor],
    dtype: torch.dtype,
    plain: Callable[[], Mapping[str, Tensor]] | None = None,
) -> None:
    """Each error is within the type's limit, or else within twice that of `plain()`, PyTorch's own in that type."""
    missed = {name: error for name, error in errors(got, want).items() if not error <= LIMITS[dtype]}
    if missed and plain is not None:
        allowed = errors(plain(), want)
        missed = {name: error for name, error in missed.items() if not error <= 2 * allowed[name]}
    if missed:
        raise AssertionError(f"relative errors above {LIMITS[dtype]:g} in {dtype}: {missed}")
