"""The benchmark's own logic. Nothing here asserts on a time."""

import ctypes
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from bench import ROOT, gpu, limits, memory, suites, tables
from bench.entrants import Setting
from bench.results import FOLDER, Results, Row
from bench.routes import ROUTES
from bench.session import Contest
from bench.suites import Case
from bench.targets import verdicts

CPU = torch.device("cpu")
REHEARSAL = Setting(CPU, rehearsal=True)


def invented(chosen, **seconds):
    """Results in which every rival takes a second, but for those named."""
    results = Results("Some CPU", "cpu")
    run = results.begin(chosen, CPU, seed=0)
    for rows in results.suites.values():
        for row in rows:
            row.run = run
            facts = {"peak_bytes": 2**20, "saved_bytes": 1, "parameters": 1, "error": 0, "planned": "moments"}
            row.cells = {rival: {"seconds": [seconds.get(rival, 1.0)] * 3, **facts} for rival in row.case.rivals}
    return results


def test_command_times_rivals_and_merges_runs_into_one_file(tmp_path):
    pytest.importorskip("tqdm")
    path = tmp_path / "results.json"
    earlier = Results.resume(path, CPU, rehearsal=True)
    earlier.suites = invented({"plan": list(suites.plan())}).suites
    earlier.save(path)
    command = ["-m", "bench", "small", "--rehearse", "--device=cpu", "--match=1x8x4x4", f"--output={path}"]
    done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1×8×4×4, width 16, inference" in done.stdout
    results = Results.load(path)
    assert results.suites["plan"] == earlier.suites["plan"]
    timed = [row for row in results.suites["small"] if row.cells]
    assert len(timed) == 2
    assert all(len(cell["seconds"]) == 2 and cell["error"] < 2e-5 for row in timed for cell in row.cells.values())
    assert results.runs[timed[0].run]["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 8, 3, 3), ("eager", "fused", "fp32", "se"), precision="bf16", channels_last=True),
        Case((2, 8, 3, 3, 3), ("fused", "batch10", "pixels10"), channels_last=True),
        Case((2, 3, 8, 8), ("base", "eager", "fused"), kind="network", subject="resnet20"),
        *(Case((2, 8, 3, 3), ("eager", "fused"), kind="route", subject=route) for route in ROUTES),
    ],
    ids=lambda case: case.name,
)
def test_every_kind_of_rival_passes_its_check(case):
    contest = Contest(case, REHEARSAL)
    assert not contest.faults
    assert tuple(contest.jobs) == case.rivals
    assert all(("error" in cell) == (rival not in ("se", "base")) for rival, cell in contest.cells.items())


def test_a_wrong_rival_is_not_timed(spoil_pool):
    spoil_pool(lambda z: z * 1.01)
    contest = Contest(Case((2, 8, 3, 3), ("eager", "fused")), REHEARSAL)
    assert list(contest.jobs) == ["eager"]
    assert "relative errors above" in contest.cells["fused"]["fault"]


def test_a_rival_that_does_not_fit_is_marked(spoil_pool):
    spoil_pool(lambda _: torch.empty(2**60, dtype=torch.uint8))
    case = Case((2, 8, 3, 3), ("eager", "fused"))
    contest = Contest(case, REHEARSAL)
    assert not contest.faults
    assert tables.milliseconds("fused", Row(case, contest.cells)) == "out of memory"


@pytest.mark.skipif(not memory.GLIBC, reason="needs glibc")
def test_peak_memory_counts_malloc_and_not_what_was_freed_before(monkeypatch):
    monkeypatch.setattr(memory, "keep_pages", lambda: None)  # The tests that follow should give their pages back.

    def two_blocks_in_turn():
        for size in (2**24, 2**25):
            block = memory.libc.malloc(size)
            ctypes.memset(block, 1, size)
            memory.libc.free(block)

    torch.ones(2**25)
    assert memory.peak_bytes(two_blocks_in_turn, CPU) == pytest.approx(2**25, rel=0.1)


