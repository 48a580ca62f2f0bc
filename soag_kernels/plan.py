"""Picks the cheaper form from shapes, type and device."""

import torch

from .backend import Form


def choose_form(backend: str, batch: int, channels: int, pixels: int, width: int, dtype: torch.dtype) -> Form:
    """Compares the multiply-adds of forward plus backward, each weighted by how fast this backend runs them."""
    square = channels * channels
    if backend == "reference":
        moments = 3 * batch * square * (pixels + width) + 4e6
        streamed = batch * pixels * width * (3 * channels + 100)
    else:
        moments = 1.5 * batch * square * (pixels + width) + 8 * width * square
        streamed = 6 * batch * width * channels * pixels + 2e7
    return "moments" if moments <= streamed else "streamed"
