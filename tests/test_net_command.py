import errno
import functools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from net_helpers import (
    CPU,
    assert_same_run,
    checkpoint,
    child_environment,
    fails,
    metrics,
    python_command,
    settings,
    soag,
    stop_after_first_epoch,
    succeeds,
    train_args,
    write_set,
)
from PIL import Image

import soag_net
from soag_kernels.measure import GLIBC
from soag_net import machine, runs
from soag_net.cli import build_parser
from soag_net.heads import RootNorm
from soag_net.machine import Machine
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
    printed = succeeds(*soag_args(data, out), curves=True)
    assert len(re.findall(r"^epoch \d/3 .*test accuracy .* images/s$", printed, re.MULTILINE)) == 3
    assert "\nclasses: blue, green, red\n" in printed
    return out


def test_a_run_learns_and_records_itself(run):
    rows, saved = metrics(run), checkpoint(run)
    assert [row["epoch"] for row in rows] == [1, 2, 3]
    assert rows[-1]["train_loss"] < rows[0]["train_loss"] and rows[-1]["test_accuracy"] == 100
    assert (saved["format_version"], saved["classes"]) == (2, ["blue", "green", "red"])
    assert (saved["settings"]["width"], saved["settings"]["lr"]) == (16, 0.2)
    assert [group["weight_decay"] for group in saved["resume"]["optimizer"]["param_groups"]] == [5e-4, 0]
    with Image.open(run / "curves.png") as curves:
        assert curves.width > 500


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
        (["--head-width", 8], "--head-width=8 needs a --head"),
        (["--head-norm", "root"], "--head-norm=root needs a --head"),
        (["--head", "conv", "--head-norm", "layer"], "--head-norm=layer is not for --head conv"),
        (["--model", "soag_resnet32", "--layer", "none"], "is --model resnet32"),
        (["--data", ""], "--data: it is empty"),
        (["--out", ""], "--out: it is empty"),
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


def test_a_tilde_after_an_equals_sign_is_the_home_folder(data, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    args = build_parser().parse_args(["train", "--data=~/a", "--data-dir=~/b", "--out=~/c", "--init=~/d"])
    assert list(map(Path, (args.data, args.data_dir, args.out, args.init))) == [tmp_path / name for name in "abcd"]


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)])
def test_running_out_of_memory_gives_advice(data, tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(Trainer, "step", lambda *arguments: allocate())
    assert fails(*train_args(data, tmp_path)) == "soag: error: ran out of memory; lower --batch-size or --image-size\n"


def test_a_head_with_dropout_is_built_as_asked_and_resumes_exactly_under_muon(data, tmp_path):
    head = ["--head", "second-order", "--head-width", 24, "--head-norm", "root", "--last-channels", 8, "--dropout", 0.5]
    head += ["--recipe", "muon"]
    succeeds(*train_args(data, tmp_path / "whole", *head, epochs=2))
    stop_after_first_epoch(*train_args(data, tmp_path / "broken", *head, epochs=2))
    succeeds(*train_args(data, tmp_path / "broken", "--resume", epochs=2))
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    network = soag_net.load(tmp_path / "whole").network
    assert (network.head.proj_a.weight.shape[:2], type(network.head.norm), network.dropout.p) == (
        (24, 8),
        RootNorm,
        0.5,
    )


@pytest.mark.parametrize(("flags", "precision"), [([], "bf16"), (["--precision", "fp32"], "fp32")])
def test_a_bf16_run_resumes_on_hardware_without_bf16(data, tmp_path, monkeypatch, flags, precision):
    stop_after_first_epoch(*train_args(data, tmp_path, "--recipe", "muon", "--precision", "bf16", epochs=2))
    (first,) = metrics(tmp_path)
    monkeypatch.setattr(Machine, "precision", "fp32")
    result = soag("train", "--out", tmp_path, "--resume", "--device", "cpu", *flags)
    assert result.status == 0 and f"{precision} on the CPU" in result.out
    assert ("--precision fp32" in result.err) == (precision == "bf16")
    assert metrics(tmp_path)[:-1] == [first]
    assert checkpoint(tmp_path)["settings"]["precision"] == precision


def test_muon_takes_the_steps_of_torchs_own():
    muon = Trainer(settings(recipe="muon", head="second-order", precision="bf16"), 3, CPU).muon
    start = [matrix.clone() for matrix in muon.param_groups[0]["params"]]
    theirs = [matrix.clone() for matrix in start]
    optimizer = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.05, momentum=0.9)
    for _ in range(3):
        for weight, matrix in zip(muon.filters, theirs, strict=True):
            weight.grad = torch.randn_like(weight)
            matrix.grad = weight.grad.permute(0, 2, 3, 1).reshape(matrix.shape).clone()
        muon.step_at(0.2)
        optimizer.step()
    for got, want, old in zip(muon.param_groups[0]["params"], theirs, start, strict=True):
        assert (got - want).norm() < 2e-2 * (want - old).norm()  # Both iterate in bf16.


@pytest.mark.parametrize("head", ["none", "second-order", "conv"])
def test_muon_takes_the_filters_of_the_stages_and_the_head_and_sgd_takes_the_rest(head):
    trainer = Trainer(settings(model="soag_resnet20", width=8, recipe="muon", head=head), 3, CPU)
    names = {weight: name for name, weight in trainer.model.named_parameters()}
    filters = [names[weight] for weight in trainer.muon.filters]
    others = [names[weight] for group in trainer.optimizer.param_groups for weight in group["params"]]
    assert sorted(filters + others) == sorted(names.values())
    assert len(filters) == 20 + {"none": 0, "second-order": 2, "conv": 1}[head]
    before = [weight.detach().clone() for weight in trainer.muon.filters]
    trainer.step(torch.randn(4, 3, 8, 8), torch.tensor([0, 1, 2, 0]), lr=0.1)
    decay = 1 - 0.1 * 10 * 5e-4
    assert all((new - decay * old).norm() > 1e-3 for new, old in zip(trainer.muon.filters, before, strict=True))
    assert all(weight.grad is None for weight in names)


def test_the_schedules():
    paper = settings(recipe="paper")
    assert (paper.epochs, paper.batch_size, paper.weight_decay) == (250, 64, 1e-4)
    rates = [learning_rate(paper, step, 2500, 64) for step in (0, 799, 800, 1599, 1600, 2400)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.0001])
    rates = [learning_rate(settings(), step, 1000, 128) for step in (0, 200, 600, 999)]
    assert rates == pytest.approx([0, 0.2, 0.1, 0], abs=1e-3)
    assert learning_rate(settings(), 200, 1000, 16) == pytest.approx(rates[1] / 8)
    assert learning_rate(settings(), 4, 25, 128) == pytest.approx(0.01)  # A short run climbs no faster than a long one.


def test_a_very_small_batch_gets_a_smaller_rate_unless_one_is_given():
    assert [settings(batch_size=size).lr for size in (4, 16, 32, 256)] == [0.00625, 0.025, 0.2, 0.2]
    assert settings(batch_size=4, lr=0.2).lr == 0.2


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
