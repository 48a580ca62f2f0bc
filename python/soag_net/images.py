"""Decodes one image, and makes square RGB bytes of it."""

import hashlib
import random
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageOps

from .errors import SoagError
from .preparation import GreyRange, Preparation

Source = str | np.ndarray  # A file, or [height, width, 3] bytes.

MAX_PIXELS = 500_000_000  # Phones take 200 million.
ID_SIDE = 256  # A JPEG is known by its pixels at the smallest scale that has this side, whatever a run's size is.
OUTLIERS = 0.001  # The share of an image's pixels, at either end, that may be hot or dead.
CROP_AREA = (0.35, 1.0)  # timm's own crops go down to 0.08, which suits hundreds of epochs.


def configure_pillow(worker: int = 0) -> None:
    """For the command's own processes. A program that imports us keeps its settings."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns from here, and refuses twice as many.
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Its warnings are about sizes and metadata, and name no file.


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except Image.UnidentifiedImageError:
        raise SoagError(f"cannot read {path}: it is not an image in a format that Pillow knows") from None
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise SoagError(f"cannot read {path}: it has more than {limit:,} pixels, which is the limit") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise SoagError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _decode(source: Source, side: int) -> Image.Image:
    """Upright, and either deep grey or RGB on white. A large JPEG comes at a reduced scale, of at least `side`."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    with _opened(source) as image:
        if image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
        image.draft(None, (side, side))
        image.load()
        with suppress(SyntaxError, ValueError, struct.error):  # Not EXIF at all, so it holds no orientation.
            image.getexif()
        # Pillow has the tags now. It would write them back into `info`, and fail on any that has the wrong type.
        for key in ("exif", "Raw profile type exif"):
            image.info.pop(key, None)
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data and not _is_deep(image):
            return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
        return image if image.mode == "RGB" or _is_deep(image) else image.convert("RGB")


def _extent(image: Image.Image) -> tuple[int, int]:
    low, high = np.quantile(np.asarray(image), [OUTLIERS, 1 - OUTLIERS], method="nearest")
    return int(low), int(high)


def grey_extent(source: Source) -> tuple[int, int] | None:
    """The darkest and the brightest value of a 16-bit grey file. Any other is not decoded."""
    if isinstance(source, np.ndarray):
        return None
    with _opened(source) as image:
        return _extent(image) if _is_deep(image) else None


def range_over(low: int, high: int) -> GreyRange:
    """All the values of the fewest bits that hold these, or just these if they fill under a quarter of that."""
    span = 2 ** max(high.bit_length(), 8)
    return (0, span) if low >= 0 and (span == 256 or high - low >= span // 4) else (low, high + 1)


def _rgb(image: Image.Image, preparation: Preparation) -> Image.Image:
    if not _is_deep(image):
        return image
    black, end = preparation.grey_range or range_over(*_extent(image))
    values = (np.asarray(image, np.float32) - black) * (256 / (end - black))
    return Image.fromarray(values.clip(0, 255).astype(np.uint8)).convert("RGB")


def _side(preparation: Preparation) -> int:
    return preparation.size * (2 if preparation.crop_mode else 8)


@cache
def _timm_crop(preparation: Preparation, training: bool) -> Callable[[Image.Image], torch.Tensor]:
    from timm.data import create_transform  # Slow to import, and the CIFAR networks do without it.

    shared = {name: getattr(preparation, name) for name in ("mean", "std", "crop_mode", "crop_pct", "interpolation")}
    return create_transform(
        preparation.size, training, scale=CROP_AREA, hflip=0, color_jitter=0, normalize=False, **shared
    )


def _square(image: Image.Image, preparation: Preparation, training: bool = False) -> np.ndarray:
    image = _rgb(image, preparation)
    if preparation.crop_mode:
        return _timm_crop(preparation, training)(image).permute(1, 2, 0).contiguous().numpy()
    return np.array(image.resize((preparation.size, preparation.size), Image.Resampling.BICUBIC))


def read_image(source: Source, preparation: Preparation) -> np.ndarray:
    """[size, size, 3] bytes, as the image is scored."""
    return _square(_decode(source, _side(preparation)), preparation)


def read_random_crop(source: Source, preparation: Preparation, seed: int) -> np.ndarray:
    """[size, size, 3] bytes, as a timm model trains on them. timm draws from the global generators."""
    image = _decode(source, _side(preparation))
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        return _square(image, preparation, training=True)


def short_hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:7], "little")


def read_and_identify(source: Source, preparation: Preparation) -> tuple[np.ndarray, int]:
    """Also gives a hash of the pixels, which depends on neither the file's name nor the preparation."""
    image = known_by = _decode(source, _side(preparation))
    if _side(preparation) != ID_SIDE and image.format in ("JPEG", "MPO", None):  # None: it was converted.
        known_by = _decode(source, ID_SIDE)
    pixels = np.asarray(known_by, np.int32).tobytes() if _is_deep(known_by) else known_by.tobytes()
    return _square(image, preparation), short_hash(b"%d," % known_by.width + pixels)
