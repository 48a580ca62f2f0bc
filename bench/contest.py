"""Measures one case. Every rival is built and checked before any is timed, and then they take turns."""

import gc
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from soag_kernels.measure import seconds_each, take_turns

from . import memory
from .entrants import KINDS, Entrant, Job, Setting
from .suites import COMPILED, GRAPH, Case


def captured(job: Job) -> Job:
    """Replays `job` from a CUDA graph. As PyTorch asks, it is first warmed up on a side stream."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            job()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        outputs = job()

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return outputs

    return replay


def admit(entrant: Entrant, device: torch.device, graphed: bool, peak: bool) -> tuple[Job, dict[str, Any]]:
    """The job to time and what is known of it so far, or an exception if its result is wrong."""
    job = captured(entrant.job) if graphed and device.type == "cuda" else entrant.job
    outputs: list[Tensor] = []
    cell: dict[str, Any] = {"first_seconds": round(seconds_each(lambda: outputs.extend(job()), device), 3)}
    if entrant.check:
        cell["error"] = float(f"{entrant.check(outputs):.2g}")
    outputs.clear()
    if peak and not graphed and (found := memory.peak_bytes(job, device)) is not None:
        cell["peak_bytes"] = found
    return job, {**cell, **entrant.facts()}


def failure(error: Exception) -> dict[str, str]:
    return {"note": "failed", "fault": f"{type(error).__name__}: {error}"[:500]}


def contest(case: Case, setting: Setting, timed: bool = True) -> dict[str, dict[str, Any]]:
    """Each rival's cell. One that cannot be built, or is wrong, costs its own cell only. Untimed, it only compiles."""
    case, device = case.shrunk() if setting.rehearsal else case, setting.device
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    builder = cache(lambda: KINDS[case.kind](case, setting))
    # This also keeps the entrants alive: a CUDA graph does not own the tensors that it reads.
    entrant: Callable[[str], Entrant] = cache(lambda rival: builder()(rival))
    jobs: dict[str, Job] = {}
    cells: dict[str, dict[str, Any]] = {}
    for rival in [rival for rival in case.rivals if timed or rival.removesuffix(GRAPH) in COMPILED]:
        try:
            built = entrant(rival.removesuffix(GRAPH))
            jobs[rival], cells[rival] = admit(built, device, rival.endswith(GRAPH), timed and case.memory)
        except Exception as error:
            cells[rival] = failure(error)
    if not (timed and jobs):
        return cells
    between = memory.Heap().fault_in if device.type == "cpu" and not setting.rehearsal else lambda: None
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            times = take_turns(jobs, case.rounds, device, between)
    except Exception as error:
        return cells | {rival: failure(error) for rival in jobs}
    return cells | {rival: cells[rival] | {"seconds": [float(f"{t:.4g}") for t in times[rival]]} for rival in times}
