import shutil
from collections import Counter
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from net_helpers import CPU, fails, load, settings, train_args, write_classes, write_set
from PIL import Image
from torchvision import datasets

from soag_net import data as data_module
from soag_net import machine
from soag_net.batches import Batches
from soag_net.data import Split, load_data
from soag_net.errors import SoagError
from soag_net.holdout import hold_out, separate_copies
from soag_net.images import read_and_identify
from soag_net.preparation import Preparation, normalise
from soag_net.reading import Streamed

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
STRETCH = Preparation(8)


def test_held_out_images_are_even_over_classes():
    labels = np.arange(50_000) % 100
    assert Counter(labels[hold_out(labels.tolist(), 5000)]) == dict.fromkeys(range(100), 50)


def test_a_holdout_is_the_same_for_every_seed_and_never_reads_the_test_set(tmp_path):
    write_set(tmp_path)
    (tmp_path / "test/red/broken.png").touch()
    first, second = (load(tmp_path, holdout=6, seed=seed) for seed in (0, 1))
    assert (len(first.train), len(first.test), first.fingerprint) == (24, 6, second.fingerprint)


def test_copies_stay_on_one_side_whatever_their_name_format_or_class(tmp_path):
    for path in sorted(write_classes(tmp_path, 20).rglob("*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
        with Image.open(path) as image:
            image.convert("RGBA").save(tmp_path / "red" / f"{path.parent.name}{path.stem}.tif")
    data = load(tmp_path)
    train, held = ({image.numpy().tobytes() for image in split.images} for split in (data.train, data.test))
    assert (len(train), len(held), len(train | held)) == (54, 6, 60)
    assert (len(data.train), len(data.test)) == (162, 18)


def test_a_few_copies_in_a_large_set_are_not_scored_and_change_no_training_image():
    labels, ids = np.arange(5000) % 10, np.arange(5000)
    held = hold_out(labels.tolist(), 0)
    ids[np.flatnonzero(held)[:3]] = np.flatnonzero(~held)[:3]
    trained, scored = separate_copies(labels, ids, held, 0, np.array([]))
    assert (trained == ~held).all() and scored.sum() == 497 and not np.isin(ids[scored], ids[trained]).any()


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_an_image_has_one_id_at_every_size(tmp_path, suffix):
    path = str(tmp_path / f"photo.{suffix}")
    Image.fromarray(PIXELS).resize((1100, 1100)).save(path)
    assert len({read_and_identify(path, Preparation(size))[1] for size in (8, 32, 200)}) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_set_larger_than_memory_streams_the_same_batches(tmp_path, monkeypatch, workers):
    kept = load(write_classes(tmp_path, 10))
    monkeypatch.setattr(data_module, "MEMORY_SHARE", 0)
    monkeypatch.setattr(machine.Machine, "workers", workers)
    streamed = load(tmp_path)
    assert isinstance(streamed.train.images, Streamed) and streamed.fingerprint == kept.fingerprint
    state = torch.get_rng_state()
    epochs = [list(Batches(data.train, STRETCH, settings()).epoch(2)) for data in (streamed, kept)]
    torch.testing.assert_close(*epochs, rtol=0, atol=0)
    assert torch.equal(torch.cat(list(streamed.test.in_order(2))), kept.test.images)
    assert torch.equal(state, torch.get_rng_state())

    Path(gone := streamed.train.images.sources[0]).unlink()
    with pytest.raises(SoagError) as error:
        list(streamed.train.in_order(8))
    assert str(error.value) == f"cannot read {gone}: No such file or directory"


@pytest.mark.parametrize(
    ("name", "loader", "file"),
    [
        ("cifar10", datasets.CIFAR10, "cifar-10-python.tar.gz"),
        ("cifar100", datasets.CIFAR100, "cifar-100-python.tar.gz"),
        ("svhn", datasets.SVHN, "train_32x32.mat"),
    ],
)
def test_a_failed_download_says_where_to_put_the_file(tmp_path, monkeypatch, name, loader, file):
    def offline(self):
        raise URLError("no route")

    monkeypatch.setattr(loader, "download", offline)
    message = fails(*train_args(name, tmp_path / "run", "--data-dir", tmp_path / "sets"))
    assert "no route" in message and file in message and str(tmp_path / "sets") in message


def test_svhn_loads_with_its_extra_split_and_is_not_flipped(tmp_path, monkeypatch):
    from scipy.io import savemat

    for split, labels in {"train": [10, 1], "extra": [2, 2, 1], "test": [2, 10]}.items():
        images = np.stack([PIXELS] * len(labels), axis=3)
        savemat(tmp_path / f"{split}_32x32.mat", {"X": images, "y": np.array(labels)[:, None]})
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
    monkeypatch.setattr(datasets.SVHN, "download", None)
    chosen = settings(data="svhn", svhn_extra=True)
    data = load_data("svhn", chosen, machine.Machine(CPU.device, tmp_path))
    assert (data.classes, data.train.labels.tolist(), data.test.labels.tolist()) == (
        ["0", "1", "2"],
        [0, 1, 2, 2, 1],
        [2, 0],
    )
    np.testing.assert_array_equal(data.test.images[0], PIXELS)
    assert not chosen.flip and settings(data="cifar10").flip


def test_cifar_loads_through_torchvision_and_scales(tmp_path, monkeypatch):
    import pickle

    folder = Path(tmp_path, "cifar-100-python")
    folder.mkdir()
    planes = np.array([[90] * 1024 + [80] * 1024 + [70] * 1024] * 2, np.uint8)
    for name in ("train", "test", "meta"):
        content = {"data": planes, "fine_labels": [1, 0], "fine_label_names": ["apple", "bee"]}
        (folder / name).write_bytes(pickle.dumps(content))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *args: True)
    monkeypatch.setattr(datasets.CIFAR100, "download", None)
    data = load_data("cifar100", settings(), machine.Machine(CPU.device, tmp_path))
    assert (data.classes, data.train.labels.tolist()) == (["apple", "bee"], [1, 0])
    np.testing.assert_array_equal(data.train.images, np.full((2, 8, 8, 3), (90, 80, 70)))


def numbered_split(count):
    images = torch.randint(256, (count, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Split(images, torch.arange(count))


@pytest.mark.parametrize(("recipe", "flip"), [("default", True), ("paper", False)])
def test_batches_hold_every_image_as_a_padded_crop(recipe, flip):
    split, chosen, seen, moves = numbered_split(250), settings(recipe=recipe, flip=flip), set(), set()
    padded = torch.nn.functional.pad(normalise(split.images), [1] * 4, chosen.padding)
    for x, labels in Batches(split, STRETCH, chosen).epoch(1):
        assert x.is_contiguous(memory_format=torch.channels_last)
        for image, label in zip(x, labels.tolist(), strict=True):
            [move] = [
                (top, left, mirrored)
                for top, left, mirrored in np.ndindex(3, 3, 2)
                if torch.equal(padded[label, :, top : top + 8, left : left + 8], image.flip(2) if mirrored else image)
            ]
            seen.add(label)
            moves.add(move)
    assert seen == set(range(250))
    assert moves == set(np.ndindex(3, 3, 1 + flip))


def test_processes_share_out_the_batches_of_a_single_one():
    split, chosen = numbered_split(20), settings(batch_size=8)
    shares = [Batches(split, STRETCH, chosen, rank, 2).epoch(3) for rank in (0, 1)]
    for (whole, _), (first, _), (second, _) in zip(Batches(split, STRETCH, chosen).epoch(3), *shares, strict=True):
        assert torch.equal(whole, torch.cat([first, second]))
    assert not torch.equal(*(next(Batches(split, STRETCH, chosen).epoch(epoch))[1] for epoch in (1, 2)))
    with pytest.raises(SoagError, match="over 3 processes"):
        Batches(split, STRETCH, chosen, 0, 3)


def test_only_a_default_batch_shrinks_on_a_small_set():
    sizes = [Batches(numbered_split(count), STRETCH, settings()).size for count in (5, 100, 1024, 5000)]
    assert sizes == [5, 16, 64, 128]
    assert Batches(numbered_split(1024), STRETCH, settings(batch_size=128)).size == 128
