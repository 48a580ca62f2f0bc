"""Draws augmented batches, from bytes on the device or from disk."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from .data import Split
from .errors import SoagError
from .preparation import Preparation, normalise
from .settings import SMALLEST_BATCH, Settings


class Batches:
    """One process's share of each batch. Its draws depend only on the seed and the epoch, so a resume repeats them."""

    def __init__(
        self, split: Split, preparation: Preparation, settings: Settings, rank: int = 0, processes: int = 1
    ) -> None:
        if settings.batch_size % processes or settings.batch_size < 2 * processes:
            raise SoagError(f"--batch-size {settings.batch_size} must split evenly over {processes} processes, 2 each")
        self.split, self.preparation, self.settings = split, preparation, settings
        self.rank, self.processes = rank, processes
        wanted = min(settings.batch_size, len(split), max(len(split) // settings.min_steps, SMALLEST_BATCH))
        self.size = max(wanted // processes, 2) * processes
        self.steps = -(-len(split) // self.size)

    def epoch(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Every image, cropped by timm or shifted by up to an eighth, and perhaps mirrored.

        The last batch is filled up from the first.
        """
        images, device, size = self.split.images, self.split.labels.device, self.preparation.size
        pad = 0 if self.preparation.crop_mode else size // 8
        shape = (self.steps, self.processes, self.size // self.processes)
        random = np.random.default_rng([self.settings.seed, epoch])
        order = np.resize(random.permutation(len(self.split)), shape)
        shifts = random.integers(2 * pad + 1, size=(2, *shape))
        flips = random.integers(1 + self.settings.flip, size=shape)
        draws = torch.from_numpy(np.stack([order, *shifts, flips], 1)[:, :, self.rank]).to(device)
        if isinstance(images, Tensor):
            batches: Iterator[Tensor] = (images[index] for index in draws[:, 0])
        else:
            seeds = random.integers(2**32, size=shape)
            batches = images.batches(zip(order[:, self.rank], seeds[:, self.rank], strict=True))
        span, affine = torch.arange(size, device=device), self.preparation.affine(device)
        for batch, (index, top, left, flip) in zip(batches, draws, strict=True):
            x = nn.functional.pad(normalise(batch.to(device), *affine), [pad] * 4, self.settings.padding)
            rows = top[:, None] + span
            columns = left[:, None] + torch.where(flip[:, None] == 1, span.flip(0), span)
            pixels = (rows[:, :, None] * (size + 2 * pad) + columns[:, None, :]).view(len(x), -1, 1)
            x = x.permute(0, 2, 3, 1).flatten(1, 2).gather(1, pixels.expand(-1, -1, 3))
            yield x.view(-1, size, size, 3).permute(0, 3, 1, 2), self.split.labels[index]
