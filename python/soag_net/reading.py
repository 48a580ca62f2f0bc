"""Reads many images: once through, or batch after batch from disk."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from .errors import SoagError, note
from .images import Source, configure_pillow, grey_extent, range_over, read_image, read_random_crop
from .preparation import Preparation

T = TypeVar("T")
Draw = tuple[np.ndarray, np.ndarray | None]  # A batch's indices, and in training the seed of each one's crop.

AHEAD = 16  # Images for each thread that may wait in memory.
MAX_NAMED = 10
THREADS_FROM_BYTES = 2**15  # Small files spend their time under the GIL: two threads read CIFAR's PNGs half as fast.


def attempt_each(read: Callable[[Source], T], sources: Sequence[Source]) -> Iterator[T | SoagError]:
    """Each image's result or error, in order."""

    def attempt(source: Source) -> T | SoagError:
        try:
            return read(source)
        except SoagError as error:
            return error

    sample = [source for source in sources[:: len(sources) // 16 + 1] if isinstance(source, str)]
    large = any(os.path.isfile(path) and os.path.getsize(path) > THREADS_FROM_BYTES for path in sample)
    threads = torch.get_num_threads()
    bar = tqdm(desc="reading", total=len(sources), unit="img", leave=False, disable=None, delay=1)
    with bar, ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(sources), AHEAD * threads):
            window = sources[start : start + AHEAD * threads]
            yield from pool.map(attempt, window) if large else map(attempt, window)
            bar.update(len(window))


def read_each(read: Callable[[Source], T], sources: Sequence[Source]) -> Iterator[T]:
    """Ends by naming several broken files at once, so that they can be fixed in one go."""
    problems: list[str] = []
    for result in attempt_each(read, sources):
        if not isinstance(result, SoagError):
            yield result
        elif len(problems := [*problems, str(result)]) == MAX_NAMED:
            break
    if problems:
        raise SoagError("\n".join(problems))


def with_grey_range(preparation: Preparation, sources: Sequence[Source]) -> Preparation:
    """Gives the 16-bit files among `sources` one scale, unless the run has one already."""
    extents = [extent for extent in attempt_each(grey_extent, sources) if isinstance(extent, tuple)]
    if not extents:
        return preparation
    low, high = min(low for low, _ in extents), max(high for _, high in extents)
    black, end = preparation.grey_range or range_over(low, high)
    if not black + (end - black) // 16 <= high < end + (end - black):
        note(f"These 16-bit files hold {low} to {high}, and the run reads {black} as black and {end - 1} as white.")
    return replace(preparation, grey_range=(black, end))


def _unchanged(batch: T) -> T:
    return batch  # As NumPy arrays, batches need no shared memory, of which containers have little.


@dataclass(frozen=True)
class Streamed(Dataset):
    """Images that are decoded whenever they are needed."""

    sources: Sequence[Source]
    preparation: Preparation
    workers: int

    def __getitem__(self, draw: Draw) -> np.ndarray | SoagError:
        indices, seeds = draw
        try:
            if seeds is None or not self.preparation.crop_mode:
                return np.stack([read_image(self.sources[index], self.preparation) for index in indices])
            pairs = zip(indices, seeds.tolist(), strict=True)
            return np.stack([read_random_crop(self.sources[index], self.preparation, seed) for index, seed in pairs])
        except SoagError as error:
            return error  # Raised in a worker, it would gain a traceback.

    def batches(self, draws: Iterable[Draw]) -> Iterator[Tensor]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=draws,
            num_workers=self.workers,
            collate_fn=_unchanged,
            worker_init_fn=configure_pillow,
            generator=torch.Generator(),  # Or it would draw from the one that dropout uses.
        )
        for batch in loader:
            if isinstance(batch, SoagError):
                raise batch
            yield torch.from_numpy(batch)
