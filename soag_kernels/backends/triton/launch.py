"""Launches that are planned once and then replayed, on the right device and its current stream."""

import functools
import math
import warnings
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.knobs import compilation, runtime

from ...operands import Problem, precise
from .tiles import Tile, cdiv, multiprocessors

ALIGNMENT = 16  # Bytes. Triton compiles one kernel for pointers that are multiples of this, and one for the rest.
low_bits = (ALIGNMENT - 1).__and__
ABSENT = -1  # The address of None. It is odd, unlike that of any tensor that a pass may go without.
MOMENTUM = object()  # Stands for the one scalar that may change from call to call.
Starter = Callable[..., None]


class Buffer(NamedTuple):
    """What a pointer argument gets: one of a call's tensors, or with `dtype` some of its bytes."""

    tensor: str
    offset: int = 0
    size: int = 0
    dtype: torch.dtype | None = None

    def within(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or self.dtype is None:
            return tensor
        return tensor.view(-1).view(torch.uint8)[self.offset : self.offset + self.size].view(self.dtype)


class Workspace:
    """Lays buffers out in one tensor of `size` bytes."""

    def __init__(self, tensor: str) -> None:
        self.tensor, self.size = tensor, 0

    def take(self, dtype: torch.dtype, *shape: int) -> Buffer:
        buffer = Buffer(self.tensor, cdiv(self.size, ALIGNMENT) * ALIGNMENT, math.prod(shape) * dtype.itemsize, dtype)
        self.size = buffer.offset + buffer.size
        return buffer


class Launch(NamedTuple):
    kernel: Any
    programs: int  # On a 1-D grid, as the other axes end at 65,535.
    tile: Tile
    arguments: tuple[Any, ...]
    only_for: tuple[str, ...]  # If there are any, it is skipped when all of these tensors are None.


def run(launch: Launch, arguments: list[Any]) -> Any:
    """Runs a kernel through Triton's dispatcher. Returns the compiled kernel, or None if it was interpreted."""
    # With no `maxnreg`, ptxas spills a few registers here and there to reach an occupancy of its own choosing.
    options = {"num_warps": launch.tile.warps, "num_stages": launch.tile.stages, "maxnreg": 255}
    return launch.kernel[(launch.programs,)](*arguments, **options)


def dispatch(launch: Launch, arguments: list[Any]) -> Starter | None:
    """`run`, which returns what starts the same kernel directly."""
    compiled = run(launch, arguments)
    return None if compiled is None else compiled[launch.programs, 1, 1]


class Chain:
    """The launches of one pass. A call gives it the tensors that `names` lists, in the problem's types, or None.

    A kernel's arguments are found by name: `x_ptr` is the buffer "x", or None if there is none, `BLOCK_C` and its like
    come from the tile, and the rest from `scalars`.
    """

    def __init__(self, problem: Problem, scalars: dict[str, Any], names: tuple[str, ...], **buffers: Buffer) -> None:
        self.problem, self.scalars, self.names = problem, scalars, (*names, "scratch")
        self.device = problem.device.index if problem.device.type == "cuda" else -1
        self.multiprocessors = multiprocessors(self.device)
        self.buffers = {name: Buffer(name) for name in names} | buffers
        self.scratch = Workspace("scratch")
        self.launches: list[Launch] = []
        self.replays: dict[tuple[Any, ...], tuple[list[tuple[int, int]], list[Any], list[tuple[Starter, Any]]]] = {}

    def temporary(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> None:
        """Adds a buffer that lasts for one call, in the precise type by default."""
        self.buffers[name] = self.scratch.take(dtype or precise(self.problem.dtype), *shape)

    def add(self, kernel: Any, programs: int, tile: Tile, only_for: tuple[str, ...] = (), **given: Any) -> None:
        """Appends a launch. `given` adds scalars, and points arguments at other buffers: `z="shares"`, or `z=None`."""
        scalars = self.scalars | tile.blocks() | given
        arguments = [
            self.buffers.get(given.get(name[:-4], name[:-4])) if name.endswith("_ptr") else scalars[name]
            for name in kernel.arg_names
        ]
        self.launches.append(Launch(kernel, programs, tile, tuple(arguments), only_for))

    def __call__(self, x: Tensor, *others: Tensor | None, momentum: float = 0.0) -> None:
        """Triton's dispatcher takes longer than these kernels run, so a call skips it if it would choose as before.

        It chooses by the device, the scalars and the types, which a chain fixes, and by what is in `key`. A hook on
        the compiler's stages may change its choice at any time.
        """
        device = self.device
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(x, *others, momentum=momentum)
        tensors = x, *others, x.new_empty(self.scratch.size, dtype=torch.uint8)
        addresses = [ABSENT if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = *map(low_bits, addresses), runtime.debug, compilation.instrumentation_mode
        if runtime.add_stages_inspection_hook is not None:
            return self.record(None, tensors, momentum)
        if (replay := self.replays.get(key)) is None:
            return self.record(key, tensors, momentum)
        places, constants, steps = replay
        values = [momentum, *[addresses[index] + offset for index, offset in places], *constants]
        stream = triton.runtime.driver.active.get_current_stream(device) if device >= 0 else None
        for start, pick in steps:
            start(*pick(values), stream=stream)

    def record(self, key: tuple[Any, ...] | None, tensors: tuple[Tensor | None, ...], momentum: float) -> None:
        """Runs the launches through the dispatcher, and remembers how to run them without it."""
        named = dict(zip(self.names, tensors, strict=True))
        used = (each for launch in self.launches for each in launch.arguments if isinstance(each, Buffer))
        views = {each: each.within(named[each.tensor]) for each in dict.fromkeys(used)}
        present = [buffer for buffer, view in views.items() if view is not None]
        values, steps = [momentum, *[views[buffer] for buffer in present]], []
        slots: dict[Any, int] = {each: index for index, each in enumerate((MOMENTUM, *present))}
        for launch in self.launches:
            if launch.only_for and all(named[name] is None for name in launch.only_for):
                continue
            indices = []
            for each in launch.arguments:
                if each not in slots:
                    values.append(None if isinstance(each, Buffer) else each)
                indices.append(slots.get(each, len(values) - 1))
            pick = itemgetter(*indices)
            if start := dispatch(launch, list(pick(values))):
                steps.append((start, pick))
            else:
                key = None
        if key is not None:
            places = [(self.names.index(buffer.tensor), buffer.offset) for buffer in present]
            self.replays[key] = places, values[len(slots) :], steps


@triton.jit
def _trial_kernel(out_ptr: tl.tensor) -> None:
    tl.store(out_ptr, 0.0)


@functools.cache
def build_failure(device: torch.device) -> str | None:
    """Why Triton cannot build for this GPU, with a warning. It needs a C compiler, and a `ptxas` that knows the card.

    The trial is built and loaded, but no tensor is made and nothing is run, so no mode or graph capture sees it.
    """
    try:
        with torch.cuda.device(device):
            _trial_kernel.warmup(torch.float32, grid=(1,))[1, 1, 1]
    except Exception as error:  # Each tool in Triton's chain fails in its own way.
        cause = f"Triton cannot build for this GPU ({type(error).__name__}: {' '.join(str(error).split()):.300})"
        _warn_once(cause)
        return cause
    return None


@functools.cache
def _warn_once(cause: str) -> None:
    cure = "It needs a C compiler with Python's headers, and a release that knows the card"
    warnings.warn(f"soag_kernels runs torch's operators in place of its kernels: {cause}. {cure}.", stacklevel=2)
