"""The network, its optimiser and its schedule: what one training step does."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .machine import Machine
from .muon import FilterMuon
from .settings import Settings

WARM_UP = 0.2
FASTEST_CLIMB = 100  # Steps from 0 to the full rate. Reached in 5 steps, it left a SoAG network near chance.
PAPER_EPOCHS, PAPER_DROP_EVERY = 250, 80


def learning_rate(settings: Settings, step: int, steps: int, batch: int) -> float:
    """The rate at `step` of a whole run's `steps`. The paper's drops keep their places in a run of any length."""
    peak = settings.lr * batch / settings.batch_size
    if settings.schedule == "steps":
        return peak * 0.1 ** (step * PAPER_EPOCHS // (steps * PAPER_DROP_EVERY))
    progress = (step + 0.5) / steps
    cycle = peak * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))
    return min(cycle, settings.lr * (step + 1) / FASTEST_CLIMB)


def step_memory(settings: Settings, batch: int) -> int:
    """Bytes that a step keeps, at least: four maps a block, of 16 + 32 / 4 + 64 / 16 values for each input pixel."""
    blocks = (int(settings.model.rpartition("resnet")[2]) - 2) // 6
    return batch * settings.image_size**2 * 28 * 4 * blocks * (2 if settings.precision == "bf16" else 4)


class Trainer:
    def __init__(self, settings: Settings, num_classes: int, machine: Machine) -> None:
        self.settings, self.device = settings, machine.device
        torch.manual_seed(settings.seed)
        self.model = settings.build(num_classes)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        gate = list(self.model.attention.parameters())
        backbone = [p for name, p in self.model.named_parameters() if not name.startswith("attention.")]
        self.muon = FilterMuon(self.model.stages, settings.weight_decay) if settings.optimizer == "muon" else None
        if self.muon:
            backbone = [p for p in backbone if not any(p is each for each in self.muon.filters)]
        gate_decay = settings.weight_decay if settings.gate_weight_decay is None else settings.gate_weight_decay
        self.optimizer = torch.optim.SGD(
            [{"params": backbone, "weight_decay": settings.weight_decay}, {"params": gate, "weight_decay": gate_decay}],
            momentum=0.9,
            nesterov=settings.nesterov,
            fused=True,
        )
        network = DistributedDataParallel(self.model) if machine.processes > 1 else self.model
        self.forward = torch.compile(network) if machine.compile else network

    def step(self, x: Tensor, labels: Tensor, lr: float) -> Tensor:
        """Returns the loss without waiting for the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.precision == "bf16"):
            loss = nn.functional.cross_entropy(self.forward(x), labels, label_smoothing=self.settings.label_smoothing)
        loss.backward()
        self.optimizer.step()
        if self.muon:
            self.muon.step_at(lr)
        self.optimizer.zero_grad()
        return loss.detach()
