"""The benchmark's own logic. Nothing here asserts on a time."""

import subprocess
import sys

import pytest
import torch
from routes import HAS_CUDA, HAS_TRITON, needs_extension

from soag_kernels import measure

pytest.importorskip("timm")

from bench import ROOT, gpu, render, suites, tables
from bench.__main__ import main
from bench.contest import contest
from bench.entrants import Setting
from bench.results import FOLDER, Results, Row
from bench.suites import GRAPH, PASSES, Case

CPU = torch.device("cpu")
REHEARSAL = Setting(CPU, rehearsal=True)
PAGE = ROOT / "docs" / "performance.md"


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(measure, "TURN_SECONDS", 0)


def invented(chosen, device="cpu", **seconds):
    """Results in which every rival takes a second, but for those named."""
    results = Results("Some CPU", device)
    run = results.begin(chosen, CPU, seed=0)
    facts = {"peak_bytes": 2**20, "saved_bytes": 1, "parameters": 1, "first_seconds": 7, "planned": "moments"}
    for row in (row for rows in results.suites.values() for row in rows):
        row.run = run
        row.cells = {rival: {"seconds": [seconds.get(rival, 1.0)] * 3, **facts} for rival in row.case.rivals}
    return results


def test_command_times_rivals_and_merges_runs_into_one_file(tmp_path, capsys):
    path = tmp_path / "results.json"
    earlier = Results.resume(path, CPU, rehearsal=True)
    earlier.suites = invented({"plan": list(suites.plan())}).suites
    earlier.save(path)
    assert main(["small", "--rehearse", "--device=cpu", "--match=1x8x4x4", f"--output={path}"]) == 0
    assert "| 1×8×4×4, width 16, inference" in capsys.readouterr().out
    results = Results.load(path)
    assert results.suites["plan"] == earlier.suites["plan"]
    timed = [row for row in results.suites["small"] if row.cells]
    assert len(timed) == 2
    assert all(len(cell["seconds"]) == 2 and cell["error"] < 2e-5 for row in timed for cell in row.cells.values())
    assert results.runs[timed[0].run]["versions"]["torch"] == torch.__version__


def test_compiling_alone_builds_the_compiled_rivals_and_saves_nothing(tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(Setting, "compile", lambda _, model: compiled.append(type(model).__name__) or model)
    options = ["--quick", "--match=16x32x32", "--compile-only", "--rehearse", "--device=cpu"]
    assert main([*options, f"--output={tmp_path / 'results.json'}"]) == 0
    assert compiled == ["SoAG", "Algebra"]
    assert list(tmp_path.iterdir()) == []


def assert_all_checked_and_timed(case, setting):
    cells = contest(case, setting)
    assert {rival: cell["fault"] for rival, cell in cells.items() if "fault" in cell} == {}
    assert {rival: len(cell["seconds"]) for rival, cell in cells.items()} == dict.fromkeys(case.rivals, 2)
    assert all(("error" in cell) == (rival not in ("se", "base")) for rival, cell in cells.items())
    return cells


@needs_extension
@pytest.mark.parametrize(
    "case",
    [
        Case((4, 8, 3, 3), ("eager", "fused", "se"), precision="bf16", channels_last=True),
        Case((4, 8, 3, 3), ("compiled", "algebra", "moments", "streamed"), batch_norm=True),
        Case((4, 3, 3, 3), ("algebra", "aten"), precision="autocast"),
        Case((2, 8, 3, 3, 3), ("fused", "relu"), gelu=True, training=False),
        Case((2, 3, 8), ("eager", "fused", "unmasked"), channel_dim=-1, masked=True),
        Case((8, 8, 3, 3), ("eager", "fused"), kind="head", subject="head", masked=True),
        Case((8, 3, 8, 8), ("base", "eager", "fused"), kind="network", subject="resnet20 with the head"),
        Case((8, 3, 8, 8), ("fused",), kind="network", subject="test_resnet with insert"),
    ],
    ids=lambda case: case.name,
)
def test_every_kind_of_rival_passes_its_check(case):
    cells = assert_all_checked_and_timed(case, REHEARSAL)
    assert all(cells[form]["form"] == form for form in suites.FORMS if form in cells)
    assert "aten" not in cells or cells["aten"]["backend"] == "aten"


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_each_triton_pass_is_checked_and_timed():
    setting = Setting(torch.device("cuda" if HAS_CUDA else "cpu"), rehearsal=True, interpreted=not HAS_CUDA)
    assert_all_checked_and_timed(suites.gpu_suites()["gpu-passes"][0], setting)


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 8, 3, 3), ("eager", "fused")),
        Case((8, 3, 8, 8), ("eager", "fused"), kind="network", subject="test_resnet with insert"),
    ],
    ids=lambda case: case.kind,
)
def test_a_wrong_rival_is_not_timed(spoil_pool, case):
    spoil_pool(lambda weight: weight.flip(0))
    cells = contest(case, REHEARSAL)
    assert [rival for rival in cells if "seconds" in cells[rival]] == ["eager"]
    assert "relative errors above" in cells["fused"]["fault"]


