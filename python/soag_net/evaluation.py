"""Scores a network: after each epoch, and for `soag eval`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from . import checkpoints
from .classifier import restore
from .data import Split, load_test
from .errors import SoagError, note
from .machine import Machine, without_tf32
from .plots import plot_confusion
from .preparation import Preparation, normalise
from .runs import write_atomically

CLASSES_DRAWN = 100


@torch.no_grad()
@without_tf32()
def guess(network: nn.Module, preparation: Preparation, split: Split) -> Tensor:
    """Each image's likeliest label. In fp32, so that a figure does not depend on the machine's bf16."""
    network.eval()
    device = next(network.parameters()).device
    affine, batches = preparation.affine(device), split.in_order(preparation.scoring_batch)
    return torch.cat([network(normalise(images.to(device), *affine)).argmax(1) for images in batches]).cpu()


def _confusion(labels: np.ndarray, guesses: np.ndarray, classes: Sequence[str]) -> bytes:
    """Of the classes that occur. Where they are too many to read, of those in the most mistakes."""
    wrong = labels != guesses
    mistakes = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(classes))
    present = np.union1d(labels, guesses)
    drawn = np.sort(present[np.argsort(-mistakes[present], kind="stable")[:CLASSES_DRAWN]])
    inside = np.isin(labels, drawn) & np.isin(guesses, drawn)
    counts = np.zeros((len(drawn), len(drawn)), int)
    np.add.at(counts, (drawn.searchsorted(labels[inside]), drawn.searchsorted(guesses[inside])), 1)
    title = f"{100 * np.mean(~wrong):.2f}% of {len(labels):,} images"
    title += f": the {len(drawn)} most confused classes" * (len(drawn) < len(present))
    totals = np.bincount(labels, minlength=len(classes))[drawn]
    return plot_confusion(counts, totals, [classes[label] for label in drawn], title)


def _print_by_class(labels: np.ndarray, right: np.ndarray, classes: Sequence[str]) -> None:
    totals, correct = np.bincount(labels), np.bincount(labels, right).astype(int)
    print(f"\n{'accuracy':>8}  {'images':>7}  class")
    for label in np.flatnonzero(totals).tolist():
        print(f"{correct[label] / totals[label]:8.2%}  {totals[label]:7,}  {classes[label]}")


def _beside(path: Path) -> Path:
    """Where a checkpoint's confusion matrix goes. The weights that we ship are in no folder of the user's."""
    if path.resolve().parent.parent == checkpoints.BUNDLED.resolve():
        return Path(f"{path.parent.name}-confusion.png")
    return path.with_name("confusion.png" if path.name == checkpoints.CHECKPOINT else f"{path.stem}-confusion.png")


def evaluate(run: Path, data: str, confusion: Path | None, machine: Machine) -> None:
    checkpoint = checkpoints.read(run)
    split, trained, is_test_split = load_test(data, checkpoint, machine)
    # A published test split is scored whole, as it was in training, although CIFAR's has a few copies.
    left_out = 0 if is_test_split and checkpoint["has_test"] else int(trained.sum())
    if trained.all():
        raise SoagError(f"the run was trained on every image in {data}, so none is left to score it on")
    if left_out:
        split, trained = split.select(~trained), trained[~trained]
    model, settings = restore(checkpoint, machine.device), checkpoint["settings"]
    labels, guesses = split.labels.numpy(), guess(model.network, model.preparation, split).numpy()
    right = labels == guesses
    print(
        f"{right.mean():.2%} top-1 accuracy: {right.sum():,} of {len(right):,} images, "
        f"with {settings['model']} after epoch {len(checkpoint['metrics'])} of {settings['epochs']}"
    )
    if left_out:
        print(f"Left out {left_out:,} images that it was trained on.")
    if trained.any():
        print(
            f"{trained.sum():,} of them are copies of training images. The others score {right[~trained].mean():.2%}."
        )
    _print_by_class(labels, right, model.classes)
    path = confusion or _beside(checkpoints.locate(run))
    try:
        write_atomically(path, _confusion(labels, guesses, model.classes))
    except SoagError as error:
        if confusion:
            raise
        note(f"No confusion matrix, as soag {error} Name another file with --confusion.")
    else:
        print(f"\nThe confusion matrix is in {path}")
