"""The scripts in examples/, on a few made-up files."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(script, capsys, *arguments):
    runpy.run_path(str(EXAMPLES / script))["main"]([*map(str, arguments)])
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_photos_scores_every_variant(tmp_path, capsys):
    pytest.importorskip("timm")
    image, random = pytest.importorskip("PIL.Image"), np.random.default_rng(0)
    for index in range(12):
        (folder := tmp_path / f"class{index % 2}").mkdir(exist_ok=True)
        image.fromarray(random.integers(256, size=(30, 40, 3), dtype=np.uint8)).save(folder / f"{index}.jpg")
    rows = run("photos.py", capsys, tmp_path, "--no-pretrained", "--size", 32, "--seeds", 0, "--epochs", 2)
    assert [row["variant"] for row in rows] == ["plain", "insert", "head", "se"]
    assert [len(row.get("spread", [])) for row in rows] == [0, 4, 0, 4]
    assert all(row["accuracy"] in (0, 0.25, 0.5, 0.75, 1) for row in rows)


def test_audio_tells_rising_tones_from_falling_ones(tmp_path, capsys):
    wavfile = pytest.importorskip("scipy.io.wavfile")
    for index in range(12):
        pitch = np.linspace(0.3, 2.5, 1500 + 50 * index)[:: 1 if index % 2 else -1]
        wavfile.write(tmp_path / f"{index % 2}_{index % 3}_{index}.wav", 8000, np.int16(9000 * np.sin(pitch.cumsum())))
    rows = run("audio.py", capsys, tmp_path, "--seeds", 0, "--epochs", 15, "--pools", "mean_std", "head")
    assert [row["accuracy"] for row in rows] == [[1, 1, 1]] * 2


@pytest.mark.parametrize(
    ("pool", "masked"), [("mean", True), ("mean_std", True), ("head", True), ("head_unmasked", False)]
)
def test_padding_reaches_only_the_unmasked_audio_network(pool, masked):
    pytest.importorskip("scipy")
    model, x = runpy.run_path(str(EXAMPLES / "audio.py"))["Network"](pool).eval(), torch.randn(1, 20, 32)
    mask = torch.arange(20).unsqueeze(0) < 9
    assert torch.allclose(model(x, mask), model(x[:, :9], mask[:, :9]), atol=1e-5) == masked
