"""A run's folder: its checkpoint, and the readable files that are derived from the checkpoint."""

import io
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, FileLock, Timeout

from .checkpoints import CHECKPOINT, Checkpoint
from .errors import SoagError
from .plots import plot_curves
from .settings import Settings

METRICS, SUMMARY, CURVES = "metrics.jsonl", "run.json", "curves.png"
SUMMARY_KEYS = ("format_version", "settings", "classes", "parameters", "held_out", "data_fingerprint")


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves the old file or the whole new one, whenever the process dies."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        kept = " Its last good version is intact." if path.exists() else ""
        raise SoagError(f"cannot write {path}: {error.strerror}.{kept}") from None


def lock(folder: Path) -> BaseFileLock:
    """Makes the folder and takes it for this process. The system drops the lock when the process dies."""
    if folder.is_file():
        raise SoagError(f"{folder} is a file, expected a folder")
    folder.mkdir(parents=True, exist_ok=True)
    held = FileLock(folder / ".lock")
    try:
        held.acquire(timeout=0)
    except Timeout:
        raise SoagError(f"another process is writing to {folder}") from None
    return held


def require_no_run(folder: Path, advice: str) -> None:
    if found := [name for name in (CHECKPOINT, METRICS, SUMMARY, CURVES) if (folder / name).exists()]:
        raise SoagError(f"{folder} already holds a run ({found[0]}); {advice}")


def save(folder: Path, checkpoint: Checkpoint) -> None:
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(folder / CHECKPOINT, buffer.getvalue())
    write_readable(folder, checkpoint)


def write_readable(folder: Path, checkpoint: Checkpoint) -> None:
    """Rewrites these files whole, so they never hold an epoch twice or in part. Complete metrics mark a run as done."""
    summary = {key: checkpoint[key] for key in SUMMARY_KEYS}
    write_atomically(folder / SUMMARY, (json.dumps(summary) + "\n").encode())
    title = "{model} on {data}".format(**checkpoint["settings"])
    write_atomically(folder / CURVES, plot_curves({title: [checkpoint["metrics"]]}, checkpoint["held_out"]))
    write_atomically(folder / METRICS, "".join(json.dumps(row) + "\n" for row in checkpoint["metrics"]).encode())


@dataclass(frozen=True)
class Record:
    """A run as its readable files tell it. Tables need no more, so results can be kept without their weights."""

    settings: Settings
    summary: dict[str, Any]
    metrics: list[dict[str, float]]

    @property
    def finished(self) -> bool:
        return len(self.metrics) == self.settings.epochs


def read_record(folder: Path) -> Record:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        lines = (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).exists() else []
        return Record(Settings(**summary["settings"]), summary, [json.loads(line) for line in lines if line.strip()])
    except (ValueError, KeyError, TypeError) as error:
        raise SoagError(f"{SUMMARY} or {METRICS} in {folder} is damaged: {error}") from None
