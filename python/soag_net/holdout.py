"""Chooses the training images to score on instead: evenly over the classes, and the same whatever a run's seed."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from .errors import SoagError

SHARE = 0.1
STRAY_SHARE = 0.01  # CIFAR-100 has a few copies, which are no reason to train on other images.


def hold_out(labels: Sequence[int], count: int, barred: np.ndarray | None = None) -> np.ndarray:
    """True for `count` images (0: a tenth), of which none is `barred`."""
    sizes, taken = Counter(labels), Counter[int]()
    spare = []  # Each class keeps an image for training.
    for index in np.random.RandomState(0).permutation(len(labels)):  # RandomState's stream is frozen.
        if barred is None or not barred[index]:
            label = labels[index]
            if taken[label] < sizes[label] - 1:
                spare.append((taken[label] / sizes[label], index))
            taken[label] += 1
    usual = max(round(SHARE * len(labels)), sum(size > 1 for size in sizes.values()))
    count = count or max(min(usual, len(spare)), 1)
    if count > len(spare):
        what = "images" if barred is None else "different images"
        trained = f", as the run of --init trained on {barred.sum():,}" if barred is not None and barred.any() else ""
        raise SoagError(
            f"cannot hold out {count:,} of {len(labels):,} {what} and still train on {len(sizes)} classes{trained}"
        )
    held = np.zeros(len(labels), bool)
    held[[index for _, index in sorted(spare)[:count]]] = True
    return held


def separate_copies(
    labels: np.ndarray, ids: np.ndarray, held: np.ndarray, count: int, seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which images to train on and which to score, so that no scored one has the id of a trained or `seen` one.

    A few such images among those `held` are just not scored. With more, the draw is made over distinct images.
    """
    strays = held & (np.isin(ids, ids[~held]) | np.isin(ids, seen))
    if strays.sum() <= STRAY_SHARE * held.sum():
        return ~held, held & ~strays
    _, firsts = np.unique(ids, return_index=True)
    held = np.isin(ids, ids[firsts][hold_out(labels[firsts].tolist(), count, np.isin(ids[firsts], seen))])
    return ~held, held