def test_a_rival_that_does_not_fit_fails_the_command_and_costs_its_own_cell(spoil_pool, tmp_path, capsys):
    spoil_pool(lambda _: torch.empty(2**60, dtype=torch.uint8))
    path = tmp_path / "results.json"
    assert (
        main(["small", "--rehearse", "--device=cpu", "--match=1x8x4x4, width 16, inference", f"--output={path}"]) == 1
    )
    assert "can't allocate memory" in capsys.readouterr().err
    row = Results.load(path).suites["small"][-1]
    assert tables.milliseconds("fused", row) == "failed" and row.seconds("eager") > 0


@pytest.mark.skipif(not measure.GLIBC, reason="needs glibc")
def test_peak_memory_counts_malloc_and_not_what_was_freed_before():
    """In a process of its own, as it changes malloc's settings."""
    code = """
import ctypes, torch
from bench import memory

def two_blocks_in_turn():
    for size in (2**24, 2**25):
        block = memory.libc.malloc(size)
        ctypes.memset(block, 1, size)
        memory.libc.free(block)

torch.ones(2**25)
print(memory.peak_bytes(two_blocks_in_turn, torch.device("cpu")))
"""
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) == pytest.approx(2**25, rel=0.1)


def test_random_shapes_follow_the_seed_and_stay_in_range():
    assert list(suites.untuned(1)) == list(suites.untuned(1)) != list(suites.untuned(2))
    for case in (case for seed in range(50) for case in suites.untuned(seed)):
        batch, channels, side, _ = case.shape
        assert 1 <= batch <= 128 and 8 <= channels <= 1024 and 6 <= side <= 80 and 64 <= case.width <= 512


def test_rows_of_a_suite_have_different_names():
    for cases in (suites.default_suites(0) | suites.gpu_suites()).values():
        assert len({case.name for case in cases}) == len(cases)


def test_ratios_cancel_a_drift_between_rounds():
    seconds = {"eager": [30, 60, 30], "compiled": [20, 40, 20], "fused": [1, 2, 2]}  # Plain medians would give 10.
    row = Row(Case((1, 1, 1), tuple(seconds)), {rival: {"seconds": times} for rival, times in seconds.items()})
    assert row.over_plain("fused", "") == 20


def test_the_weakest_rows_are_found_in_every_suite():
    results = invented(suites.default_suites(0), eager=3, compiled=2, algebra=2, streamed=2)
    results.suites["plan"][2].cells["streamed"]["seconds"] = [0.5] * 3
    results.suites["small"][3].cells["fused"]["seconds"] = [4] * 3
    results.suites["shapes"][0].cells["compiled"] = {"note": "failed"}
    first, second = ([cell.strip() for cell in line.split("|")] for line in render.weakest(results).splitlines()[2:4])
    assert (first[1], *first[4:6]) == ("2×128×7×7", "Moments forced / Streamed forced", "0.500×")
    assert (second[1], *second[4:6]) == ("1×2048×7×7", "Fused / Reference", "0.750×")


