import pytest
import torch
from routes import KERNELS, over

from soag_kernels import measure
from soag_kernels.__main__ import main
from soag_kernels.measure import PAPER_STAGES, exact_results, problem, saved_bytes
from soag_kernels.testing import assert_accurate, reference_of, results

CPU = torch.device("cpu")


def test_demo_reports_each_stage_and_trains(capsys):
    assert main(batch=2) == 0
    out = capsys.readouterr().out
    assert all(" x ".join(map(str, stage)) in out for stage in PAPER_STAGES)
    losses = [float(loss) for loss in out.split("random images:")[1].splitlines()[0].split()]
    assert losses[-1] < losses[0]
    assert out.endswith("Parity holds.\n")


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_demo_fails_when_the_layer_is_wrong(spoil_pool, capsys, factor):
    spoil_pool(lambda z: z * factor)
    assert main(batch=2) == 1
    assert capsys.readouterr().err.count("Parity FAILED") == len(PAPER_STAGES)


@over([target for target in KERNELS if target.form == "moments" and not target.interpreted])
def test_paper_stages_keep_a_fiftieth_of_the_references_memory(target):
    fused = reference = 0
    for stage in PAPER_STAGES:
        layer, x, _ = problem((128, *stage), 512, torch.device(target.device))
        fused += saved_bytes(layer, x)
        reference += 32 * saved_bytes(reference_of(layer, None), x[:4])  # It keeps the same for every sample.
    assert 0 < 50 * fused <= reference


def test_saved_bytes_counts_each_buffer_once_and_leaves_out_input_and_parameters():
    layer, x, _ = problem((2, 3, 4, 5), 8, CPU)
    projections, z, hidden, gate = 2 * 8 * 20, 8, 4, 3
    assert saved_bytes(reference_of(layer, None), x) == 2 * 4 * (projections + z + hidden + gate)


def test_exact_results_in_chunks_equal_those_of_the_whole_batch(monkeypatch):
    monkeypatch.setitem(measure.CHUNK_ELEMENTS, "cpu", 2 * 8 * 20)
    layer, x, dy = problem((5, 3, 4, 5), 8, CPU)
    assert_accurate(exact_results(layer, x, dy), results(reference_of(layer), x.double(), dy), torch.float64)
