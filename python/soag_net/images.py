"""Decodes images into square RGB bytes."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from .errors import SoagError

Source = str | np.ndarray  # A file, or [height, width, 3] bytes.
CHUNK = 64
MAX_NAMED = 10
THREADS_FROM_BYTES = 2**15  # Small files spend their time under the GIL: two threads read CIFAR's PNGs half as fast.


def _open(path: str, size: int) -> Image.Image:
    with Image.open(path) as file:
        file.draft(None, (8 * size, 8 * size))  # A large JPEG decodes several times faster at a reduced scale.
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16") or (image.mode, file.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # convert() would clip at 255.
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def read_image(source: Source, size: int) -> np.ndarray:
    """[size, size, 3] bytes: upright, on white where transparent, and stretched to a square."""
    if isinstance(source, np.ndarray):
        if source.shape[:2] == (size, size):
            return source
        image = Image.fromarray(source)
    else:
        try:
            image = _open(source, size)
        except Image.UnidentifiedImageError:
            raise SoagError(f"cannot read {source}: it is not an image in a format that Pillow knows") from None
        except Exception as error:  # Pillow's decoders raise many types on damaged files.
            raise SoagError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}") from None
    return np.array(image.resize((size, size), Image.Resampling.BICUBIC))


def read_images(sources: Sequence[Source], size: int) -> Tensor:
    """[images, size, size, 3] bytes. Names several broken files at once, so that they can be fixed in one go."""
    images = np.empty((len(sources), size, size, 3), np.uint8)
    problems: list[str] = []

    def read_chunk(start: int) -> int:
        chunk = sources[start : start + CHUNK]
        for index, source in enumerate(chunk, start):
            try:
                images[index] = read_image(source, size)
            except SoagError as error:
                problems.append(str(error))
        return len(chunk)

    sample = [source for source in sources[:: len(sources) // 16 + 1] if isinstance(source, str)]
    large = any(os.path.isfile(path) and os.path.getsize(path) > THREADS_FROM_BYTES for path in sample)
    bar = tqdm(desc="reading", total=len(sources), unit="img", leave=False, disable=None)
    with bar, ThreadPoolExecutor(torch.get_num_threads() if large else 1) as pool:
        for count in pool.map(read_chunk, range(0, len(sources), CHUNK)):
            bar.update(count)
            if len(problems) >= MAX_NAMED:
                break
    if problems:
        raise SoagError("\n".join(sorted(problems)[:MAX_NAMED]))
    return torch.from_numpy(images)
