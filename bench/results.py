"""One machine's results file, and the figures that follow from a row of it."""

import hashlib
import importlib.metadata
import json
import platform
import re
import statistics
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, cast

import torch

from soag_kernels import __version__
from soag_kernels.measure import GLIBC, describe

from . import ROOT
from .suites import PLAIN, Case

FOLDER = ROOT / "bench" / "results"


@dataclass
class Row:
    """`cells[rival]` has `seconds`, a median for each round, or else a `note`. A missing figure raises KeyError."""

    case: Case
    cells: dict[str, dict[str, Any]] = field(default_factory=dict)
    run: str = ""

    def seconds(self, rival: str) -> float:
        return statistics.median(self.cells[rival]["seconds"])

    def spread(self, rival: str) -> float:
        """Half the rounds' interquartile range, over their median."""
        low, middle, high = statistics.quantiles(self.cells[rival]["seconds"], method="inclusive")
        return (high - low) / 2 / middle

    def ratio(self, rival: str, other: str) -> float:
        """The median over rounds of one's time over the other's, so that a drift in the machine's speed cancels."""
        pairs = zip(self.cells[rival]["seconds"], self.cells[other]["seconds"], strict=True)
        return statistics.median(left / right for left, right in pairs)

    def over_plain(self, rival: str, suffix: str) -> float:
        """The speed-up over the faster of the reference in eager and compiled."""
        return min(self.ratio(plain + suffix, rival + suffix) for plain in PLAIN)


def git(*arguments: str) -> str | None:
    try:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def provenance(device: torch.device) -> dict[str, Any]:
    """`sources` identifies the library's code even in a copy that has no git history."""
    sources = b"".join(map(Path.read_bytes, sorted([*ROOT.glob("soag_kernels/**/*.py"), *ROOT.glob("csrc/*")])))
    versions = {"soag-kernels": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    for package in ("triton", "timm"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "commit": git("rev-parse", "HEAD"),
        "dirty": bool(git("status", "--porcelain", "--", ".", ":!bench/results", ":!docs", ":!*.md")),
        "sources": hashlib.sha256(sources).hexdigest()[:12],
        "versions": versions | ({"CUDA": torch.version.cuda} if device.type == "cuda" else {}),
        "system": f"{platform.system()} {platform.machine()}",
        "host": f"{describe(torch.device('cpu'))}, {torch.backends.cpu.get_cpu_capability()}",
        "malloc_keeps_pages": GLIBC,
    }


def default_path(device: torch.device, rehearsal: bool, suffix: str = "") -> Path:
    folder = Path(tempfile.mkdtemp(prefix="soag-bench-")) if rehearsal else FOLDER
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', describe(device).lower()).strip('-')}{suffix}.json"


@dataclass
class Results:
    hardware: str
    device: str
    rehearsal: bool = False
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    suites: dict[str, list[Row]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            results = cls(**json.loads(path.read_text()))
            for rows in cast(Any, results.suites).values():
                for index, row in enumerate(rows):
                    case = row["case"] | {key: tuple(row["case"][key]) for key in ("shape", "rivals")}
                    rows[index] = Row(Case(**case), row["cells"], row["run"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise SystemExit(f"{path} is not a results file that can be read: {error}") from error
        return results

    @classmethod
    def resume(cls, path: Path, device: torch.device, rehearsal: bool) -> "Results":
        """The results to add to. Those of another machine are never mixed in, nor are a rehearsal's."""
        if rehearsal and FOLDER in path.resolve().parents:
            raise SystemExit(f"a rehearsal measures nothing, so it cannot be written to {FOLDER}")
        fresh = cls(describe(device), device.type, rehearsal)
        found = cls.load(path) if path.exists() else fresh
        if (found.hardware, found.rehearsal) != (fresh.hardware, rehearsal):
            kind = "a rehearsal" if found.rehearsal else "results"
            raise SystemExit(f"{path} holds {kind} from {found.hardware}: give another --output")
        return found

    def begin(self, suites: Mapping[str, Sequence[Case]], device: torch.device, **details: object) -> str:
        """Lists every case, so that one that never runs shows as missing. Old rows stay until they are replaced."""
        for name, cases in suites.items():
            known = {row.case.name: row for row in self.suites.get(name, [])}
            self.suites[name] = [known.get(case.name, Row(case)) for case in cases]
        run = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.runs[run] = provenance(device) | details
        return run

    def used_runs(self) -> dict[str, dict[str, Any]]:
        used = {row.run for rows in self.suites.values() for row in rows}
        return {run: details for run, details in self.runs.items() if run in used}

    def save(self, path: Path) -> None:
        """All or nothing, so that a run that is killed leaves a whole file. A case or a cell takes one line."""
        text = json.dumps(asdict(self) | {"runs": self.used_runs()}, indent=1)
        text = re.sub(r"\{[^{}]*\}", lambda found: re.sub(r"\n *", "", found[0].replace(",\n", ", \n")), text)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_text(text + "\n")
        partial.replace(path)
