"""Finds and reads checkpoints, of every format. It needs only torch."""

import io
import os
import zipfile
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from .errors import SoagError
from .named_sets import NAMED_SETS
from .preparation import Preparation
from .settings import Settings

FORMAT_VERSION = 2
CHECKPOINT = "checkpoint.pt"
REQUIRED_KEYS = {"settings", "classes", "model", "metrics", "trained_on"}

_HERE = Path(__file__).parent
BUNDLED = _HERE / "results" if (_HERE / "results").is_dir() else _HERE.parent / "results"  # In a wheel, or a clone.

Checkpoint = dict[str, Any]


def locate(run: str | os.PathLike[str]) -> Path:
    """The checkpoint of a run's folder, the file itself, or the one that we ship under that name."""
    run = Path(os.path.expanduser(run))
    if run.is_file():
        return run
    if not run.exists() and len(run.parts) == 1 and (BUNDLED / run / CHECKPOINT).is_file():
        return BUNDLED / run / CHECKPOINT
    if not (run / CHECKPOINT).is_file():
        raise SoagError(f"there is no {run / CHECKPOINT}; expected a folder that `soag train` wrote")
    return run / CHECKPOINT


def _verified(file: io.BufferedReader) -> io.BytesIO:
    """A new archive of the members that pass their checksums.

    torch checks none, and its reader also heeds flags that no checksum covers, so it does not get the file itself.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(buffer, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    buffer.seek(0)
    return buffer


def _fill_in_format_1(checkpoint: Checkpoint) -> None:
    settings = checkpoint["settings"]
    # It read 16-bit files by their top 8 bits, if it had any.
    preparation = Preparation(settings["image_size"], grey_range=None if settings["data"] in NAMED_SETS else (0, 2**16))
    checkpoint |= {"preparation": asdict(preparation), "has_test": False}
    if "resume" in checkpoint:
        checkpoint["resume"] |= {"began_in_format": 1, "seen_before": torch.empty(0, dtype=torch.int64)}


def is_finite(weights: dict[str, torch.Tensor]) -> bool:
    return all(value.isfinite().all() for value in weights.values())


def read(run: str | os.PathLike[str]) -> Checkpoint:
    """Has today's keys, whatever its `format_version`."""
    path = locate(run)
    with path.open("rb") as file:
        try:
            checkpoint = torch.load(_verified(file), map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception:  # A damaged archive or pickle raises many types.
            checkpoint = None
    damaged = SoagError(f"{path} is damaged, or is not a checkpoint from `soag train`")
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise damaged
    if checkpoint["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise SoagError(f"{path} has format version {checkpoint['format_version']}, expected 1 to {FORMAT_VERSION}")
    if not (checkpoint.keys() >= REQUIRED_KEYS and is_finite(checkpoint["model"])):
        raise damaged
    if unknown := sorted(checkpoint["settings"].keys() - {field.name for field in fields(Settings)}):
        raise SoagError(f"{path} is from a later version of soag, as it has the setting {unknown[0]}")
    if checkpoint["format_version"] == 1:
        _fill_in_format_1(checkpoint)
    return checkpoint
