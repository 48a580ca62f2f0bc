"""Applies a trained network: `soag eval` and `soag predict`."""

from pathlib import Path

import torch
from torch import Tensor, nn

from . import runs
from .batches import normalise
from .data import Split, load_test
from .errors import SoagError
from .images import read_image
from .machine import Machine
from .settings import Settings

BATCH_PIXELS = 128 * 32 * 32


@torch.no_grad()
def logits(model: nn.Module, images: Tensor) -> Tensor:
    """In fp32, whatever the training used, so that a figure does not depend on the machine's bf16."""
    model.eval()
    return model(normalise(images.to(next(model.parameters()).device)))


def count_correct(model: nn.Module, split: Split) -> int:
    batch = max(BATCH_PIXELS // split.images.shape[1] ** 2, 1)
    guesses = torch.cat([logits(model, images).argmax(1) for images in split.images.split(batch)])
    return int((guesses.cpu() == split.labels.cpu()).sum())


def restore(checkpoint: runs.Checkpoint, device: torch.device) -> nn.Module:
    model = Settings(**checkpoint["settings"]).build(len(checkpoint["classes"]))
    model.load_state_dict(checkpoint["model"])
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def evaluate(folder: Path, data: str, machine: Machine) -> None:
    checkpoint = runs.load(folder)
    settings = Settings(**checkpoint["settings"])
    split, left_out = load_test(data, checkpoint["classes"], settings.image_size, checkpoint["trained_on"], machine)
    correct = count_correct(restore(checkpoint, machine.device), split)
    print(
        f"{100 * correct / len(split):.2f}% top-1 accuracy: {correct:,} of {len(split):,} images, "
        f"with {settings.model} after epoch {len(checkpoint['metrics'])} of {settings.epochs}"
    )
    if left_out:
        print(f"Left out {left_out:,} images that it was trained on.")


def predict(folder: Path, paths: list[str], top: int, machine: Machine) -> None:
    """Prints a line for each image. One that cannot be read does not stop the others."""
    checkpoint = runs.load(folder)
    model, classes, problems = restore(checkpoint, machine.device), checkpoint["classes"], []
    for path in paths:
        try:
            image = torch.from_numpy(read_image(path, checkpoint["settings"]["image_size"]))
        except SoagError as error:
            problems.append(str(error))
            continue
        chances, labels = logits(model, image[None])[0].softmax(0).topk(min(top, len(classes)))
        guesses = (f"{classes[label]} {chance:.1%}" for chance, label in zip(chances.tolist(), labels, strict=True))
        print(f"{path}: {', '.join(guesses)}")
    if problems:
        raise SoagError("\n".join(problems))
