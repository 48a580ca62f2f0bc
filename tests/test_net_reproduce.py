import json
import os
import shutil
import signal
import subprocess
from unittest import mock

import psutil
import pytest
from filelock import FileLock
from net_helpers import (
    SMALL,
    checkpoint,
    child_environment,
    fails,
    metrics,
    python_command,
    soag,
    succeeds,
    write_classes,
    write_set,
)

from soag_net import reproduce
from soag_net.experiments import EXPERIMENTS, row_options
from soag_net.machine import Machine
from soag_net.settings import resolve


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("sets") / "cifar100")


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(reproduce, "TIMED_STEPS", 1)


def grid(name, data, out, *extra):
    return ["reproduce", name, "--data", data, "--out", out, "--epochs", 2, "--batch-size", 16, *SMALL, *extra]


def table(path):
    lines = [line.split("|")[1:-1] for line in path.read_text().splitlines() if line.startswith("|")]
    header, _, *rows = [[cell.strip(" `") for cell in line] for line in lines]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


def test_every_row_of_every_grid_resolves():
    for experiment in EXPERIMENTS.values():
        rows = [resolve(row_options(row, experiment.options) | {"data": "set"}, "fp32") for row in experiment.rows]
        assert len({chosen.holdout for chosen in rows}) == 1
    assert EXPERIMENTS["forms"].options["holdout"] == 5000


def test_shared_gate_options_reach_our_rows_but_not_the_poster_or_plain_ones():
    shared = {"gate_norm": "batch", "epochs": 3}
    assert row_options("se_resnet32", shared) == {"model": "se_resnet32", "epochs": 3}
    assert row_options("control_resnet20", shared) == shared | {"model": "soag_resnet20", "layer": "first-order"}
    poster = row_options("poster_resnet20,width=8", shared)
    assert (poster["gate_norm"], poster["width"]) == ("none", 8)


def test_shared_head_options_reach_the_rows_that_have_a_use_for_them():
    shared = {"head_width": 8, "head_norm": "root"}
    assert row_options("resnet20", shared) == {"model": "resnet20"}
    assert row_options("resnet20,head=conv", shared) == {"model": "resnet20", "head": "conv", "head_width": 8}
    assert row_options("resnet20", shared | {"head": "second-order"}).items() > shared.items()
    assert row_options("poster_resnet20", {"head": "conv"})["head"] == "none"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("vgg", "vgg is not a model"),
        ("soag_resnet20,width=0", "got '0'"),
        ("soag_resnet20,depth=3", "--depth=3 is not a setting"),
        ("resnet20,width=8", "is for the soag_resnet models"),
        ("resnet20,head-width=8", "needs a --head"),
        ("resnet20,holdout=3", "same images"),
    ],
)
def test_a_bad_row_is_refused_before_any_run(data, tmp_path, row, message):
    assert message in fails(*grid("table1", data, tmp_path, "--models", "resnet20", row))
    assert not list(tmp_path.iterdir())


def test_parts_of_table1_add_up_and_report_the_last_epoch(data, tmp_path):
    succeeds(*grid("table1", data, tmp_path, "--models", "resnet20", "--seeds", 0, 1))
    for seed, scores in enumerate([(90, 60), (10, 63)]):
        folder = tmp_path / f"cifar100/resnet20/seed{seed}"
        rows = [row | {"test_accuracy": score} for row, score in zip(metrics(folder), scores, strict=True)]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "checkpoint.pt").unlink()  # Finished runs need no weights.

    printed = succeeds(*grid("table1", data, tmp_path, "--models", "resnet20", "control_resnet20"))
    assert printed.count("epoch 2/2") == 1
    cells = table(tmp_path / "table1.md")
    assert list(cells["resnet20"].values())[1:6] == ["61.50", "2.12", "0: 60.00, 1: 63.00", "68.20", "272,019"]
    assert list(cells) == ["resnet20", "control_resnet20"]
    assert all(
        (tmp_path / f"cifar100-{cost}.png").read_bytes().startswith(b"\x89PNG") for cost in ("parameters", "steps")
    )
    assert cells["control_resnet20"]["Spread"] == "" and float(cells["control_resnet20"]["Step / plain"]) > 0

    assert "--epochs=2, not --epochs=3" in fails(
        *grid("table1", data, tmp_path, "--models", "se_resnet20", "--epochs", 3)
    )
    other = write_set(tmp_path / "other/cifar100", seed=5)
    assert "other images" in fails(*grid("table1", other, tmp_path, "--models", "se_resnet20"))


@pytest.mark.parametrize(("suits", "flags"), [("fp32", []), ("bf16", ["--precision", "fp32"])])
def test_rows_trained_on_other_machines_are_timed_in_one_precision(data, tmp_path, monkeypatch, suits, flags):
    for row, precision in {"resnet20": "bf16", "se_resnet20": "fp32", "resnet20,precision=bf16": "fp32"}.items():
        monkeypatch.setattr(Machine, "precision", precision)
        succeeds(*grid("table1", data, tmp_path, "--models", row, "--skip", "timing"))
    monkeypatch.setattr(Machine, "precision", suits)
    with mock.patch.object(reproduce, "Trainer", wraps=reproduce.Trainer) as built:
        printed = succeeds(*grid("table1", data, tmp_path, "--skip", "training", *flags))
    timed = [(call.args[0].model, call.args[0].precision) for call in built.call_args_list]
    assert timed == [("resnet20", "fp32"), ("resnet20", "bf16"), ("se_resnet20", "fp32")]
    assert "eager, in fp32, on the CPU" in printed


