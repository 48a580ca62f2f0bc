"""docs/results.md says what the stored runs say, and its commands would make those runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from net_helpers import checkpoint, metrics, succeeds
from PIL import Image

from soag_net import soag_resnet20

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
    row = min(path.parent.name for path in Path(folder).glob("*/*/seed0") if (path / "run.json").exists())
    # With only a finished row asked for, nothing is trained, but every stored run's settings are checked.
    printed = succeeds(*command[1:], "--models", row, "--seeds", 0, "--skip", "timing", "--device", "cpu")
    assert "\n".join(line for line in printed.splitlines() if line.startswith("|")) in PAGE


def test_the_best_weights_are_the_best_runs_and_load_by_name():
    stored, run = checkpoint(ROOT / "python/results/best-cifar100"), ROOT / "python/results/best/cifar100"
    assert stored["metrics"] == metrics(run / "soag_resnet20,head=second-order,dropout=0.2/seed0")
    assert "resume" not in stored
    model = soag_resnet20(head="second-order", pretrained=True)
    torch.testing.assert_close(model.state_dict(), stored["model"], rtol=0, atol=0)
    assert f"{stored['metrics'][-1]['test_accuracy']:.2f}%" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_stored_weights_are_the_long_runs_and_still_predict_the_same(tmp_path):
    weights, run = (
        ROOT / "python/results" / name for name in ("soag_resnet20-cifar100", "long/cifar100/soag_resnet20/seed0")
    )
    stored = checkpoint(weights)
    assert stored["metrics"] == metrics(run) and "resume" not in stored
    rows, columns = np.mgrid[:32, :32]
    disc = np.where((np.hypot(rows - 16, columns - 16) < 12)[..., None], (255, 140, 0), 255)
    Image.fromarray(disc.astype(np.uint8)).save(tmp_path / "disc.png")
    *_, guess, chance = succeeds("predict", weights, tmp_path / "disc.png", "--top", 1, "--device", "cpu").split()
    # The reference layers give this in float64.
    assert guess == "orange" and float(chance.rstrip("%")) == pytest.approx(66.3, abs=0.11)
