"""The allocator's settings for fair timing, and peak memory. On a CPU both need glibc."""

import ctypes
import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from soag_kernels.measure import GLIBC, MMAP_MAX, MMAP_THRESHOLD, keep_pages

POPULATE_WRITE = 23  # From mman.h, since Linux 5.14.
HEADROOM = 2**29
STRAY_FAULTS = 256  # More page faults than this in a turn mean that the heap has grown.
MAPPED = 2**16  # While a peak is measured, blocks of this size and more go back to the system when freed.

if GLIBC:
    import resource

    libc = ctypes.CDLL("libc.so.6")
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_size_t
    libc.malloc.argtypes = libc.sbrk.argtypes = libc.free.argtypes = libc.malloc_trim.argtypes = [ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


class Heap:
    """Keeps the whole heap resident, with room to grow. Warming up is not enough: aligned blocks wander through it."""

    faults = 0

    def fault_in(self) -> None:
        if GLIBC and resource.getrusage(resource.RUSAGE_SELF).ru_minflt - self.faults > STRAY_FAULTS:
            libc.free(libc.malloc(HEADROOM))
            for found in re.findall(r"^(\w+)-(\w+) .*\[heap\]$", Path("/proc/self/maps").read_text(), re.MULTILINE):
                start, end = (int(address, 16) for address in found)
                libc.madvise(start, end - start, POPULATE_WRITE)
        self.faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt if GLIBC else 0


@contextmanager
def pages_given_back() -> Iterator[None]:
    """Resident memory follows what is allocated. The heap's holes are filled first: a block there would stay."""
    libc.mallopt(MMAP_MAX, 2**16)
    libc.mallopt(MMAP_THRESHOLD, MAPPED)
    gc.collect()
    libc.malloc_trim(0)
    plugs = []
    for size in (MAPPED << 10, MAPPED << 5, MAPPED):
        while 0 < (address := libc.malloc(size)) < libc.sbrk(0):
            plugs.append(address)
        libc.free(address)
    try:
        yield
    finally:
        for address in plugs:
            libc.free(address)
        keep_pages()


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most that a call adds to the memory in use, results included. On a CPU, kernels' own scratch counts."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    if not GLIBC:
        return None
    with pages_given_back():
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size.
        before = status_bytes("VmRSS")
        call()
        return max(0, status_bytes("VmHWM") - before)
