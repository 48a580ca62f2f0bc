"""`soag predict`: the likeliest classes of image files, printed or as a table."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from .classifier import Classifier, load
from .errors import SoagError
from .folders import find_images
from .images import read_image
from .machine import Machine, without_tf32
from .reading import attempt_each, with_grey_range
from .runs import write_atomically

Guesses = list[tuple[str, float]]  # Class name and probability, likeliest first.

HEADER = ["path", "class", "probability"]
FORMULA = re.compile(r"\s*[=+\-@](?![\d.]*$)|[\t\r]")  # What a spreadsheet would run. A signed number is harmless.


@torch.no_grad()
def _guess_each(model: Classifier, paths: Sequence[str], top: int) -> Iterator[Guesses | SoagError]:
    preparation = with_grey_range(model.preparation, paths)
    results = attempt_each(partial(read_image, preparation=preparation), paths)
    while batch := list(islice(results, preparation.scoring_batch)):
        rows: Iterator[tuple[list[float], list[int]]] = iter(())
        if images := [result for result in batch if isinstance(result, np.ndarray)]:
            chances, labels = model(torch.from_numpy(np.stack(images)).to(model.scale.device).permute(0, 3, 1, 2)).topk(
                top
            )
            rows = zip(chances.tolist(), labels.tolist(), strict=True)
        for result in batch:
            if isinstance(result, SoagError):
                yield result
            else:
                yield [(model.classes[label], chance) for chance, label in zip(*next(rows), strict=True)]


def _row(path: str, guesses: Guesses, top: int) -> list[str | float]:
    cells: list[str | float] = [f"./{path}" if FORMULA.match(path) else path]
    for name, chance in guesses:
        cells += [f"'{name}" if FORMULA.match(name) else name, round(chance, 6)]
    return cells + [""] * 2 * (top - len(guesses))


def _require_writable(table: Path) -> None:
    """Before the work, and so that labels from elsewhere are not overwritten."""
    if not table.parent.is_dir():
        raise SoagError(f"cannot write {table}: there is no folder {table.parent}")
    if table.exists():
        with table.open(newline="", encoding="utf-8", errors="replace") as file:
            header = next(csv.reader([file.readline(1000)]))
        if header[: len(HEADER)] not in (HEADER, []):
            raise SoagError(f"{table} exists, and `soag predict` did not write it; choose another file")


@without_tf32()
def predict(run: Path, places: Sequence[str], top: int, table: Path | None, machine: Machine) -> None:
    """An image that cannot be read does not stop the others."""
    model = load(run, machine.device)
    top = min(top, len(model.classes))
    found = (find_images(Path(place)) if Path(place).is_dir() else [place] for place in places)
    paths = list(dict.fromkeys(path for paths in found for path in paths))
    if table:
        _require_writable(table)
    text, problems = io.StringIO(), []
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*HEADER, *(f"{name}_{place}" for place in range(2, top + 1) for name in HEADER[1:])])
    for path, guesses in zip(paths, _guess_each(model, paths, top), strict=True):
        if isinstance(guesses, SoagError):
            problems.append(str(guesses))
            guesses = []
        if table:
            writer.writerow(_row(path, guesses, top))
        elif guesses:
            print(f"{path}: {', '.join(f'{name} {chance:.1%}' for name, chance in guesses)}")
    if table:
        write_atomically(table, text.getvalue().encode(errors="backslashreplace"))
        print(f"Wrote {len(paths):,} rows to {table}")
    if problems:
        raise SoagError("\n".join(problems))