def test_step_times_keep_their_ratios_when_the_machine_slows_down_within_a_round():
    quiet, busy = [100, 110, 130], [150, 165, 195]
    rounds = [quiet, quiet, [100, 110, 195], busy, busy]  # Plain medians would give 100, 110 and 195.
    times = reproduce.typical_times(rounds)
    assert [time / times[0] for time in times] == pytest.approx([1, 1.1, 1.3])


def test_figure2_runs_two_at_a_time_and_plots_the_widths(data, tmp_path, monkeypatch):
    for name, value in child_environment().items():
        monkeypatch.setenv(name, value)
    rows = ["soag_resnet20,width=4", "soag_resnet20,width=8"]
    printed = succeeds(*grid("figure2", data, tmp_path, "--models", *rows, "--jobs", 2, "--gate-bias", -1, "--no-flip"))
    assert printed.count("the CPU with 1 thread\n") == 2
    stored = [checkpoint(tmp_path / "cifar100" / row / "seed0")["settings"] for row in rows]
    assert [(each["width"], each["gate_bias"], each["flip"]) for each in stored] == [(4, -1, False), (8, -1, False)]
    assert all(float(table(tmp_path / "figure2.md")[row]["Step (ms)"]) > 0 for row in rows)
    assert (tmp_path / "cifar100-widths.png").read_bytes().startswith(b"\x89PNG")


def test_a_diverging_form_is_left_out_and_the_others_run(data, tmp_path):
    odd = shutil.copytree(data, tmp_path / "<b>*set*")
    rows = ["resnet20,lr=1e30", "sort_resnet20"]
    message = fails(*grid("forms", odd, tmp_path / "out", "--models", *rows, "--holdout", 6, "--skip", "timing"))
    assert "non-finite" in message
    cells, text = table(tmp_path / "out/forms.md"), (tmp_path / "out/forms.md").read_text()
    assert {row: list(cells[row]) for row in cells} == {rows[1]: ["Network", "Mean (%)", "By seed", "Parameters"]}
    assert "held-out accuracy" in text and r"## \<b\>\*set\*" in text


def test_a_shared_head_is_named_in_the_report_and_gets_no_figure_of_the_papers(data, tmp_path):
    command = grid("table1", data, tmp_path, "--models", "resnet20", "--skip", "timing", "--head-width", 8)
    assert "--head-width=8 applies to none of the rows" in fails(*command)
    printed = succeeds(*command, "--head", "conv")
    assert "`--head=conv --head-width=8`" in printed and "Paper" not in printed
    assert "--head=conv, not --head=none" in fails(*command[:-2])


def test_a_finished_grid_answers_only_for_its_own_data_and_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(write_classes(tmp_path / "v1/pets", 6))
    options = ["--models", "resnet20", "--skip", "timing"]
    succeeds(*grid("table1", ".", "runs", *options))
    report = table(tmp_path / "v1/pets/runs/table1.md")

    run = tmp_path / "v1/pets/runs/pets/resnet20/seed0"
    (run / "checkpoint.pt").unlink()
    for copy in ("pets/resnet20/seed0 copy", "pets/resnet20/seed7", "pets/resnet20 (1)/seed0", "pets 2/resnet20/seed0"):
        shutil.copytree(run, run.parents[2] / copy)
    again = soag(*grid("table1", ".", "runs", *options))  # Its plots are now inside the data.
    assert again.status == 0 and again.err.count("Leaving out") == 4 and "epoch 1/2" not in again.out
    assert table(tmp_path / "v1/pets/runs/table1.md") == report

    other = write_classes(tmp_path / "v2/pets", 6, seed=1)
    for skip in ([], ["training"]):
        assert "other images" in fails(*grid("table1", other, "runs", *options, *skip))
        assert "neither a folder" in fails(*grid("table1", tmp_path / "v3/pets", "runs", *options, *skip))
    assert "--epochs=2, not --epochs=3" in fails(*grid("table1", ".", "runs", *options, "training", "--epochs", 3))


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs kill -9")
def test_killing_the_command_ends_its_runs(data, tmp_path):
    args = grid("table1", data, tmp_path, "--models", "resnet20", "--jobs", 2, "--epochs", 100_000)
    # Runs that print nothing, as in a long epoch, are not ended by their closed output.
    (tmp_path / "sitecustomize.py").write_text("""
import os, sys, time
if "--end-with-parent" in sys.orig_argv:
    import soag_net.training
    soag_net.training.Run.finish = lambda run: (print("training", flush=True), time.sleep(600))
""")
    environment = os.environ | child_environment()
    environment["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    with subprocess.Popen(python_command("-m", "soag_net", *args), env=environment, stdout=subprocess.PIPE) as parent:
        line = parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.kill()
    held = FileLock(tmp_path / "cifar100/resnet20/seed0/.lock")
    try:
        assert line.strip().endswith(b"training") and len(children) == 1
        held.acquire(timeout=60)  # The system drops the run's lock when its process ends.
        held.release()
    except BaseException:
        for child in children:
            child.kill()
        raise
