"""What is done with a finished run: eval, predict, export, load and --init."""

import csv
import os
import re
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from net_helpers import (
    COLOURS,
    SMALL,
    checkpoint,
    fails,
    metrics,
    onnx_and_predict,
    settings,
    soag,
    succeeds,
    train_args,
    write_classes,
    write_set,
)

import soag_net
from soag_kernels.torch_internals import cuda_convolutions_round
from soag_net import checkpoints, evaluation, runs, weights
from soag_net.errors import SoagError


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("colours"), count=32)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    options = ["--width", 16, "--head", "second-order", "--head-width", 16]
    succeeds(*train_args(data, out, *options, model="soag_resnet20", epochs=3))
    return out


def test_eval_gives_the_accuracy_overall_and_by_class_and_draws_the_confusion(run, data, tmp_path, monkeypatch):
    assert succeeds("eval", run, "--data", data).startswith("100.00% ")
    assert (run / "confusion.png").read_bytes().startswith(b"\x89PNG")
    for name in ("red", "green"):
        shutil.copytree(data / "test" / name, tmp_path / name)
    shutil.copy(data / "test/blue/1-0.png", tmp_path / "red/wrong.png")
    drawn = mock.Mock(return_value=b"plot")
    monkeypatch.setattr(evaluation, "plot_confusion", drawn)
    printed = succeeds("eval", run, "--data", tmp_path, "--confusion", tmp_path / "matrix.png")
    assert printed.startswith("88.89% ") and (tmp_path / "matrix.png").read_bytes() == b"plot"
    assert re.findall(r"(\S+)% +(\d+)  (\w+)", printed) == [("100.00", "4", "green"), ("80.00", "5", "red")]
    counts, _, names, _ = drawn.call_args.args
    assert (counts.tolist(), names) == ([[0, 0, 0], [0, 4, 0], [1, 0, 4]], ["blue", "green", "red"])
    assert "trained on every image" in fails("eval", run, "--data", data / "train")


def test_eval_and_predict_switch_tf32_off_and_back(run, data, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    rounded = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: rounded.add(cuda_convolutions_round())):
        succeeds("eval", run, "--data", data)
        succeeds("predict", run, data / "test/red")
    assert rounded == {False} and cuda_convolutions_round()


def test_eval_knows_the_training_images_by_their_pixels(tmp_path):
    folder = write_classes(tmp_path / "$odd^{$ name", 10, dict(zip(["$^{$", "猫", "c"], COLOURS.values(), strict=True)))
    succeeds(*train_args(folder, folder / "run"), curves=True)  # The run's own plot must not become a class.
    for index, path in enumerate(sorted(folder.glob("*/0-*.png"))):
        path.rename(path.with_stem(f"IMG_{99 - index}"))
    printed = succeeds("eval", folder / "run", "--data", folder)
    assert printed.startswith(f"{metrics(folder / 'run')[-1]['test_accuracy']:.2f}% ")
    assert "of 3 images" in printed and "Left out 27" in printed


def test_copies_across_given_splits_are_counted(tmp_path):
    data = write_set(tmp_path / "set")
    for index in range(2):
        shutil.copy(data / f"train/red/0-{index}.png", data / f"test/red/new{index}.png")
    assert "2 of the 14 scored images are copies of training images" in soag(*train_args(data, tmp_path / "run")).err
    assert re.search(r"of 14 images.*\n2 of them are copies", succeeds("eval", tmp_path / "run", "--data", data))


def test_predict_names_classes_and_goes_on_past_a_broken_image(run, data, tmp_path):
    result = soag("predict", run, data / "test/red/1-0.png", tmp_path / "absent.png", data / "test/blue/1-0.png")
    guesses = [re.findall(r"(\w+) ([\d.]+)%", line) for line in result.out.splitlines()]
    assert [line[0][0] for line in guesses] == ["red", "blue"]
    assert sum(float(chance) for _, chance in guesses[0]) == pytest.approx(100, abs=0.2)
    assert result.status == 1 and "absent.png" in result.err
    assert "holds no images" in fails("predict", run, tmp_path)


