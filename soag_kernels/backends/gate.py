"""The gate in torch's operators, in both directions. It computes in the type of `z`, whatever its parameters'."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..operands import Gate, Rule, Running, Tensors

aten = torch.ops.aten


def cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return tensors._make([each if each is None or each.dtype == dtype else each.to(dtype) for each in tensors])


def shaped_like(grads: Tensors, parameters: Tensors) -> Tensors:
    """Gradients with their parameters' types, shapes and strides, and None where there is no parameter."""

    def fitted(grad: Tensor, parameter: Tensor) -> Tensor:
        if grad.dtype != parameter.dtype:
            grad = grad.to(parameter.dtype)
        strides = parameter.stride()
        return grad if grad.stride() == strides else grad.contiguous().as_strided(parameter.shape, strides)

    return grads._make([None if p is None else fitted(g, p) for g, p in zip(grads, parameters, strict=True)])


def normalise(rule: Rule, z: Tensor, gate: Gate, running: Running, momentum: float) -> tuple[Tensor, ...]:
    """The norm's output, its mean and its reciprocal deviation."""
    if rule.norm == "layer":
        return torch.native_layer_norm(z, z.shape[1:], gate.norm_weight, gate.norm_bias, rule.eps)
    training, moved = rule.norm == "batch", cast(running._replace(count=None), z.dtype)[:2]
    found = torch.native_batch_norm(z, gate.norm_weight, gate.norm_bias, *moved, training, momentum, rule.eps)
    if training:
        for buffer, value in zip(running[:2], moved, strict=True):
            if buffer is not None and value is not None and value is not buffer:
                buffer.data.copy_(value)  # As in torch's kernel, the buffer's version stays as it is.
        if running.count is not None:
            running.count.add_(1)
    return found


def forward(rule: Rule, z: Tensor, gate: Gate, running: Running, momentum: float) -> tuple[Tensor, tuple[Tensor, ...]]:
    """`factor`, and what `backward` needs. Autograd can differentiate this too."""
    gate, normed, for_norm = cast(gate, z.dtype), z, []
    if rule.norm != "none":
        normed, *statistics = normalise(rule, z, gate, running, momentum)
        for_norm = [z, *statistics]
    before = F.linear(normed, gate.weight1, gate.bias1)
    hidden = before.relu() if rule.activation == "relu" else F.silu(before)
    sigmoid = F.linear(hidden, gate.weight2, gate.bias2).sigmoid()
    factor = torch.add(rule.low, sigmoid, alpha=rule.high - rule.low)
    return factor, (normed, before, sigmoid, *for_norm)


def backward(
    rule: Rule, parameters: Gate, running: Running, kept: tuple[Tensor, ...], dfactor: Tensor, need_gate: bool
) -> tuple[Tensor, Gate | None]:
    gate, (normed, before, sigmoid, *for_norm) = cast(parameters, dfactor.dtype), kept
    dlogits = aten.sigmoid_backward.default(dfactor * (rule.high - rule.low), sigmoid)
    dhidden, relu = dlogits @ gate.weight2, rule.activation == "relu"
    dbefore = (
        aten.threshold_backward.default(dhidden, before, 0) if relu else aten.silu_backward.default(dhidden, before)
    )
    dz, dnorm = dbefore @ gate.weight1, [None, None]
    wanted = [True, need_gate and gate.norm_weight is not None, need_gate and gate.norm_bias is not None]
    if rule.norm == "layer":
        z, *statistics = for_norm
        dz, *dnorm = aten.native_layer_norm_backward.default(dz, z, z.shape[1:], *statistics, *gate[:2], wanted)
    elif rule.norm != "none":
        (z, *statistics), stored = for_norm, cast(running, dz.dtype)[:2]
        dz, *dnorm = aten.native_batch_norm_backward.default(
            dz, z, gate.norm_weight, *stored, *statistics, rule.norm == "batch", rule.eps, wanted
        )
    if not need_gate:
        return dz, None
    hidden = before.relu() if relu else F.silu(before)
    grads = Gate(dnorm[0], dnorm[1], dbefore.T @ normed, dbefore.sum(0), dlogits.T @ hidden, dlogits.sum(0))
    return dz, shaped_like(grads, parameters)
