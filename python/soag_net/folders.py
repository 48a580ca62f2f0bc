"""Finds the images in a folder, and their classes and splits, as people keep them."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path

from .checkpoints import CHECKPOINT
from .errors import SoagError, note, some
from .experiments import EXPERIMENTS
from .runs import SUMMARY

# HEIC is listed so that such photos are named as unreadable, not left out.
SUFFIXES = tuple(f".{s}" for s in "avif bmp gif heic heif jfif jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp".split())  # noqa: SIM905
OUTPUT_MARKS = {CHECKPOINT, SUMMARY, *(f"{name}.md" for name in EXPERIMENTS)}  # A folder with one is our output.
PLOT = re.compile(r"(.*-)?(curves|confusion|parameters|steps|widths)\.png", re.DOTALL)
TRAIN_WORDS = ("train", "training", "trainval")
TEST_WORDS = ("test", "testing", "val", "valid", "validation", "eval", "evaluation", "dev")  # The first is preferred.
FILLER = re.compile("(data|images?|imgs?|sets?|split)+$")
MAX_FILES = 5_000_000
LAYOUT = "expected train/CLASS/IMAGE with test/ or val/ beside it, or CLASS/IMAGE alone"

Parts = tuple[str, ...]
Tree = dict[Parts, str]  # Each file's path, by its names below some folder.
Files = list[tuple[str, str]]  # Class name and path.


def _walk(folder: str, parts: Parts = (), above: Parts = ()) -> Iterator[tuple[Parts, str]]:
    """The visible files under `folder`, in a fixed order. Follows links, but not in circles."""
    real = os.path.realpath(folder)
    # NFC, because macOS and Linux spell the same accented name with different code points.
    entries = sorted(
        (unicodedata.normalize("NFC", entry.name), entry.path, entry.is_dir()) for entry in os.scandir(folder)
    )
    ours = any(name in OUTPUT_MARKS for name, _, _ in entries)
    if ours:
        entries = [entry for entry in entries if not PLOT.fullmatch(entry[0])]
        if parts and any(_is_image(name) for name, _, _ in entries):
            note(f"Leaving out the images in {folder}, as it holds a run or a report.")
    if real in above or (parts and ours):
        return
    for name, path, is_folder in entries:
        if name.startswith(".") or name == "@eaDir":  # The latter holds a NAS's thumbnails.
            continue
        if is_folder:
            yield from _walk(path, (*parts, name), (*above, real))
        else:
            yield (*parts, name), path


def _list(root: Path) -> list[tuple[Parts, str]]:
    files = list(islice(_walk(str(root)), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise SoagError(f"{root} holds more than {MAX_FILES:,} files, which is the limit")
    return files


def _is_image(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _note_unused(root: Path, unused: Sequence[str]) -> None:
    if unused:
        note(f"Leaving out {len(unused):,} of the files in {root}, such as {unused[0]}")


def find_images(root: Path) -> list[str]:
    """Every image under `root`, at any depth."""
    paths = [path for _, path in _list(root)]
    if not any(map(_is_image, paths)):
        raise SoagError(f"{root} holds no images")
    _note_unused(root, [path for path in paths if not _is_image(path)])
    return [path for path in paths if _is_image(path)]


def require_no_data_in(out: Path, data: str) -> None:
    """A folder that we write to is never read as data, so images in it would be lost to the run."""
    inside = out.is_dir() and Path(data).resolve() in out.resolve().parents
    if inside and any(_is_image(path) for _, path in _walk(str(out), (out.name,))):
        raise SoagError(f"--out {out} holds some of the images of --data {data}; choose another folder")


def _split_name(name: str) -> tuple[str | None, list[str]]:
    """The word for a split in a name such as seg_train, TestSet or val2017, and its other words."""
    words = [FILLER.sub("", word.lower()) for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]
    word = next((word for word in TRAIN_WORDS + TEST_WORDS if word in words), None)
    return word, [other for other in words if other and other != word]


def _folders(tree: Tree) -> dict[str, Tree]:
    folders: dict[str, Tree] = {}
    for parts, path in tree.items():
        if len(parts) > 1:
            folders.setdefault(parts[0], {})[parts[1:]] = path
    return folders


def _is_nested(tree: Tree) -> bool:
    """Whether its images are in folders. One that holds them itself is a class, as CIFAR-100's "train" is."""
    return 2 * sum(len(parts) > 1 for parts in tree) > len(tree)


