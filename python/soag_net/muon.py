"""Muon (Jordan et al., 2024), for convolutions."""

from itertools import groupby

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
        matrices, gradients = group["params"], []
        for weight, matrix in zip(self.filters, matrices, strict=True):
            assert weight.grad is not None
            gradients.append(weight.grad.permute(0, 2, 3, 1).reshape(matrix.shape))
            weight.grad = None
        momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)
        torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
        pairs = sorted(zip(matrices, gradients, strict=True), key=lambda pair: pair[0].shape)
        for (rows, columns), alike in groupby(pairs, lambda pair: pair[0].shape):
            moved, directions = zip(*alike, strict=True)
            steps = orthogonalised(torch.stack(directions).to(self.dtype)).float().contiguous()
            torch._foreach_sub_(moved, steps.mul_(rate * max(1, rows / columns) ** 0.5).unbind())
