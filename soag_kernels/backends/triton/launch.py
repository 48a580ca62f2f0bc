"""Starting a kernel: on the right device, on its current stream, with little Python in the way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .tiles import Tile

_MOST_REMEMBERED = 4096
# For each call seen: the function that starts its kernel, its block sizes, and the compiled kernel.
remembered: dict[tuple, tuple[Callable[..., None], tuple[int, ...], Any]] = {}


def image_sizes(x: Tensor) -> tuple[int, int, int, bool]:
    """`batch`, `channels`, `pixels`, and whether the dense `x` is channels-last."""
    shape = x.shape
    batch, channels = shape[0], shape[1]
    return batch, channels, x.numel() // (batch * channels), not x.is_contiguous()


def launch(kernel: Any, programs: int, tile: Tile, tensors: tuple[Tensor | None, ...], *scalars: int) -> None:
    """Run `kernel(*tensors, *scalars, *block sizes)` on a 1-D grid, as the other axes end at 65,535.

    Triton's own dispatch takes longer than these kernels run. So a call that repeats an earlier one, in everything
    that Triton specialises on, goes straight to the compiled kernel.
    """
    assert tensors[0] is not None
    device = tensors[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, tile, tensors, *scalars)

    key = (kernel.fn, device, programs, tile, scalars, *[t is None or (t.dtype, t.data_ptr() % 16) for t in tensors])
    if (known := remembered.get(key)) is not None:
        return known[0](*tensors, *scalars, *known[1])

    blocks = tuple(size for size in tile[:3] if size)
    # With no `maxnreg`, ptxas spills a few registers here and there to reach an occupancy of its own choosing.
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": 255}
    compiled = kernel[(programs,)](*tensors, *scalars, *blocks, **options)
    if compiled is not None:  # The interpreter compiles nothing.
        if len(remembered) >= _MOST_REMEMBERED:
            remembered.clear()
        remembered[key] = compiled[programs, 1, 1], blocks, compiled
