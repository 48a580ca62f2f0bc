"""Trains several runs: one after another here, or side by side in processes that end when this one does."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from .errors import SoagError
from .machine import Machine
from .settings import Options, flag
from .training import train


def end_with_parent() -> None:
    """Only the parent can write to this process's input, so the input ends with it, even after kill -9."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)  # Files are replaced atomically, so any moment will do.

    threading.Thread(target=watch, daemon=True).start()


def _train_here(options: Options, folder: Path, name: Path, machine: Machine) -> str | None:
    print(f"\n{name}", flush=True)
    try:
        train(options, folder, True, machine)
    except SoagError as error:
        return f"{folder}: {error}"
    return None


def _train_in_a_process(options: Options, folder: Path, name: Path, machine: Machine, lifeline: int) -> str | None:
    options = options | {"out": folder, "resume": True, "threads": machine.threads, "device": machine.device}
    options |= {"data_dir": machine.data_dir, "end_with_parent": True} | ({"compile": True} if machine.compile else {})
    command = [sys.executable, "-m", "soag_net", "train", *(flag(*item) for item in options.items())]
    line = ""
    with subprocess.Popen(
        command, stdin=lifeline, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or ():
            print(f"{name}: {line}", end="", flush=True)
    return f"{folder}: exit status {process.returncode} after: {line.strip()}" if process.returncode else None


def train_all(pending: dict[Path, Options], out: Path, jobs: int, machine: Machine) -> list[str]:
    """Returns a line for each run that failed. One that diverges does not stop the others."""
    machine = replace(machine, threads=max(torch.get_num_threads() // jobs, 1))
    work = (pending.values(), pending, [folder.relative_to(out) for folder in pending])
    if jobs == 1:
        return list(filter(None, map(partial(_train_here, machine=machine), *work)))
    lifeline, our_end = os.pipe()
    pool = ThreadPoolExecutor(jobs)
    try:
        return list(filter(None, pool.map(partial(_train_in_a_process, machine=machine, lifeline=lifeline), *work)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        os.close(our_end)
        pool.shutdown()
        os.close(lifeline)
