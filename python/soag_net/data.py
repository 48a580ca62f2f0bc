"""Turns `--data` into labelled images: a named set or a folder, split for training and scoring."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .checkpoints import Checkpoint
from .errors import SoagError, note, some
from .folders import LAYOUT, list_folder
from .holdout import hold_out, separate_copies
from .images import Source, read_and_identify, read_image, short_hash
from .machine import Machine
from .named_sets import NAMED_SETS, list_named
from .preparation import Preparation
from .reading import Streamed, read_each, with_grey_range
from .settings import Settings

MEMORY_SHARE = 0.3  # A larger set is streamed. Splitting one copies it, and the steps need room too.
NEARLY_BLACK = 16

Listing = Sequence[tuple[str, Source]]  # Class name and image, not yet decoded.


@dataclass(frozen=True)
class Split:
    images: Tensor | Streamed  # [images, size, size, 3] bytes
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device) if isinstance(self.images, Tensor) else self.images, self.labels.to(device))

    def select(self, chosen: np.ndarray) -> "Split":
        mask = torch.from_numpy(chosen)
        if isinstance(self.images, Tensor):
            return Split(self.images[mask], self.labels[mask])
        return Split(replace(self.images, sources=list(compress(self.images.sources, chosen))), self.labels[mask])

    def in_order(self, batch: int) -> Iterator[Tensor]:
        if isinstance(self.images, Tensor):
            return iter(self.images.split(batch))
        starts = range(0, len(self), batch)
        return self.images.batches((np.arange(start, min(start + batch, len(self))), None) for start in starts)


@dataclass(frozen=True)
class Data:
    classes: list[str]
    preparation: Preparation
    train: Split
    test: Split
    has_test: bool  # Whether the data came with a test split.
    held_out: bool  # Whether `test` was taken from the training images.
    trained_on: np.ndarray  # The ids of the training images, and of `seen_before`.
    seen_before: np.ndarray  # The ids of the images behind the weights that the run starts from.
    fingerprint: str


def require_data(data: str) -> None:
    if data not in NAMED_SETS and not Path(data).is_dir():
        raise SoagError(f"--data {data} is neither a folder nor one of {', '.join(NAMED_SETS)}")


def _list(data: str, root: Path, train_splits: Sequence[str], classes: Sequence[str]) -> tuple[Listing, Listing]:
    require_data(data)
    if data not in NAMED_SETS:
        return list_folder(Path(data), classes)
    return [item for split in train_splits for item in list_named(data, split, root)], list_named(data, "test", root)


def _labels(listing: Listing, classes: Sequence[str]) -> Tensor:
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := sorted({name for name, _ in listing} - labels.keys()):
        raise SoagError(f"these classes are not among the training classes: {some(unknown)}")
    return torch.tensor([labels[name] for name, _ in listing])


class Scan:
    """One pass over listings, which finds broken files, identifies every image, and keeps the pixels if they fit."""

    def __init__(
        self, listings: Sequence[Listing], classes: Sequence[str], preparation: Preparation, machine: Machine
    ) -> None:
        labels = [_labels(listing, classes) for listing in listings]
        self.sources = [source for listing in listings for _, source in listing]
        shape = (len(self.sources), preparation.size, preparation.size, 3)
        keep = not preparation.crop_mode and np.prod(shape) <= MEMORY_SHARE * machine.free_memory()
        pixels = np.empty(shape if keep else 0, np.uint8)
        ids: list[int] = []
        self.brightest, digest = 0, hashlib.sha256(ascii(list(classes)).encode())
        for listing, own_labels in zip(listings, labels, strict=True):
            read = partial(read_and_identify, preparation=preparation)
            for image, id_ in read_each(read, [source for _, source in listing]):
                if keep:
                    pixels[len(ids)] = image
                if self.brightest < NEARLY_BLACK:
                    self.brightest = max(self.brightest, int(image.max()))
                ids.append(id_)
                digest.update(image.tobytes())
            digest.update(own_labels.numpy().data)
        images = torch.from_numpy(pixels) if keep else Streamed(self.sources, preparation, machine.workers)
        self.all = Split(images, torch.cat(labels))
        self.ids, self.fingerprint = np.array(ids), digest.hexdigest()[:16]

    def trained_ids(self, checkpoint: Checkpoint) -> np.ndarray:
        """The ids of a run's training images. Format 1 hashed names too, so its are found among these files."""
        stored = checkpoint["trained_on"].numpy()
        if checkpoint["format_version"] > 1 or not len(stored):
            return stored
        preparation = Preparation(**checkpoint["preparation"])

        def by_name(source: Source) -> int:
            name = os.path.basename(source) if isinstance(source, str) else ""
            return short_hash(os.fsencode(name) + read_image(source, preparation).tobytes())

        hashes = list(read_each(by_name, self.sources))
        if missing := int((~np.isin(stored, hashes)).sum()):
            note(
                f"This run has format 1, which knows its training images by name, and {missing:,} of them are not "
                "here. If they were only renamed, the score includes them."
            )
        return self.ids[np.isin(hashes, stored)]


