"""How an image becomes a network's input. A run stores this, so that it treats every later image alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

GreyRange = tuple[int, int]  # The 16-bit value that is black, and the first one past white.
SCORING_PIXELS = 128 * 32 * 32


@dataclass(frozen=True)
class Preparation:
    size: int
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.25, 0.25, 0.25)
    crop_mode: str | None = None  # One of timm's. None stretches the whole image to a square.
    crop_pct: float = 1.0
    interpolation: str = "bicubic"
    grey_range: GreyRange | None = None  # None: the run had no 16-bit file.

    @property
    def scoring_batch(self) -> int:
        return max(SCORING_PIXELS // self.size**2, 8 if self.crop_mode else 1)

    def affine(self, device: torch.device | None = None) -> tuple[Tensor, Tensor]:
        """The `scale` and `shift` for `normalise`."""
        scale = [1 / (255 * std) for std in self.std]
        shift = [mean / std for mean, std in zip(self.mean, self.std, strict=True)]
        return torch.tensor(scale, device=device).view(3, 1, 1), torch.tensor(shift, device=device).view(3, 1, 1)


def normalise(images: Tensor, scale: Tensor | float = 4 / 255, shift: Tensor | float = 2) -> Tensor:
    """[batch, size, size, 3] bytes as a network's input, in channels_last."""
    return images.permute(0, 3, 1, 2).float().mul_(scale).sub_(shift)