def test_a_gpus_tables_have_the_first_call_the_hosts_time_and_the_bandwidth_of_each_pass():
    found = render.sections(invented(suites.gpu_suites(), "cuda", se=0.25, **{"pool" + GRAPH: 2}))
    assert "7.00 |" in found["gpu-first-call"] and "4.00× |" in found["gpu-host"]
    assert "Ratios with CUDA graphs" in found["gpu-paper"] and "BatchNorm" in found["gpu-paper"]
    shares = found["gpu-passes"].split("\n\n")[-3].splitlines()[-1].split("|")[2:-1]
    assert dict(zip(list(PASSES)[1:], map(str.strip, shares), strict=True)) == {
        "pool": "25%",
        "scale": "100%",
        "scale_backward": "100%",
        "pool_backward": "150%",
    }


def test_render_rewrites_only_marked_sections_and_draws(tmp_path):
    pytest.importorskip("matplotlib")
    path, page = tmp_path / "results.json", tmp_path / "page.md"
    invented(suites.default_suites(0)).save(path)
    rest = "Prose.\n<!-- bench:gpu-paper -->kept<!-- /bench -->\n<!-- bench:shapes --> never closed\n"
    page.write_text(rest + "<!-- bench:paper -->stale<!-- /bench -->\nEnd.\n")
    render.main([str(path), f"--page={page}"])
    text = page.read_text(encoding="utf-8")
    assert text.startswith(rest) and text.endswith("<!-- /bench -->\nEnd.\n")
    assert "128×16×32×32" in text and "stale" not in text
    assert (tmp_path / "images" / "cpu-headline.png").read_bytes().startswith(b"\x89PNG")


def test_the_manual_has_the_stored_results():
    page = PAGE.read_text(encoding="utf-8")
    texts = render.sections(Results.load(FOLDER / "amd-epyc-2-threads.json"))
    assert {found[2] for found in render.SECTION.finditer(page)} >= set(texts)
    assert render.rewrite(page, texts) == page


def test_results_are_never_mixed(tmp_path):
    invented({}).save(tmp_path / "other.json")
    with pytest.raises(SystemExit, match="from Some CPU"):
        Results.resume(tmp_path / "other.json", CPU, rehearsal=False)
    with pytest.raises(SystemExit, match="rehearsal measures nothing"):
        Results.resume(FOLDER / "any.json", CPU, rehearsal=True)


@pytest.mark.parametrize(
    ("code", "seconds", "outcome"),
    [
        ("pass", 60, "passed"),
        ("import os; os._exit(9)", 60, "failed"),
        ("import time; time.sleep(60)", 0.2, "out of time"),
    ],
)
def test_a_gpu_stage_passes_fails_or_is_stopped(code, seconds, outcome):
    assert gpu.run(["-c", code], seconds) == outcome


def test_gpu_command_goes_on_after_a_failed_stage_and_says_so(monkeypatch, capsys):
    commands = []

    def run(command, seconds, **variables):
        commands.append((command, variables))
        return "failed" if "pytest" in command else "passed"

    monkeypatch.setattr(gpu, "run", run)
    assert gpu.main(["--rehearse", "--suites", "gpu-host"]) == 1
    assert "FAILED. tests: failed; first call: passed; benchmark: passed" in capsys.readouterr().out
    assert [command[-1] for command, _ in commands[1:]] == ["gpu-first-call", "gpu-host"]
    assert ["TRITON_CACHE_DIR" in variables for _, variables in commands] == [False, True, False]
    assert all(variables["TRITON_INTERPRET"] == "1" for _, variables in commands)