def test_predicts_table_has_a_row_for_each_image_and_keeps_names_as_text(run, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(checkpoint(run) | {"classes": ["=1+1", "-1", 'a, "é"']}, "renamed.pt")
    for colour, name in {"blue": "@new/a/b/x.png", "green": "@new/y,z.png", "red": "=2+2.png"}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(data / "test" / colour / "1-0.png", name)
    Path("@new/z.jpg").touch()
    command = ["predict", "renamed.pt", "@new", "=2+2.png", "@new/y,z.png", "--top", 2, "--csv", "labels.csv"]
    for _ in range(2):  # It may replace a table of its own.
        assert "z.jpg" in fails(*command) and "exists" not in fails(*command)
    header, *rows = csv.reader(Path("labels.csv").read_text(encoding="utf-8").splitlines())
    assert header == ["path", "class", "probability", "class_2", "probability_2"]
    assert [(row[0].replace(os.sep, "/"), row[1], len(row)) for row in rows] == [
        ("./@new/a/b/x.png", "'=1+1", 5),
        ("./@new/y,z.png", "-1", 5),
        ("./@new/z.jpg", "", 5),
        ("./=2+2.png", 'a, "é"', 5),
    ]
    Path("labels.csv").write_text("file,label\n")
    assert "did not write it" in fails(*command) and Path("labels.csv").read_text() == "file,label\n"


def test_an_export_is_smaller_holds_no_path_and_outlives_the_defaults(run, data, tmp_path, monkeypatch):
    held = runs.lock(tmp_path)
    assert "another process" in fails("export", run, tmp_path)
    held.release()
    succeeds("export", run, tmp_path)
    assert (tmp_path / "checkpoint.pt").stat().st_size < 0.6 * (run / "checkpoint.pt").stat().st_size
    assert not any(os.fsencode(data) in path.read_bytes() for path in tmp_path.iterdir())
    monkeypatch.setitem(soag_net.soag_resnet.__kwdefaults__, "norm_layer", torch.nn.LayerNorm)
    assert settings().gate_norm == "layer"
    assert succeeds("predict", tmp_path, data / "test") == succeeds("predict", run, data / "test")
    assert "no optimiser state" in fails("train", "--out", tmp_path, "--resume")
    assert "already holds a run" in fails("export", run, tmp_path)


def test_the_onnx_file_matches_predict_at_any_batch_size(run, data, tmp_path):
    pytest.importorskip("onnxruntime")
    np.testing.assert_allclose(*onnx_and_predict(run, data / "test", tmp_path), atol=1e-5)
    assert os.fsencode(Path(soag_net.__file__).parent) not in (tmp_path / "model.onnx").read_bytes()
    assert "exists" in fails("export", run, tmp_path / "model.onnx")


def test_a_loaded_run_is_ready_to_predict(run, data):
    state, model = torch.get_rng_state(), soag_net.load(str(run))
    assert torch.equal(state, torch.get_rng_state()) and not model.training
    files = [data / "test" / name / "1-0.png" for name in ("red", "blue")]
    assert (model.predict(files), model.predict(files[0])) == (["red", "blue"], ["red"])
    images = torch.stack([model.prepare(file) for file in files])
    torch.testing.assert_close(model(images), model.network(4 * images - 2).softmax(1))
    torch.testing.assert_close(model((255 * images).round().byte()), model(images))


def test_every_command_refuses_a_damaged_checkpoint(run, data, tmp_path):
    path, whole = tmp_path / "checkpoint.pt", (run / "checkpoint.pt").read_bytes()
    commands = [
        ["eval", tmp_path, "--data", data],
        ["predict", tmp_path, data],
        ["export", tmp_path, tmp_path / "copy"],
        ["train", "--init", tmp_path, "--data", data, "--out", tmp_path / "next"],
        ["train", "--out", tmp_path, "--resume"],
    ]
    assert f"there is no {path}" in fails(*commands[0])
    at = len(whole) // 4
    for content in (whole[:5000], whole[:at] + bytes(4096) + whole[at + 4096 :]):
        path.write_bytes(content)
        assert all("is damaged" in fails(*command) for command in commands)
    stored = checkpoint(run)
    torch.save(stored | {"settings": stored["settings"] | {"novelty": 1}}, path)
    assert "later version of soag, as it has the setting novelty" in fails(*commands[0])
    torch.save(stored | {"settings": stored["settings"] | {"width": 8}}, path)
    assert "weights do not fit soag_resnet20 here: size mismatch" in fails(*commands[1])
    stored["model"]["classifier.bias"][0] = torch.nan
    torch.save(stored, path)
    assert "is damaged" in fails(*commands[0])
    torch.save({"format_version": 3}, path)
    assert "format version 3, expected 1 to 2" in fails(*commands[0])


def test_no_flipped_bit_changes_what_a_checkpoint_gives(tmp_path):
    path, weight = tmp_path / "checkpoint.pt", torch.arange(1.0, 9.0)
    stored = dict.fromkeys(checkpoints.REQUIRED_KEYS, ()) | {"format_version": 2, "settings": {"seed": 5}}
    torch.save(stored | {"model": {"w": weight}}, path)
    whole, refused = path.read_bytes(), 0
    for at in range(len(whole)):  # Bit 4 of one byte in the index would make torch take the weights for a folder.
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        try:
            got = checkpoints.read(path)
        except SoagError as error:
            refused += "is damaged" in str(error)
        else:
            assert torch.equal(got.pop("model")["w"], weight) and got | {"model": ()} == stored
    assert refused > len(whole) // 3


def test_init_takes_the_network_and_the_rows_of_known_classes(run, tmp_path):
    more = write_classes(tmp_path / "more", 8, {"amber": (200, 150, 0), "red": COLOURS["red"]}, seed=3)
    command = ["train", "--init", run, "--data", more, "--epochs", 1, "--lr", 0, *SMALL, "--out", tmp_path / "next"]
    assert "has weights for --width=16, not --width=8" in fails(*command, "--width", 8)
    assert "has weights for --model=soag_resnet20, not --model=resnet20" in fails(*command, "--model", "resnet20")
    assert f"from the weights of {run.name}" in succeeds(*command)
    before, after = (dict(soag_net.load(folder).network.named_parameters()) for folder in (run, tmp_path / "next"))
    for name in ("classifier.weight", "classifier.bias"):
        assert torch.equal(after.pop(name)[1], before.pop(name)[2])
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert "resuming after epoch 1" in succeeds(*command, "--resume")


def test_a_run_from_init_is_never_scored_on_what_the_earlier_run_trained_on(run, data, tmp_path):
    more = shutil.copytree(data / "train", tmp_path / "more")
    command = [
        "train",
        "--init",
        run,
        "--data",
        more,
        "--epochs",
        1,
        *SMALL,
        "--image-size",
        12,
        "--out",
        tmp_path / "next",
    ]
    assert "as the run of --init trained on 96" in fails(*command)
    write_classes(more, 2, seed=8)
    assert "96 training and 6 held-out images" in succeeds(*command)
    assert "96 training and 6 held-out images" in succeeds(*command, "--resume")
    assert "of 6 images" in succeeds("eval", tmp_path / "next", "--data", more)


def test_pretrained_networks_have_the_shipped_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shipped = soag_net.load("soag_resnet20-cifar100").network.state_dict()
    for model in (soag_net.soag_resnet20(num_classes=100, pretrained=True), soag_net.soag_resnet20(pretrained=True)):
        torch.testing.assert_close(model.state_dict(), shipped, rtol=0, atol=0)
    other = soag_net.soag_resnet20(7, pretrained=True)
    assert other.classifier.out_features == 7 and torch.equal(other.stem[0][0].weight, shipped["stem.0.0.weight"])
    with pytest.raises(ValueError, match=r"do not fit the options \{'width': 8\}"):
        soag_net.soag_resnet20(pretrained=True, width=8)
    with pytest.raises(ValueError, match="no pretrained weights for resnet56"):
        soag_net.resnet56(pretrained=True)


def test_pretrained_weights_with_a_head_bring_their_own_widths(run, monkeypatch):
    monkeypatch.setitem(weights.PRETRAINED, ("soag_resnet20", "second-order"), run)
    model = soag_net.soag_resnet20(pretrained=True, head="second-order")
    torch.testing.assert_close(dict(model.state_dict()), checkpoint(run)["model"], rtol=0, atol=0)


@pytest.fixture
def format_1(tmp_path):
    """A run that version 0.1.0 stopped after 2 of 3 epochs, and its images, among which are copies.

    Its blocks started at zero, and so it compresses. The expected figures are what that version gave.
    """
    with zipfile.ZipFile(Path(__file__).parent / "stored" / "format_1_run.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path / "run", tmp_path / "colours"


def test_a_format_1_run_evaluates_and_predicts(format_1, tmp_path):
    run, data = format_1
    assert succeeds("predict", run, data / "red/0-1.png").endswith("red 58.3%, blue 22.3%, green 19.5%\n")
    succeeds("export", run, tmp_path / "copy")
    for folder in (run, tmp_path / "copy"):
        result = soag("eval", folder, "--data", data)
        # Of the 5 that were held out, 3 are copies of training images.
        assert result.out.startswith("100.00% top-1 accuracy: 2 of 2 images") and not result.err
    (data / "green/0-0.png").rename(data / "green/renamed.png")
    assert "knows its training images by name, and 1 of them are not here" in soag("eval", run, "--data", data).err


def test_a_format_1_run_resumes_with_its_own_split(format_1):
    run, data = format_1
    for _ in range(2):  # The second finds it in today's format.
        result = soag("train", "--out", run, "--resume", "--data", data, "--device", "cpu")
        assert "44 training and 5 held-out" in result.out and "3 of the 5 scored images are copies" in result.err
    assert [row["train_loss"] for row in metrics(run)] == pytest.approx([1.0869355, 0.7171160, 0.4419607], rel=1e-4)
    assert checkpoint(run)["format_version"] == 2
