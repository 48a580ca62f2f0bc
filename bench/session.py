"""Runs suites through pytest-benchmark, with the rivals of a case in turns, and saves each row as it ends."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor

from soag_kernels.measure import keep_pages, synchronize

from . import memory
from .entrants import KINDS, Entrant, Setting
from .results import Results, Row
from .routes import Job
from .suites import GRAPH, Case

TURN_SECONDS = 0.025  # A rival's turn is as many calls as fit in this, and at least one.
GPU_SAMPLE_SECONDS = 0.005  # On a GPU, calls are queued for this long between synchronisations.
STRAY_FAULTS = 256  # More page faults than this in a turn mean that the heap has grown.


class Turn(NamedTuple):
    suite: str
    case: Case
    round: int
    rival: str


def captured(job: Job) -> Job:
    """Replays `job` from a CUDA graph. As PyTorch asks, it is first warmed up on a side stream."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            job()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        outputs = job()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return outputs

    return replay


class Contest:
    """One case's rivals. Each is built, checked and warmed up before any is timed."""

    def __init__(self, case: Case, setting: Setting) -> None:
        self.setting, self.cells = setting, {rival: dict[str, Any]() for rival in case.rivals}
        self.jobs: dict[str, tuple[Job, float]] = {}
        self.faults: dict[str, Exception] = {}
        builder = cache(lambda: KINDS[case.kind](case.shrunk() if setting.rehearsal else case, setting))
        # This also keeps the entrants alive: a CUDA graph does not own the tensors that it reads.
        self.entrant: Callable[[str], Entrant] = cache(lambda rival: builder()(rival))
        for rival in case.rivals:
            with self.noting_faults(rival):
                self.admit(rival, case.memory)
        self.fault_in()
        with torch.compiler.set_stance("fail_on_recompile"):
            for rival in list(self.jobs):
                with self.noting_faults(rival):
                    self.warm_up(rival)

    def fault_in(self) -> None:
        if self.setting.device.type == "cpu" and not self.setting.rehearsal:
            memory.fault_in()

    @contextmanager
    def noting_faults(self, rival: str) -> Iterator[None]:
        """One rival's failure costs its own cell only."""
        try:
            yield
        except Exception as error:
            self.jobs.pop(rival, None)
            self.cells[rival] = {"note": "out of memory"}
            if not memory.is_out_of_memory(error):
                self.cells[rival] = {"note": "failed", "fault": f"{type(error).__name__}: {error}"[:500]}
                self.faults[rival] = error

    def admit(self, rival: str, peak: bool) -> None:
        entrant, cell = self.entrant(rival.removesuffix(GRAPH)), self.cells[rival]
        graphed = rival.endswith(GRAPH)
        job = captured(entrant.job) if graphed and self.setting.device.type == "cuda" else entrant.job
        outputs = job()
        cell |= entrant.facts | ({"error": entrant.check(outputs)} if entrant.check else {})
        del outputs
        if peak and not graphed and (found := memory.peak_bytes(job, self.setting.device)) is not None:
            cell["peak_bytes"] = found
        self.jobs[rival] = job, TURN_SECONDS

    def warm_up(self, rival: str) -> None:
        """Finds about how long a call takes."""
        job, times = self.jobs[rival][0], list[float]()
        while not self.setting.rehearsal and (len(times) < 2 or sum(times) < TURN_SECONDS):
            start = time.perf_counter()
            self.run(job, 1)
            times.append(time.perf_counter() - start)
        self.jobs[rival] = job, min(times, default=TURN_SECONDS)

    def run(self, job: Job, calls: int) -> None:
        for _ in range(calls):
            job()
        synchronize(self.setting.device)

    def take_turn(self, rival: str, benchmark: Any) -> None:
        if rival in self.faults:
            raise self.faults.pop(rival)
        with self.noting_faults(rival):
            if rival in self.jobs:
                job, estimate = self.jobs[rival]
                calls = max(1, round(GPU_SAMPLE_SECONDS / estimate)) if self.setting.device.type == "cuda" else 1
                samples = max(1, round(TURN_SECONDS / estimate / calls))
                before = memory.page_faults()
                # A short call runs once untimed, as the rival before it has emptied the caches.
                benchmark.pedantic(self.run, (job, calls), rounds=samples, warmup_rounds=int(samples > 1))
                self.cells[rival].setdefault("seconds", []).append(float(f"{benchmark.stats['median'] / calls:.4g}"))
                if memory.page_faults() - before > STRAY_FAULTS:
                    self.cells[rival]["rounds_with_page_faults"] = (
                        self.cells[rival].get("rounds_with_page_faults", 0) + 1
                    )
                    self.fault_in()
                return
        if rival in self.faults:
            raise self.faults.pop(rival)
        pytest.skip(self.cells[rival]["note"])


class Session:
    """The pytest plugin that supplies `timing.py` with its turns."""

    def __init__(self, results: Results, path: Path, setting: Setting, on_row: Callable[[str, Row], object]) -> None:
        self.results, self.path, self.setting, self.on_row = results, path, setting, on_row
        self.turns: list[Turn] = []
        self.current: Contest | None = None
        self.run_name = ""

    def rounds(self, case: Case) -> int:
        return 2 if self.setting.rehearsal else case.rounds

    def run(self, suites: Mapping[str, Sequence[Case]], wanted: Sequence[tuple[str, Case]], **details: object) -> int:
        """Measures the `wanted` cases of these suites, and returns pytest's exit status."""
        self.run_name = self.results.begin(suites, self.setting.device, **details)
        self.turns = [
            Turn(suite, case, index, rival)
            for suite, case in wanted
            for index in range(self.rounds(case))
            for rival in case.rivals
        ]
        torch.backends.cudnn.benchmark = True
        keep_pages()
        if self.setting.device.type == "cpu":
            memory.refuse_more_than_is_free()
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        os.environ.pop("PYTEST_ADDOPTS", None)
        here = Path(__file__).parent
        options = ["-c", os.devnull, f"--rootdir={here}", "-qq", "-s", "--tb=short", "--disable-warnings"]
        options += ["-p", "no:cacheprovider", "-p", "pytest_benchmark.plugin", "--benchmark-quiet"]
        return pytest.main([str(here / "timing.py"), *options, "--benchmark-disable-gc"], plugins=[self])

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        names = [f"{turn.suite} {turn.case.name} round {turn.round} {turn.rival}" for turn in self.turns]
        metafunc.parametrize("turn", self.turns, ids=[name.replace("×", "x") for name in names])

    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        return None if report.failed else ("", "", "")  # No dots.

    @pytest.fixture
    def contest(self, turn: Turn) -> Iterator[Contest]:
        suite, case, index, rival = turn
        if self.current is None:
            torch.compiler.reset()
            memory.release()
            self.current = Contest(case, self.setting)
        yield self.current
        if (index + 1, rival) == (self.rounds(case), case.rivals[-1]):
            row = next(row for row in self.results.suites[suite] if row.case == case)
            row.cells, row.run, self.current = self.current.cells, self.run_name, None
            self.results.save(self.path)
            self.on_row(suite, row)