def load_data(
    data: str,
    settings: Settings,
    machine: Machine,
    *,
    resumed: Checkpoint | None = None,
    init: Checkpoint | None = None,
) -> Data:
    """What a run trains and is scored on, on the CPU. A `resumed` run keeps its split and its scale."""
    as_format_1 = resumed is not None and resumed["resume"]["began_in_format"] == 1
    known = resumed["classes"] if resumed and as_format_1 else []
    train, test = _list(data, machine.data_dir, ["train", "extra"] if settings.svhn_extra else ["train"], known)
    classes = sorted({name for name, _ in train})
    if len(classes) < 2:
        raise SoagError(f"training needs 2 classes or more, and {data} has {classes or 'none'}; {LAYOUT}")
    has_test, held_out = bool(test), bool(settings.holdout or not test)
    if held_out:
        held = hold_out(_labels(train, classes).tolist(), settings.holdout)
        train, test = list(compress(train, ~held)), list(compress(train, held))

    earlier = resumed or init
    preparation = Preparation(**earlier["preparation"]) if earlier else settings.preparation()
    if not resumed:
        fresh = replace(preparation, size=settings.image_size, grey_range=None)
        preparation = with_grey_range(fresh, [source for _, source in (*train, *test)])
    scan = Scan([train, test], classes, preparation, machine)
    if scan.brightest < NEARLY_BLACK and not resumed:
        raise SoagError(
            f"every image in {data} is nearly black, with values up to {scan.brightest} of 255. Pillow reads only the "
            "top 8 bits of 16-bit colour: save such files with 8 bits, or in grey"
        )

    seen = np.empty(0, np.int64)
    if earlier:
        seen = resumed["resume"]["seen_before"].numpy() if resumed else scan.trained_ids(earlier)
    scored = np.arange(len(scan.ids)) >= len(train)
    trained = ~scored
    if held_out and not as_format_1:
        trained, scored = separate_copies(scan.all.labels.numpy(), scan.ids, scored, settings.holdout, seen)
    trained_on = np.union1d(scan.ids[trained], seen)
    if copies := int(np.isin(scan.ids[scored], trained_on).sum()):
        note(
            f"{copies:,} of the {scored.sum():,} scored images are copies of training images, which flatters the score."
        )
    splits = scan.all.select(trained), scan.all.select(scored)
    return Data(classes, preparation, *splits, has_test, held_out, trained_on, seen, scan.fingerprint)


def load_test(data: str, checkpoint: Checkpoint, machine: Machine) -> tuple[Split, np.ndarray, bool]:
    """The test split or else the class folders, which of their images the run trained on, and whether it is a split."""
    train, test = _list(data, machine.data_dir, [], checkpoint["classes"])
    preparation = with_grey_range(Preparation(**checkpoint["preparation"]), [source for _, source in test or train])
    scan = Scan([test or train], checkpoint["classes"], preparation, machine)
    return scan.all, np.isin(scan.ids, scan.trained_ids(checkpoint)), bool(test)