def test_random_shapes_follow_the_seed_and_stay_in_range():
    assert list(suites.untuned(1)) == list(suites.untuned(1)) != list(suites.untuned(2))
    for case in (case for seed in range(50) for case in suites.untuned(seed)):
        batch, channels, side, _ = case.shape
        assert 1 <= batch <= 128 and 8 <= channels <= 1024 and 6 <= side <= 80 and 64 <= case.width <= 512


def test_targets_are_met_missed_or_not_measured():
    results = invented({"paper": list(suites.paper()), "random": list(suites.untuned(0))}, eager=50, compiled=30)
    results.suites["random"][3].cells["compiled"] = {"note": "failed"}
    found = {verdict.name: (verdict.value, verdict.status) for verdict in verdicts(results)}
    assert found["128×16×32×32: over plain"] == (30, "missed")
    assert found["128×32×16×16, channels_last: over plain"] == (30, "met")
    assert found["Random shapes: over plain, worst"] == (None, "not measured")


def test_the_suites_hold_what_every_target_needs():
    results = invented(suites.default_suites(0) | suites.gpu_suites())
    results.facts["first_call"] = 1.0
    assert {verdict.status for verdict in verdicts(results)} == {"met", "missed"}


def test_limit_counts_necessary_bytes_and_operations():
    case = Case((2, 4, 5, 5), (), width=8, training=False)
    parameters, triangle = 2 * (8 * 4 + 8) + (8 * 4 + 4) + (4 * 4 + 4), 10
    operations = 2 * 2 * (25 * triangle + 8 * (triangle + 2 * 4) + 8 * 4 + 4 * 4)
    assert limits.necessary(case) == (2 * 800 + 4 * parameters, operations)
    assert limits.necessary(replace(case, training=True))[0] == 5 * 800 + 12 * parameters


def test_render_rewrites_only_marked_sections_and_draws(tmp_path):
    pytest.importorskip("matplotlib")
    from bench import render

    path, page = tmp_path / "results.json", tmp_path / "page.md"
    invented(suites.default_suites(0)).save(path)
    rest = "Prose.\n<!-- bench:gpu-paper -->kept<!-- /bench -->\n<!-- bench:small --> never closed\n"
    page.write_text(rest + "<!-- bench:paper -->stale<!-- /bench -->\nEnd.\n")
    render.main([str(path), f"--page={page}"])
    text = page.read_text(encoding="utf-8")
    assert text.startswith(rest) and text.endswith("<!-- /bench -->\nEnd.\n")
    assert "128×16×32×32" in text and "stale" not in text
    assert tables.rewrite(text, tables.sections(Results.load(path))) == text
    assert len(list((tmp_path / "images").glob("cpu-*.png"))) == 3


def test_results_are_never_mixed(tmp_path):
    invented({}).save(tmp_path / "other.json")
    with pytest.raises(SystemExit, match="from Some CPU"):
        Results.resume(tmp_path / "other.json", CPU, rehearsal=False)
    with pytest.raises(SystemExit, match="rehearsal measures nothing"):
        Results.resume(FOLDER / "any.json", CPU, rehearsal=True)


def test_gpu_command_keeps_the_outcomes_from_before_a_crash(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "pytestmark = pytest.mark.gpu\n"
        "def test_a(): pass\n"
        "def test_b(): assert False\n"
        "def test_c(): pytest.skip()\n"
        "def test_d(): os._exit(9)\n"
    )
    (tmp_path / "test_optional.py").write_text("import a_package_that_is_absent\n")
    outcomes = gpu.run_tests([str(tmp_path)], workers=1, seconds=600)
    assert list(outcomes.values()) == ["skipped", "passed", "failed", "skipped", "not reached", "failed"]


def test_gpu_command_loads_no_optional_package():
    code = "import sys, bench.gpu; print({'matplotlib', 'timm', 'xdist', 'soag_kernels._C'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "set()"
