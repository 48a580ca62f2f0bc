"""The data sets that torchvision downloads."""

from pathlib import Path

import numpy as np
from filelock import FileLock

from .errors import SoagError

NAMED_SETS = ("cifar10", "cifar100", "svhn")


def list_named(name: str, split: str, root: Path) -> list[tuple[str, np.ndarray]]:
    """Each image's class name and bytes."""
    from torchvision import datasets  # Slow to import, and folders do without it.

    if name == "svhn":
        loader, which, url = datasets.SVHN, split, datasets.SVHN.split_list[split][0]
    else:
        loader = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
        which, url = split == "train", loader.url  # type: ignore[assignment]
    try:
        try:
            loaded = loader(root, which)
        except RuntimeError:  # The files are absent or damaged.
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / ".lock"):  # Several processes may start together.
                loaded = loader(root, which, download=True)
    except ImportError:
        raise
    except Exception as error:  # From the network, the disk, the archive or the checksum.
        raise SoagError(
            f"could not download {name} ({error}). Fetch {url} another way and put it in {root.absolute()}, "
            "or name the folder that holds it with --data-dir"
        ) from None
    if name == "svhn":
        return list(zip(map(str, loaded.labels), loaded.data.transpose(0, 2, 3, 1), strict=True))
    return [(loaded.classes[label], image) for label, image in zip(loaded.targets, loaded.data, strict=True)]
