"""The network, its optimiser and its schedule: what one training step does."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from soag_kernels import FusedSoAG, SoAG

from .machine import Machine
from .muon import FilterMuon
from .networks import ResNet, classifier_of
from .settings import Settings

WARM_UP = 0.2
FASTEST_CLIMB = 100  # Steps from 0 to the full rate. Reached in 5 steps, it left a SoAG network near chance.
CLASSIFIER_BOOST, GATE_BOOST = 10, 1  # Their rates over the pretrained weights' rate.
PAPER_EPOCHS, PAPER_DROP_EVERY = 250, 80


def learning_rate(settings: Settings, step: int, steps: int, batch: int) -> float:
    """The rate at `step` of a whole run's `steps`. The paper's drops keep their places in a run of any length."""
    peak = settings.lr * batch / settings.batch_size
    if settings.schedule == "steps":
        return peak * 0.1 ** (step * PAPER_EPOCHS // (steps * PAPER_DROP_EVERY))
    progress = (step + 0.5) / steps
    cycle = peak * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
    return cycle if settings.optimizer == "adamw" else min(cycle, settings.lr * (step + 1) / FASTEST_CLIMB)


def _optimizer(model: nn.Module, settings: Settings, others: Sequence[Tensor]) -> torch.optim.Optimizer:
    """For every parameter but `others`."""
    gate = [p for module in model.modules() if isinstance(module, SoAG | FusedSoAG) for p in module.parameters()]
    apart = {*gate, *others}
    backbone = [p for p in model.parameters() if p not in apart]
    gate_decay = settings.weight_decay if settings.gate_weight_decay is None else settings.gate_weight_decay
    if settings.optimizer != "adamw":
        groups = [
            {"params": backbone, "weight_decay": settings.weight_decay},
            {"params": gate, "weight_decay": gate_decay},
        ]
        return torch.optim.SGD(groups, momentum=0.9, nesterov=settings.nesterov, fused=True)
    classifier = list(classifier_of(model).parameters())
    parts = [
        ([p for p in backbone if p not in set(classifier)], settings.weight_decay, 1),
        (gate, gate_decay, GATE_BOOST),
        (classifier, settings.weight_decay, CLASSIFIER_BOOST),
    ]
    groups = [
        {"params": [p for p in params if (p.dim() > 1) == decays], "weight_decay": decay * decays, "boost": boost}
        for params, decay, boost in parts
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, fused=True)


class Trainer:
    def __init__(self, settings: Settings, num_classes: int, machine: Machine, *, pretrained: bool = False) -> None:
        self.settings, self.device = settings, machine.device
        torch.manual_seed(settings.seed)
        self.model = settings.build(num_classes, pretrained=pretrained)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.muon = None
        if settings.optimizer == "muon":
            assert isinstance(self.model, ResNet)
            dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
            self.muon = FilterMuon(self.model, settings.weight_decay, dtype)
        self.optimizer = _optimizer(self.model, settings, self.muon.filters if self.muon else [])
        network = DistributedDataParallel(self.model) if machine.processes > 1 else self.model
        self.forward = torch.compile(network) if machine.compile else network

    def step(self, x: Tensor, labels: Tensor, lr: float) -> Tensor:
        """Returns the loss without waiting for the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("boost", 1)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.precision == "bf16"):
            loss = nn.functional.cross_entropy(self.forward(x), labels, label_smoothing=self.settings.label_smoothing)
        loss.backward()
        self.optimizer.step()
        if self.muon:
            self.muon.step_at(lr)
        self.optimizer.zero_grad()
        return loss.detach()
