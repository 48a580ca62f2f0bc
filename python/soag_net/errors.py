"""What the command tells its user besides results: errors without a traceback, and notes."""

import os
import re
import sys
from collections.abc import Sequence

import torch


class SoagError(Exception):
    """Something the user can put right. The message names the cause."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch and oneDNN raise a plain RuntimeError, or the system kills a worker."""
    signs = "DefaultCPUAllocator|bad_alloc|could not create a primitive$|DataLoader worker .* signal: Killed"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(re.search(signs, str(error)))


def note(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":  # Under torchrun, every process reads the data.
        print(message, file=sys.stderr)


def some(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
