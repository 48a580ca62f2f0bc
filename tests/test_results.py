"""docs/results.md says what the stored runs say, and its commands would make those runs."""

import shutil
from pathlib import Path

import pytest
from net_helpers import succeeds

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
COMMANDS = [line.split() for line in PAGE.splitlines() if line.startswith("soag reproduce ")]
GRIDS = sorted({path.parents[3].name for path in ROOT.glob("python/results/*/*/*/seed*/run.json")})


@pytest.mark.parametrize("grid", GRIDS)
def test_the_page_has_each_grids_command_and_table(grid, tmp_path, monkeypatch):
    folder = f"python/results/{grid}"
    shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    (command,) = (command for command in COMMANDS if folder in command)
    # With only a finished row asked for, nothing is trained, but every stored run's settings are checked.
    printed = succeeds(*command[1:], "--models", "resnet20", "--seeds", 0, "--skip", "timing", "--device", "cpu")
    assert "\n".join(line for line in printed.splitlines() if line.startswith("|")) in PAGE