def _labelled(tree: Tree, classes: Collection[str] = ()) -> Files:
    """Looks through folders that only wrap another, as an unpacked archive does."""
    while len(folders := _folders(tree)) == 1:
        [(name, inner)] = folders.items()
        if name in classes or not _is_nested(inner):
            break
        tree = inner
    return [(parts[0], path) for parts, path in tree.items() if len(parts) > 1]


def _choose(root: Path, names: Collection[str], words: Parts) -> str | None:
    """The folder for a split: one with nothing else in its name, and then the one with the earliest of `words`."""
    named = ((name, *_split_name(name)) for name in names)
    ranks = {name: (bool(rest), words.index(word), name.lower() != word) for name, word, rest in named if word in words}
    best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
    if len(best) > 1:
        raise SoagError(f"cannot tell which of {some(best)} in {root} is the {words[0]} split; {LAYOUT}")
    return best[0] if best else None


def _require_classes(root: Path, folders: dict[str, Tree]) -> None:
    """Refuses folders that may just as well be splits, or collections of classes."""
    advice = f"{LAYOUT}. If they are classes, move them into a folder named train"
    named = [(name, *_split_name(name)) for name in folders]
    training = [(name, rest) for name, word, rest in named if word in TRAIN_WORDS]
    for test, word, rest in named:
        if word in TEST_WORDS and (pair := [name for name, others in training if others == rest]):
            raise SoagError(f"{root} has no images in class folders under {pair[0]} and {test}; {advice}")
    inner = {name: _folders(tree).keys() for name, tree in folders.items() if _is_nested(tree)}
    for name in inner:
        if FILLER.fullmatch(name.lower()):
            raise SoagError(f"cannot tell whether {root / name} is a class or holds the classes; {advice}")
    if len(inner) > max(len(folders) / 2, 1):
        first, *others = ({label for label, _ in _labelled(folders[name])} for name in inner)
        if len(shared := sorted(first.intersection(*others))) > 1:
            raise SoagError(
                f"cannot tell whether the classes in {root} are {some(list(inner))}, or the folders that they "
                f"share: {some(shared)}; {advice}"
            )


def _splits(root: Path, tree: Tree, classes: Collection[str], in_train: bool = False) -> tuple[Files, Files]:
    folders = _folders(tree)
    words = {name: _split_name(name)[0] for name in folders}
    nested = [name for name, inner in folders.items() if _is_nested(inner)]
    if folders.keys() <= set(classes) and (len(folders) > 1 or not any(words.values())):
        return _labelled(tree, classes), []
    if len(folders) == len(nested) == 1 and words[nested[0]] not in TEST_WORDS:
        return _splits(root / nested[0], folders[nested[0]], classes, in_train or words[nested[0]] is not None)
    below = {parts[1] for parts in tree if len(parts) > 2}
    by_class = {name.lower() for name in below} <= {*TRAIN_WORDS, *TEST_WORDS} and not any(words.values())
    if by_class and len(below) > 1 and len(nested) == len(folders):  # CLASS/train/ beside CLASS/test/.
        return _splits(root, {(p[1], p[0], *p[2:]): path for p, path in tree.items() if len(p) > 2}, ())

    if in_train and not all(any(words[name] in kind for name in nested) for kind in (TRAIN_WORDS, TEST_WORDS)):
        return _labelled(tree), []
    train, test = _choose(root, nested, TRAIN_WORDS), _choose(root, nested, TEST_WORDS)
    if not (train or test):
        _require_classes(root, folders)
        return _labelled(tree), []
    if not (train and test) and (others := [name for name in folders if not words[name]]):
        raise SoagError(
            f"cannot tell whether {root / (train or test or '')} is a class like {others[0]}; {LAYOUT}. "
            "If they are classes, move them into a folder named train"
        )
    first = _labelled(folders[train]) if train else []
    return first, _labelled(folders[test], {*classes, *(name for name, _ in first)}) if test else []


def list_folder(root: Path, classes: Collection[str] = ()) -> tuple[Files, Files]:
    """The training files and the test files. Class folders alone count as training files.

    Folders that all have the names of known `classes` are those classes, whatever they look like.
    """
    files = _list(root)
    train, test = _splits(root, {parts: path for parts, path in files if _is_image(path)}, classes)
    if not (train or test):
        raise SoagError(f"{root} has no images in class folders; {LAYOUT}")
    used = {path for _, path in train + test}
    _note_unused(root, [path for parts, path in files if path not in used and (len(parts) > 1 or _is_image(path))])
    return train, test
