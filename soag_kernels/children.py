"""Reads a layer's children, where calling them would run torch's own code and nothing else."""

from typing import Any

from torch import nn

from .norm import AnyBatchNorm1d
from .operands import Gate, Rule, Running, StockGate, Weights, make
from .torch_internals import stock_children

PROJECTIONS, CHILDREN = ("proj_a", "proj_b"), ("proj_a", "proj_b", "norm", "fc1", "act", "fc2")
NO_STATISTICS = Running()


def read(layer: Any, gated: bool) -> tuple[Weights | None, StockGate | None]:
    """The projections' weights and, if `gated`, the gate's. Either is None if its modules must be called."""
    (a, of_a), (b, of_b), *rest = stock_children(layer, CHILDREN if gated else PROJECTIONS)
    for each, tensors in ((a, of_a), (b, of_b)):
        if type(each) is not nn.Conv2d or "weight" not in tensors or "bias" not in tensors:
            return None, None
        if not (each.kernel_size == each.stride == (1, 1) and each.padding == (0, 0) and each.groups == 1):
            return None, None
    weights = make(Weights, (of_a["weight"], of_b["weight"], of_a["bias"], of_b["bias"]))
    if not gated:
        return weights, None

    (norm, of_norm), (fc1, of_fc1), (act, _), (fc2, of_fc2) = rest
    kind, activation = type(norm), "relu" if type(act) is nn.ReLU else "silu" if type(act) is nn.SiLU else None
    if norm is None or not activation or type(fc1) is not nn.Linear or type(fc2) is not nn.Linear:
        return weights, None
    running, momentum, least = NO_STATISTICS, 0.0, norm.min_batch if kind is AnyBatchNorm1d else 2
    if kind is nn.Identity:
        name, eps = "none", 0.0
    elif kind is nn.LayerNorm and norm.normalized_shape == (fc1.in_features,) and norm.eps > 0:
        name, eps = "layer", norm.eps
    elif (kind is nn.BatchNorm1d or kind is AnyBatchNorm1d) and norm.eps > 0:
        mean, variance = of_norm.get("running_mean"), of_norm.get("running_var")
        name, eps = "batch" if norm.training or mean is None else "running", norm.eps
        if (mean is None) != (variance is None):
            return weights, None
        if name == "running":
            running = make(Running, (mean, variance, None))
        elif norm.training and norm.track_running_stats:
            running, momentum = make(Running, (mean, variance, of_norm.get("num_batches_tracked"))), norm.momentum
    else:
        return weights, None
    linear = of_fc1.get("weight"), of_fc1.get("bias"), of_fc2.get("weight"), of_fc2.get("bias")
    gate = make(Gate, (of_norm.get("weight"), of_norm.get("bias"), *linear))
    return weights, make(StockGate, (gate, running, make(Rule, (name, eps, activation, *layer.gain)), momentum, least))
