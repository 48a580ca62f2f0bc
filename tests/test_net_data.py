import unicodedata
from collections import Counter
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from net_helpers import COLOURS, CPU, fails, settings, train_args, write_classes, write_set
from PIL import Image
from torchvision import datasets

from soag_net import data as data_module
from soag_net import folders, machine
from soag_net.batches import Batches, normalise
from soag_net.data import Split, hold_out, load_data, load_test
from soag_net.errors import SoagError
from soag_net.images import read_image

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
GREY = PIXELS[:, :, :1].repeat(3, 2)


def with_palette(pixels):
    """Keeps every colour, which Pillow's quantisers do not promise."""
    colours, indices = np.unique(pixels.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(indices.reshape(pixels.shape[:2]).astype(np.uint8))
    image.putpalette(colours.tobytes())
    return image


def load(folder, **options):
    return load_data(str(folder), settings(**options), CPU)


@pytest.mark.parametrize(
    ("name", "image", "want"),
    [
        ("rgba.png", Image.fromarray(PIXELS).convert("RGBA"), PIXELS),
        ("palette.png", with_palette(PIXELS), PIXELS),
        ("cmyk.tif", Image.fromarray(PIXELS).convert("CMYK"), PIXELS),
        ("grey.png", Image.fromarray(GREY[:, :, 0]), GREY),
        ("grey16.png", Image.fromarray(GREY[:, :, 0].astype(np.uint16) * 257), GREY),
        ("grey16.pgm", Image.fromarray(GREY[:, :, 0].astype(np.uint16) * 257), GREY),
        ("clear.png", Image.new("RGBA", (8, 8), (9, 9, 9, 0)), np.full((8, 8, 3), 255)),
        ("wide.bmp", Image.new("RGB", (50, 3), (1, 2, 3)), np.full((8, 8, 3), (1, 2, 3))),
    ],
)
def test_image_modes_read_as_the_clean_image(tmp_path, name, image, want):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_image(str(tmp_path / name), 8), want)


def test_a_large_rotated_cmyk_jpeg_reads_upright(tmp_path):
    upright = Image.fromarray(PIXELS).resize((400, 300), Image.Resampling.BILINEAR)
    upright.save(tmp_path / "clean.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).convert("CMYK").save(tmp_path / "photo.jpg", exif=exif, quality=98)
    got, want = (read_image(str(tmp_path / name), 8).astype(int) for name in ("photo.jpg", "clean.png"))
    assert abs(got - want).max() <= 3


def test_broken_images_are_all_named(tmp_path):
    folder = write_set(tmp_path / "set") / "train" / "red"
    (folder / "empty.jpg").touch()
    (folder / "cut.png").write_bytes((folder / "0-0.png").read_bytes()[:100])
    Image.new("F", (8, 8)).save(folder / "float.tif")
    message = fails(*train_args(tmp_path / "set", tmp_path / "run"))
    assert all(str(folder / name) in message for name in ("empty.jpg", "cut.png", "float.tif"))


def test_clutter_changes_nothing(tmp_path, capsys):
    clean, messy = write_set(tmp_path / "clean"), write_set(tmp_path / "my set")
    (messy / "train/red/0-9.png").rename(messy / "train/red/0-9 é.PNG")
    for name in ["train/red/._0-0.png", "train/.DS_Store", "train/red/Thumbs.db", "__MACOSX/train/._red", "README"]:
        (messy / name).parent.mkdir(parents=True, exist_ok=True)
        (messy / name).write_text("junk")
    write_classes(messy / "train/.ipynb_checkpoints", 1)
    (messy / "train/empty").mkdir()
    (messy / "train/red/loop").symlink_to(messy / "train")
    (messy / "test").rename(messy / "Val")
    assert load(messy).fingerprint == load(clean).fingerprint
    assert "Thumbs.db" in capsys.readouterr().err


def test_a_class_absent_from_the_test_folder_shifts_no_labels(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "rosé") for form in ("NFC", "NFD"))
    write_classes(tmp_path / "train", 2, COLOURS | {composed: (200, 99, 99)})
    write_classes(tmp_path / "test", 1, {"green": COLOURS["green"], decomposed: (200, 99, 99)})
    data = load(tmp_path)
    assert data.classes == ["blue", "green", "red", composed]
    assert data.test.labels.tolist() == [1, 3]


