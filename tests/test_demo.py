import gc
from itertools import groupby

import pytest
import torch
from routes import KERNELS, over

from soag_kernels import SoAG, fuse, measure
from soag_kernels.__main__ import main
from soag_kernels.measure import PAPER_STAGES, exact_results, problem, saved_bytes, take_turns
from soag_kernels.testing import assert_accurate, reference_of, results

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(measure, "TURN_SECONDS", 0)


def test_demo_reports_each_stage_and_trains(capsys):
    assert main(batch=2) == 0
    out = capsys.readouterr().out
    assert all(" x ".join(map(str, stage)) in out for stage in PAPER_STAGES)
    losses = [float(loss) for loss in out.split("random images:")[1].splitlines()[0].split()]
    assert losses[-1] < losses[0]
    assert out.endswith("Parity holds.\n")


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_demo_fails_when_the_layer_is_wrong(spoil_pool, capsys, factor):
    spoil_pool(lambda weight: weight * factor)
    assert main(batch=2) == 1
    assert capsys.readouterr().err.count("Parity FAILED") == len(PAPER_STAGES)


@over([target for target in KERNELS if target.form == "moments" and not target.interpreted])
def test_paper_stages_keep_a_fiftieth_of_the_references_memory(target):
    fused = reference = 0
    for stage in PAPER_STAGES:
        layer, x = SoAG(stage[0], device=target.device), torch.randn(128, *stage, device=target.device)
        reference += 32 * saved_bytes(layer, x[:4])  # It keeps the same for every sample.
        with target.forced():
            fused += saved_bytes(fuse(layer), x)
    assert 0 < 50 * fused <= reference


def test_saved_bytes_counts_each_buffer_once_and_leaves_out_input_and_parameters():
    projections, z, hidden, sigmoid, factor = 2 * 8 * 20, 8, 4, 3, 3
    assert saved_bytes(SoAG(3, 8), torch.randn(2, 3, 4, 5)) == 2 * 4 * (projections + z + hidden + sigmoid + factor)


@pytest.mark.parametrize("norm_layer", [None, torch.nn.BatchNorm1d])
def test_exact_results_in_chunks_equal_those_of_the_whole_batch(monkeypatch, norm_layer):
    monkeypatch.setitem(measure.CHUNK_ELEMENTS, "cpu", 2 * 8 * 20)
    layer = SoAG(3, 8, norm_layer=norm_layer)
    (x, dy), exact, mask = problem(layer, (5, 3, 4, 5)), reference_of(layer), torch.rand(5, 4, 5) < 0.7
    whole = results(exact, x.double(), dy, lambda x: exact(x, mask))
    assert_accurate(exact_results(exact, x, dy, mask), whole, torch.float64)


def test_jobs_are_warmed_up_and_then_take_turns(monkeypatch):
    """On a clock that only the jobs move. A job's first call is slow, as a compiled one's is."""
    calls = []

    def job(name, seconds):
        return lambda: calls.append((name, seconds if (name, 9) in calls else 9))

    monkeypatch.setattr(measure, "TURN_SECONDS", 1)
    monkeypatch.setattr(measure.time, "perf_counter", lambda: sum(seconds for _, seconds in calls))
    times = take_turns({"slow": job("slow", 2), "quick": job("quick", 0.25)}, 3, CPU)
    assert times == {"slow": [2] * 3, "quick": [0.25] * 3}
    turns = [(name, len(list(turn))) for name, turn in groupby(name for name, _ in calls)]
    assert turns == [("slow", 2), ("quick", 5), *[("slow", 1), ("quick", 5)] * 3]
    assert gc.isenabled()
