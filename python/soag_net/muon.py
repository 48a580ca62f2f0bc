"""torch's Muon optimiser, for convolutions."""

import torch

from .networks import ResNet

# Muon's updates have singular values near 1, so it takes a tenth of SGD's rate. Its decay then shrinks a weight by as
# much in a step as SGD's does at a momentum of 0.9.
RATE, DECAY = 0.1, 100


class FilterMuon(torch.optim.Muon):
    """Muon takes only matrices, so it steps views of the stages' and the head's channels-last filters, one to a row."""

    def __init__(self, model: ResNet, weight_decay: float) -> None:
        weights = [*model.stages.parameters(), *(model.head.parameters() if model.head else ())]
        self.filters = [weight for weight in weights if weight.dim() == 4]
        matrices = [weight.detach().permute(0, 2, 3, 1).view(len(weight), -1) for weight in self.filters]
        super().__init__(matrices, weight_decay=DECAY * weight_decay, momentum=0.9)

    def step_at(self, lr: float) -> None:
        """Takes a step for SGD's rate `lr`, and clears the filters' gradients."""
        (group,) = self.param_groups
        group["lr"] = RATE * lr
        for weight, matrix in zip(self.filters, group["params"], strict=True):
            assert weight.grad is not None
            matrix.grad, weight.grad = weight.grad.permute(0, 2, 3, 1).reshape(matrix.shape), None
        self.step()
