import errno
import functools
import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from net_helpers import (
    checkpoint,
    child_environment,
    fails,
    metrics,
    python_command,
    settings,
    soag,
    succeeds,
    train_args,
    write_classes,
    write_set,
)
from PIL import Image

import soag_net
from soag_kernels.measure import GLIBC
from soag_net import machine, runs
from soag_net.trainer import Trainer, learning_rate

GATE = ["--width", 16, "--gate-norm", "batch", "--gate-bias", -1, "--gate-weight-decay", 0]


def soag_args(data, out, *extra):
    return train_args(data, out, *GATE, *extra, model="soag_resnet20", epochs=3)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("colours"), count=32)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """An unbroken run, which tests only read."""
    out = tmp_path_factory.mktemp("run")
    printed = succeeds(*soag_args(data, out))
    assert len(re.findall(r"^epoch \d/3 .*test accuracy .* images/s$", printed, re.MULTILINE)) == 3
    return out


def assert_same_run(got, want):
    assert metrics(got) == metrics(want)
    torch.testing.assert_close(checkpoint(got)["model"], checkpoint(want)["model"], rtol=0, atol=0)


def test_a_run_learns_and_records_itself(run):
    rows, saved = metrics(run), checkpoint(run)
    assert [row["epoch"] for row in rows] == [1, 2, 3]
    assert rows[-1]["train_loss"] < rows[0]["train_loss"] and rows[-1]["test_accuracy"] == 100
    assert (saved["format_version"], saved["classes"]) == (1, ["blue", "green", "red"])
    assert (saved["settings"]["width"], saved["settings"]["lr"]) == (16, 0.2)
    assert [group["weight_decay"] for group in saved["resume"]["optimizer"]["param_groups"]] == [5e-4, 0]
    with Image.open(run / "curves.png") as curves:
        assert curves.width > 500


def test_eval_starts_with_the_accuracy_and_matches_classes_by_name(run, data, tmp_path):
    assert succeeds("eval", run, "--data", data).startswith("100.00% ")
    shutil.copytree(data / "test/red", tmp_path / "red")
    shutil.copy(data / "test/blue/1-0.png", tmp_path / "red/wrong.png")
    assert succeeds("eval", run, "--data", tmp_path).startswith("80.00% ")


def test_eval_on_class_folders_gives_the_held_out_figure(tmp_path):
    folder = write_classes(tmp_path / "$odd^{$ name", 10)
    succeeds(*train_args(folder, folder / "run"))  # The run's own plot must not become a class.
    printed = succeeds("eval", folder / "run", "--data", folder)
    assert printed.startswith(f"{metrics(folder / 'run')[-1]['test_accuracy']:.2f}% ") and "of 3 images" in printed


def test_predict_names_classes_and_goes_on_past_a_broken_image(run, data, tmp_path):
    result = soag("predict", run, data / "test/red/1-0.png", tmp_path / "absent.png", data / "test/blue/1-0.png")
    guesses = [re.findall(r"(\w+) ([\d.]+)%", line) for line in result.out.splitlines()]
    assert [line[0][0] for line in guesses] == ["red", "blue"]
    assert sum(float(chance) for _, chance in guesses[0]) == pytest.approx(100, abs=0.2)
    assert result.status == 1 and "absent.png" in result.err


def test_an_export_is_smaller_holds_no_path_and_outlives_the_defaults(run, data, tmp_path, monkeypatch):
    succeeds("export", run, tmp_path)
    assert (tmp_path / "checkpoint.pt").stat().st_size < 0.6 * (run / "checkpoint.pt").stat().st_size
    assert not any(os.fsencode(data) in path.read_bytes() for path in tmp_path.iterdir())
    monkeypatch.setitem(soag_net.soag_resnet.__kwdefaults__, "norm_layer", torch.nn.LayerNorm)
    assert settings().gate_norm == "layer"
    assert succeeds("eval", tmp_path, "--data", data) == succeeds("eval", run, "--data", data)
    assert "no optimiser state" in fails("train", "--out", tmp_path, "--resume")
    assert "already holds a run" in fails("export", run, tmp_path)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
def test_a_resume_after_kill_9_equals_an_unbroken_run(run, data, tmp_path):
    # Dies with the second checkpoint written out but not yet in place.
    script = """
import os, signal, sys
from soag_net.cli import main
sync, calls = os.fsync, iter(range(99))
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 4 else sync(file)
main(sys.argv[1:])
"""
    command = python_command("-c", script, *soag_args(data, tmp_path))
    assert subprocess.run(command, env=os.environ | child_environment()).returncode == -signal.SIGKILL
    assert len(metrics(tmp_path)) == 1
    assert "1 thread; resuming after epoch 1" in succeeds("train", "--out", tmp_path, "--resume", "--device", "cpu")
    assert_same_run(tmp_path, run)


@pytest.mark.parametrize(("write", "epochs_kept"), [(0, 0), (1, 1), (8, 2), (11, 3)])
def test_a_full_disk_at_any_write_loses_nothing(run, data, tmp_path, monkeypatch, write, epochs_kept):
    calls = iter(range(99))

    def sync(file):
        if next(calls) == write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    assert "No space left on device" in fails(*soag_args(data, tmp_path))
    assert not list(tmp_path.glob(".*.partial"))
    assert (len(checkpoint(tmp_path)["metrics"]) if (tmp_path / "checkpoint.pt").exists() else 0) == epochs_kept
    succeeds(*soag_args(data, tmp_path, "--resume"))
    assert_same_run(tmp_path, run)


