"""Small generated image folders, and the `soag` command in this process or a real one."""

import contextlib
import csv
import io
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from PIL import Image

import soag_kernels
import soag_net
from soag_net.cli import main
from soag_net.data import load_data
from soag_net.machine import Machine
from soag_net.settings import resolve
from soag_net.trainer import Trainer

COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
SMALL = ["--image-size", 8, "--device", "cpu", "--threads", 1]
CPU = Machine(torch.device("cpu"), Path("unused"))


def write_classes(folder, count, colours=COLOURS, seed=0):
    random = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = colour + random.integers(-40, 40, (8, 8, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{seed}-{index}.png")
    return folder


def write_set(folder, seed=0, count=10):
    write_classes(folder / "train", count, seed=seed)
    write_classes(folder / "test", 4, seed=seed + 1)
    return folder


def settings(**options):
    return resolve({"model": "resnet20", "data": "set", "image_size": 8} | options, "fp32")


def load(folder, **options):
    return load_data(str(folder), settings(**options), CPU)


def soag(*args, curves=False):
    """Drawing a run's `curves` takes longer than a small epoch, so it is left out unless asked for."""
    out, err, threads = io.StringIO(), io.StringIO(), torch.get_num_threads()
    # The allocator's settings would outlast the command, in a process that runs other tests.
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), mock.patch("soag_net.machine.reuse_memory"):
        try:
            with contextlib.nullcontext() if curves else mock.patch("soag_net.runs.plot_curves", return_value=b""):
                status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        finally:
            torch.set_num_threads(threads)
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def succeeds(*args, **options):
    result = soag(*args, **options)
    assert result.status == 0, result.err
    return result.out


def fails(*args):
    result = soag(*args)
    assert result.status != 0
    return result.err


def train_args(data, out, *extra, model="resnet20", epochs=1):
    return ["train", "--model", model, "--data", data, "--epochs", epochs, "--out", out, *SMALL, *extra]


def python_command(*args):
    return [sys.executable, *map(str, args)]


def child_environment():
    """Lets a real process import the packages that are under test here."""
    roots = [str(Path(package.__file__).parents[1]) for package in (soag_kernels, soag_net)]
    return {"PYTHONPATH": os.pathsep.join(roots), "OMP_NUM_THREADS": "1"}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def assert_same_run(got, want):
    assert metrics(got) == metrics(want)
    torch.testing.assert_close(checkpoint(got)["model"], checkpoint(want)["model"], rtol=0, atol=0)


def stop_after_first_epoch(*args):
    step, saved = Trainer.step, Path(args[args.index("--out") + 1], "metrics.jsonl")

    def interrupted(*arguments):
        if saved.exists():
            raise KeyboardInterrupt
        return step(*arguments)

    with mock.patch.object(Trainer, "step", interrupted):
        assert soag(*args).status == 130


def onnx_and_predict(run, folder, scratch):
    """The probabilities of the images in `folder`, from the exported file in ONNX Runtime and from `soag predict`."""
    import onnxruntime

    succeeds("export", run, scratch / "model.onnx")
    succeeds("predict", run, folder, "--csv", scratch / "labels.csv", "--device", "cpu")
    _, *rows = csv.reader((scratch / "labels.csv").read_text(encoding="utf-8").splitlines())
    session = onnxruntime.InferenceSession(scratch / "model.onnx", providers=["CPUExecutionProvider"])
    classes, model = json.loads(session.get_modelmeta().custom_metadata_map["classes"]), soag_net.load(run)
    images = np.stack([model.prepare(row[0]) for row in rows])
    exported = [session.run(["probabilities"], {"images": batch})[0] for batch in (images[:1], images[1:])]
    return np.concatenate(exported), np.array([[float(row[row.index(name) + 1]) for name in classes] for row in rows])
