"""Finds the labelled images in a folder, as people keep them."""

import os
import sys
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .errors import SoagError
from .runs import CHECKPOINT

# HEIC is listed so that such photos are named as unreadable, not left out.
SUFFIXES = tuple(f".{s}" for s in "avif bmp gif heic heif jfif jpe jpeg jpg pbm pgm png ppm tif tiff webp".split())  # noqa: SIM905
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
MAX_FILES = 5_000_000
LAYOUT = "expected train/CLASS/IMAGE with test/ or val/ beside it, or CLASS/IMAGE alone"

Parts = tuple[str, ...]
Files = list[tuple[str, str]]  # Class name and path.


def _walk(folder: str, parts: Parts = (), above: Parts = ()) -> Iterator[Parts]:
    """The visible files under `folder`, in a fixed order. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    entries = sorted(os.scandir(folder), key=lambda entry: unicodedata.normalize("NFC", entry.name))
    if real in above or (parts and any(entry.name == CHECKPOINT for entry in entries)):  # A run's plot is no class.
        return
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "@eaDir":  # The latter holds a NAS's thumbnails.
            continue
        if entry.is_dir():
            yield from _walk(entry.path, (*parts, entry.name), (*above, real))
        else:
            yield (*parts, entry.name)


def _split_folder(tops: dict[str, list[Parts]], names: Parts) -> str | None:
    """The first of `names` that holds class folders. One that holds images is a class, as CIFAR-100's "train" is."""
    for name in names:
        for top, images in tops.items():
            if top.lower() == name and 2 * sum(len(parts) > 2 for parts in images) > len(images):
                return top
    return None


def list_folder(root: Path) -> tuple[Files, Files]:
    """The training files and the test files. Class folders alone count as training files."""
    files = list(islice(_walk(str(root)), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise SoagError(f"{root} holds more than {MAX_FILES:,} files, which is the limit")
    tops: dict[str, list[Parts]] = {}
    for parts in files:
        if len(parts) > 1 and parts[-1].lower().endswith(SUFFIXES):
            tops.setdefault(parts[0], []).append(parts)
    train, test = _split_folder(tops, TRAIN_NAMES), _split_folder(tops, TEST_NAMES)
    others = [top for top in tops if top.lower() not in TRAIN_NAMES + TEST_NAMES]
    if not (train or test or others):
        raise SoagError(f"{root} has no images in class folders; {LAYOUT}")
    if others and bool(train) != bool(test):
        raise SoagError(f"cannot tell whether {root / (train or test or '')} is a class like {others[0]}; {LAYOUT}")

    if train or test:
        level, groups = 1, [[parts for parts in tops.get(top or "", []) if len(parts) > 2] for top in (train, test)]
    else:
        level, groups = 0, [[parts for images in tops.values() for parts in images], []]
    used = {parts for group in groups for parts in group}
    unused = [parts for parts in files if len(parts) > 1 and parts not in used]
    if unused:
        example = root.joinpath(*unused[0])
        print(f"Leaving out {len(unused):,} of the files in {root}, such as {example}", file=sys.stderr)
    # NFC, because macOS and Linux spell the same accented name with different code points.
    first, second = (
        [(unicodedata.normalize("NFC", parts[level]), os.path.join(root, *parts)) for parts in group]
        for group in groups
    )
    return first, second
