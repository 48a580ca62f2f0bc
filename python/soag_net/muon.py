"""Muon (Jordan et al., 2024), for convolutions."""

from collections import defaultdict

import torch
from torch import Tensor

from .networks import ResNet

# Muon's updates have singular values near 1, so it takes a tenth of SGD's rate. Its decay then shrinks a weight by as
# much in a step as SGD's does at a momentum of 0.9.
RATE, DECAY, MOMENTUM = 0.1, 100, 0.9
QUINTIC, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """Moves the singular values of each of a stack of matrices towards 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    linear, cubic, quintic = QUINTIC
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class FilterMuon(torch.optim.Optimizer):
    """The steps of `torch.optim.Muon`, on views of the stages' and the head's channels-last filters, one to a row.

    torch's class always iterates in bf16, which takes a third of a training step on a CPU without those instructions.
    This one iterates in `dtype`, on all the matrices of one shape at a time.
    """

    def __init__(self, model: ResNet, weight_decay: float, dtype: torch.dtype) -> None:
        weights = [*model.stages.parameters(), *(model.head.parameters() if model.head else ())]
        self.filters, self.dtype = [weight for weight in weights if weight.dim() == 4], dtype
        matrices = [weight.detach().permute(0, 2, 3, 1).view(len(weight), -1) for weight in self.filters]
        super().__init__(matrices, {"weight_decay": DECAY * weight_decay})
        for matrix in matrices:
            self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)

    def step_at(self, lr: float) -> None:
        """Takes a step for SGD's rate `lr`, and clears the filters' gradients."""
        (group,), rate = self.param_groups, RATE * lr
        by_shape: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight, matrix in zip(self.filters, group["params"], strict=True):
            assert weight.grad is not None
            gradient, weight.grad = weight.grad.permute(0, 2, 3, 1).reshape(matrix.shape), None
            momentum = self.state[matrix]["momentum_buffer"].lerp_(gradient, 1 - MOMENTUM)
            by_shape[matrix.shape][matrix] = gradient.lerp_(momentum, MOMENTUM)
        for (rows, columns), directions in by_shape.items():
            steps = orthogonalised(torch.stack([*directions.values()]).to(self.dtype)).float()
            for matrix, step in zip(directions, steps.mul_(rate * max(1, rows / columns) ** 0.5), strict=True):
                matrix.mul_(1 - rate * group["weight_decay"]).sub_(step)