def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(data, tmp_path, monkeypatch):
    step, calls = Trainer.step, iter(range(99))
    monkeypatch.setattr(Trainer, "step", lambda self, x, y, lr: step(self, x, y, 1e38 if next(calls) == 8 else lr))
    message = fails(*train_args(data, tmp_path, epochs=3))
    assert "non-finite in epoch 2" in message and "still holds epoch 1" in message
    assert len(metrics(tmp_path)) == 1 and all(v.isfinite().all() for v in checkpoint(tmp_path)["model"].values())


def test_a_folder_that_holds_a_run_is_left_as_it_is(run, data, tmp_path):
    before = (run / "checkpoint.pt").read_bytes()
    assert "--resume" in fails(*soag_args(data, run))
    message = fails(*soag_args(data, run, "--resume", "--seed", 4, "--gate-bias", "none"))
    assert "--seed=0, not --seed=4" in message and "--gate-bias=-1.0, not --gate-bias=none" in message
    assert "other images" in fails(*soag_args(write_set(tmp_path / data.name, seed=7), run, "--resume"))
    assert (run / "checkpoint.pt").read_bytes() == before

    shutil.copy(run / "metrics.jsonl", tmp_path)
    assert "already holds a run (metrics.jsonl)" in fails(*soag_args(data, tmp_path, "--resume"))
    held = runs.lock(tmp_path / "busy")
    assert "another process" in fails(*soag_args(data, tmp_path / "busy"))
    held.release()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--epochs", 0], "--epochs: got '0', expected a whole number from 1"),
        (["--lr", "nan"], "--lr: got 'nan'"),
        (["--model", "resnet21"], "soag_resnet20"),
        (["--data", "cifar"], "neither a folder nor one of cifar10"),
        (["--width", 8], "--width=8 is for the soag_resnet models"),
        (["--svhn-extra"], "is for --data svhn"),
        (["--holdout", 94], "cannot hold out 94 of 96"),
        (["--device", "gpu"], "expected cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "no cuda:99"),
        (["--image-size", 256], "lower --batch-size or --image-size"),
    ],
)
def test_bad_options_name_the_cause(data, tmp_path, monkeypatch, extra, message):
    monkeypatch.setattr(machine, "host_memory", lambda: 2**27)
    assert message in fails(*train_args(data, tmp_path, *extra))


def test_bad_checkpoints_name_the_cause(run, data, tmp_path):
    path, command = tmp_path / "checkpoint.pt", ["eval", tmp_path, "--data", data]
    assert f"there is no {path}" in fails(*command)
    path.write_bytes((run / "checkpoint.pt").read_bytes()[:5000])
    assert "damaged" in fails(*command)
    assert "damaged" in fails(*soag_args(data, tmp_path, "--resume"))
    torch.save({"format_version": 2}, path)
    assert "format version 2, expected 1" in fails(*command)


def test_the_schedules():
    paper = settings(recipe="paper")
    assert (paper.epochs, paper.batch_size, paper.weight_decay) == (250, 64, 1e-4)
    rates = [learning_rate(paper, step, 2500, 64) for step in (0, 799, 800, 1599, 1600, 2400)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.0001])
    rates = [learning_rate(settings(), step, 1000, 128) for step in (0, 200, 600, 999)]
    assert rates == pytest.approx([0, 0.2, 0.1, 0], abs=1e-3)
    assert learning_rate(settings(), 200, 1000, 16) == pytest.approx(rates[1] / 8)
    assert learning_rate(settings(), 4, 25, 128) == pytest.approx(0.01)  # A short run climbs no faster than a long one.


def test_the_reference_layer_and_compile_give_the_fused_loss(data, tmp_path, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    losses = []
    for index, extra in enumerate([[], ["--layer", "reference"], ["--compile"]]):
        options = ["--precision", "fp32", "--width", 16, "--lr", 0.01, *extra]
        succeeds(*train_args(data, tmp_path / str(index), *options, model="soag_resnet20"))
        losses.append(metrics(tmp_path / str(index))[0]["train_loss"])
    assert len(graphs) == 1
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)


def test_two_processes_under_torchrun_train_one_network(data, tmp_path):
    script = tmp_path / "worker.py"
    script.write_text("""
import os, runpy, sys, torch
from soag_net.training import Run
finish = Run.finish
def finish_and_dump(run):
    finish(run)
    torch.save(list(run.trainer.model.parameters()), f"{sys.path[0]}/rank{os.environ['RANK']}.pt")
Run.finish = finish_and_dump
runpy.run_module("soag_net", run_name="__main__")
""")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--local-addr", "127.0.0.1"]
    launch += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if os.path.exists("/sys/class/net/lo") else {}
    done = subprocess.run(
        python_command(*launch, script, *soag_args(data, tmp_path / "run")),
        env=os.environ | child_environment() | loopback,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("epoch 3/3") == 1 and "2 processes" in done.stdout and "strides" not in done.stderr
    torch.testing.assert_close(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)
    assert metrics(tmp_path / "run")[-1]["test_accuracy"] == 100
    assert succeeds("eval", tmp_path / "run", "--data", data).startswith("100.00% ")


@pytest.mark.skipif(not GLIBC, reason="sets glibc's malloc")
def test_the_command_reuses_a_steps_memory_and_gives_a_data_sets_back(run, data):
    script = """
import sys, psutil, torch
from soag_net.cli import main
main(sys.argv[1:])

def share_kept(count, size):
    before = psutil.Process().memory_info().rss
    tensors = [torch.ones(size, dtype=torch.uint8) for _ in range(count)]
    del tensors
    return (psutil.Process().memory_info().rss - before) / (count * size)

print(share_kept(1, 2**28), share_kept(16, 2**24))
"""
    command = python_command("-c", script, "eval", run, "--data", data, "--device", "cpu")
    printed = subprocess.check_output(command, env=os.environ | child_environment(), text=True)
    data_set, step = map(float, printed.splitlines()[-1].split())
    assert data_set < 0.1 and step > 0.8
