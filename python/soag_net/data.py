"""Turns `--data` into labelled images in memory: a named set or a folder, split for training and scoring."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from .errors import SoagError
from .folders import LAYOUT, list_folder
from .images import Source, read_images
from .machine import Machine
from .settings import Settings

NAMED_SETS = ("cifar10", "cifar100", "svhn")
HELD_OUT_SHARE = 0.1

Listing = Sequence[tuple[str, Source]]  # Class name and image, not yet decoded.


@dataclass(frozen=True)
class Split:
    images: Tensor  # [images, size, size, 3] bytes
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def to(self, device: torch.device) -> "Split":
        return Split(self.images.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Data:
    classes: list[str]
    train: Split
    test: Split
    held_out: bool  # Whether `test` was taken from the training images.
    trained_on: Tensor  # Where there is no test folder, the training images' ids, which `soag eval` leaves out.
    fingerprint: str


def _named_split(name: str, split: str, root: Path) -> Listing:
    from torchvision import datasets  # Slow to import, and folders do without it.

    if name == "svhn":
        loader, which, url = datasets.SVHN, split, datasets.SVHN.split_list[split][0]
    else:
        loader = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        which, url = split == "train", loader.url  # type: ignore[assignment]
    try:
        try:
            loaded = loader(root, which)
        except RuntimeError:  # The files are absent or damaged.
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / ".lock"):  # Several processes may start together.
                loaded = loader(root, which, download=True)
    except ImportError:
        raise
    except Exception as error:  # From the network, the disk, the archive or the checksum.
        raise SoagError(
            f"could not download {name} ({error}). Fetch {url} another way and put it in {root.absolute()}, "
            "or name the folder that holds it with --data-dir"
        ) from None
    if name == "svhn":
        return list(zip(map(str, loaded.labels), loaded.data.transpose(0, 2, 3, 1), strict=True))
    return [(loaded.classes[label], image) for label, image in zip(loaded.targets, loaded.data, strict=True)]


def _list(data: str, root: Path, train_splits: Sequence[str]) -> tuple[Listing, Listing]:
    if data in NAMED_SETS:
        train = [item for split in train_splits for item in _named_split(data, split, root)]
        return train, _named_split(data, "test", root)
    if not Path(data).is_dir():
        raise SoagError(f"--data {data} is neither a folder nor one of {', '.join(NAMED_SETS)}")
    return list_folder(Path(data))


def hold_out(listing: Listing, count: int) -> tuple[Listing, Listing]:
    """Sets `count` images aside (0: a tenth), evenly over the classes and the same whatever a run's seed."""
    sizes, seen = Counter(name for name, _ in listing), Counter[str]()
    spare = []  # Each class keeps an image for training.
    for index in np.random.RandomState(0).permutation(len(listing)):  # RandomState's stream is frozen.
        name = listing[index][0]
        if seen[name] < sizes[name] - 1:
            spare.append((seen[name] / sizes[name], index))
        seen[name] += 1
    count = count or max(round(HELD_OUT_SHARE * len(listing)), sum(size > 1 for size in sizes.values()), 1)
    if count > len(spare):
        raise SoagError(f"cannot hold out {count:,} of {len(listing):,} images and still train on {len(sizes)} classes")
    held = {index for _, index in sorted(spare)[:count]}
    return [item for i, item in enumerate(listing) if i not in held], [listing[i] for i in sorted(held)]


def _read(listings: Sequence[Listing], classes: list[str], size: int, machine: Machine) -> list[Split]:
    labels = {name: label for label, name in enumerate(classes)}
    if unknown := sorted({name for listing in listings for name, _ in listing} - labels.keys()):
        more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
        raise SoagError(f"these classes are not among the training classes: {', '.join(unknown[:5])}{more}")
    count = sum(map(len, listings))
    machine.require_memory(
        count * size * size * 3, f"{count:,} images of {size} × {size}", "use fewer, or a smaller --image-size"
    )
    return [
        Split(read_images([image for _, image in listing], size), torch.tensor([labels[name] for name, _ in listing]))
        for listing in listings
    ]


def _ids(listing: Listing, split: Split) -> Tensor:
    """A hash of each file's name and pixels, which survives moving the folder and adding to it."""
    digests = (
        hashlib.sha256(os.fsencode(os.path.basename(str(path))) + image.tobytes()).digest()
        for (_, path), image in zip(listing, split.images.numpy(), strict=True)
    )
    return torch.tensor([int.from_bytes(digest[:7], "little") for digest in digests])


def load_data(data: str, settings: Settings, machine: Machine) -> Data:
    """What a run trains and is scored on, on the CPU."""
    train, test = _list(data, machine.data_dir, ["train", "extra"] if settings.svhn_extra else ["train"])
    classes = sorted({name for name, _ in train})
    if len(classes) < 2:
        raise SoagError(f"training needs 2 classes or more, and {data} has {classes or 'none'}; {LAYOUT}")
    has_test, held_out = bool(test), bool(settings.holdout or not test)
    if held_out:
        train, test = hold_out(train, settings.holdout)
    splits = _read([train, test], classes, settings.image_size, machine)
    fingerprint = hashlib.sha256(ascii(classes).encode())
    for split in splits:
        fingerprint.update(split.images.numpy().data)
        fingerprint.update(split.labels.numpy().data)
    trained_on = torch.empty(0, dtype=torch.int64) if has_test else _ids(train, splits[0])
    return Data(classes, splits[0], splits[1], held_out, trained_on, fingerprint.hexdigest()[:16])


def load_test(data: str, classes: list[str], size: int, trained_on: Tensor, machine: Machine) -> tuple[Split, int]:
    """The test images, or else those in class folders that were not trained on; and how many were left out."""
    train, test = _list(data, machine.data_dir, [])
    [split] = _read([test or train], classes, size, machine)
    if not len(trained_on) or data in NAMED_SETS:
        return split, 0
    fresh = ~torch.isin(_ids(test or train, split), trained_on)
    if not fresh.any():
        raise SoagError(f"the run was trained on every image in {data}, so none is left to score it on")
    return Split(split.images[fresh], split.labels[fresh]), int((~fresh).sum())