def test_class_folders_alone_may_include_one_called_train(tmp_path):
    data = load(write_classes(tmp_path, 20, {"bus": COLOURS["red"], "train": COLOURS["blue"]}))
    assert data.classes == ["bus", "train"] and data.held_out
    assert (len(data.train), data.test.labels.tolist()) == (36, [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["a.png"], "no images in class folders"),
        (["train/a.png", "test/a.png"], "no images in class folders"),
        (["cats/a.png", "cats/b.png"], "2 classes or more"),
        (["cats/a.png", "dogs/a.png"], "cannot hold out"),
        (["train/steam/a.png", "bus/a.png"], "cannot tell whether"),
        (["train/a/a.png", "train/b/a.png", "test/c/a.png"], "not among the training classes: c"),
    ],
)
def test_unusable_folders_name_the_cause(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(tmp_path / name)
    with pytest.raises(SoagError, match=message):
        load(tmp_path)


def test_too_large_a_set_is_refused_before_it_is_read(tmp_path, monkeypatch):
    write_set(tmp_path)
    monkeypatch.setattr(data_module, "read_images", None)
    monkeypatch.setattr(machine, "host_memory", lambda: 2**27)
    with pytest.raises(SoagError, match=r"42 images of 1024 × 1024 need 0\.1 GiB"):
        load(tmp_path, image_size=1024)
    monkeypatch.setattr(folders, "MAX_FILES", 41)
    with pytest.raises(SoagError, match="more than 41 files"):
        load(tmp_path)


def test_held_out_images_are_even_over_classes_and_not_trained_on():
    listing = [(str(index % 100), str(index)) for index in range(50_000)]
    train, held = hold_out(listing, 5000)
    assert set(Counter(name for name, _ in held).values()) == {50}
    assert sorted([*train, *held]) == sorted(listing)


def test_a_holdout_is_the_same_for_every_seed_and_never_reads_the_test_set(tmp_path):
    write_set(tmp_path)
    (tmp_path / "test/red/broken.png").touch()
    first, second = (load(tmp_path, holdout=6, seed=seed) for seed in (0, 1))
    assert (len(first.train), len(first.test), first.fingerprint) == (24, 6, second.fingerprint)


def test_scoring_on_class_folders_leaves_out_what_was_trained_on(tmp_path):
    data = load(write_classes(tmp_path / "old", 10))
    moved = write_classes((tmp_path / "old").rename(tmp_path / "new"), 2, seed=5)
    split, left_out = load_test(str(moved), data.classes, 8, data.trained_on, CPU)
    assert (len(split), left_out) == (3 + 6, 27)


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
    planes = np.array([[9] * 1024 + [8] * 1024 + [7] * 1024] * 2, np.uint8)
    for name in ("train", "test", "meta"):
        content = {"data": planes, "fine_labels": [1, 0], "fine_label_names": ["apple", "bee"]}
        (folder / name).write_bytes(pickle.dumps(content))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *args: True)
    monkeypatch.setattr(datasets.CIFAR100, "download", None)
    data = load_data("cifar100", settings(), machine.Machine(CPU.device, tmp_path))
    assert (data.classes, data.train.labels.tolist()) == (["apple", "bee"], [1, 0])
    np.testing.assert_array_equal(data.train.images, np.full((2, 8, 8, 3), (9, 8, 7)))


def numbered_split(count):
    images = torch.randint(256, (count, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Split(images, torch.arange(count))


@pytest.mark.parametrize(("recipe", "flip"), [("default", True), ("paper", False)])
def test_batches_hold_every_image_as_a_padded_crop(recipe, flip):
    split, chosen, seen, moves = numbered_split(250), settings(recipe=recipe, flip=flip), set(), set()
    padded = torch.nn.functional.pad(normalise(split.images), [1] * 4, chosen.padding)
    for x, labels in Batches(split, chosen).epoch(1):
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
    shares = [Batches(split, chosen, rank, 2).epoch(3) for rank in (0, 1)]
    for (whole, _), (first, _), (second, _) in zip(Batches(split, chosen).epoch(3), *shares, strict=True):
        assert torch.equal(whole, torch.cat([first, second]))
    assert not torch.equal(*(next(Batches(split, chosen).epoch(epoch))[1] for epoch in (1, 2)))
    with pytest.raises(SoagError, match="over 3 processes"):
        Batches(split, chosen, 0, 3)


def test_only_a_default_batch_shrinks_on_a_small_set():
    sizes = [Batches(numbered_split(count), settings()).size for count in (5, 100, 1024, 5000)]
    assert sizes == [5, 16, 64, 128]
    assert Batches(numbered_split(1024), settings(batch_size=128)).size == 128
