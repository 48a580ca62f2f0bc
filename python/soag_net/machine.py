"""Where a run executes: the device, its memory, and the other processes under torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil  # type: ignore[import-untyped]
import torch
import torch.distributed as dist

from soag_kernels.measure import keep_pages

from .errors import SoagError

T = TypeVar("T")
MAX_WORKERS = 8
CONTAINER_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]


def host_memory() -> int:
    """Free bytes. psutil sees the host's, so a container's limit and `ulimit -v` are read as well."""
    process = psutil.Process()
    used, free = process.memory_info(), [psutil.virtual_memory().available]
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    free += [int(limit) - used.rss for limit in limits if limit.isdigit()]
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        free.append(limit - used.vms)
    return max(min(free), 0)


def reuse_memory() -> None:
    """Spares each CPU training step thousands of page faults. Call it before the first tensor is made."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks Linux for huge pages, from 2 MiB.
    keep_pages(below=32 * 2**20)  # glibc's highest threshold. Larger blocks, such as a data set, still go back.


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default, a GPU rounds the operands of fp32 convolutions to 10 bits."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def choose_device(name: str | None) -> torch.device:
    kind, _, index = (name or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind == "cpu" and not index:
        return torch.device("cpu")
    index = index or os.environ.get("LOCAL_RANK", "0")
    if kind != "cuda" or not index.isdecimal():
        raise SoagError(f"--device is {name}, expected cpu, cuda or cuda:N")
    if int(index) >= torch.cuda.device_count():
        raise SoagError(f"there is no cuda:{index}: PyTorch finds {torch.cuda.device_count()} GPUs here")
    torch.cuda.set_device(int(index))
    torch.backends.cudnn.benchmark = True  # A run has few shapes.
    return torch.device("cuda", int(index))


@dataclass
class Machine:
    device: torch.device
    data_dir: Path
    compile: bool = False
    threads: int | None = None  # As the user gave it.
    rank: int = 0
    processes: int = 1

    @property
    def precision(self) -> str:
        """bf16 where there are instructions for it. Emulated, it is slower than fp32."""
        if self.device.type == "cuda":
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"

    def describe(self) -> str:
        threads = torch.get_num_threads()
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"the CPU with {threads} thread{'s' * (threads > 1)}"

    @property
    def workers(self) -> int:
        """The processes that decode streamed images. On a CPU they share the cores with the network."""
        if self.device.type == "cuda":
            return min((os.cpu_count() or 1) // self.processes, MAX_WORKERS)
        return min(torch.get_num_threads() // 2, MAX_WORKERS)

    def free_memory(self, *, on_host: bool = True) -> int:
        """Bytes for each process on the device, and on the host if they pass through it."""
        free = [torch.cuda.mem_get_info(self.device)[0]] if self.device.type == "cuda" else []
        if on_host or not free:
            free.append(host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        return min(free)

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Joins the other processes, if torchrun started any."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield
            return
        dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.rank, self.processes = dist.get_rank(), dist.get_world_size()
        try:
            yield
        finally:
            dist.destroy_process_group()

    def on_first(self, job: Callable[..., T], *args: Any) -> T:
        """Runs `job` in the first process only, and gives every process its result or its error."""
        if self.processes == 1:
            return job(*args)
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [job(*args)]
            except (SoagError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def mean(self, value: torch.Tensor) -> float:
        """The mean of a scalar over the processes."""
        total = value.clone()
        if self.processes > 1:
            dist.all_reduce(total)
        return total.item() / self.processes
