import unicodedata

import pytest
from net_helpers import COLOURS, fails, load, train_args, write_classes, write_set
from PIL import Image

from soag_net import folders
from soag_net.errors import SoagError
from soag_net.folders import list_folder


def touch(root, *places):
    for place in places:
        (root / place).mkdir(parents=True, exist_ok=True)
        (root / place / "a.png").touch()
    return root


@pytest.mark.parametrize(
    ("train", "test", "ignored"),
    [
        ("training_set/{}", "test_set/{}", ["single_prediction"]),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", ["seg_pred/seg_pred"]),
        ("Train Data/{}", "Validation Data/{}", []),
        ("TrainImages/{}", "TESTSET/{}", []),
        ("train2017/{}", "val2017/{}", ["test2017"]),
        ("archive/pets/train/{}", "archive/pets/test/{}", ["archive/pets/valid/cats"]),
        ("train_test_split/train/{}", "train_test_split/val/{}", []),
        ("train/{}/2023", "test/{}/2024", ["train_masks/cats"]),
        ("training/{}", "val/{}", ["train_augmented/cats"]),
        ("{}/train", "{}/test", []),
        ("PetImages/{}", None, []),
        ("train/train/{}", None, ["test"]),
        ("{}/images", None, []),
    ],
)
def test_splits_are_recognised(tmp_path, train, test, ignored):
    places = [[(name, split.format(name)) for name in ("cats", "dogs") if split] for split in (train, test)]
    touch(tmp_path, *ignored, *(place for split in places for _, place in split))
    want = [[(name, str(tmp_path / place / "a.png")) for name, place in split] for split in places]
    assert list(list_folder(tmp_path)) == want


@pytest.mark.parametrize(
    "classes", [["steam_train", "test_tube"], ["invalid", "valid"], ["contest", "strain"], ["0", "1"], ["猫", "犬"]]
)
def test_classes_whose_names_sound_like_splits_stay_classes(tmp_path, classes):
    train, test = list_folder(touch(tmp_path, *classes))
    assert ([name for name, _ in train], test) == (sorted(classes), [])


def test_classes_that_share_subfolders_are_settled_by_a_train_folder_or_by_the_run(tmp_path):
    touch(tmp_path / "train", "cats/day", "cats/night", "dogs/day", "dogs/night")
    for train, _ in (list_folder(tmp_path), list_folder(tmp_path / "train", ["cats", "dogs"])):
        assert [name for name, _ in train] == ["cats", "cats", "dogs", "dogs"]


def test_a_test_split_of_one_class_keeps_its_subfolders(tmp_path):
    _, test = list_folder(touch(tmp_path, "train/cats", "train/dogs", "test/cats/day", "test/cats/night"))
    assert [name for name, _ in test] == ["cats", "cats"]


def test_an_output_folder_may_not_swallow_a_class(tmp_path):
    assert "holds some of the images" in fails(*train_args(write_classes(tmp_path, 2), tmp_path / "red"))


def test_our_plots_are_never_data_and_other_images_beside_them_are_mentioned(tmp_path, capsys):
    touch(tmp_path, "cats", "dogs", "mixed")
    (tmp_path / "grid").mkdir()
    for name in ("grid/table1.md", "grid/pets-curves.png", "mixed/run.json", "forms.md", "pets-steps.png"):
        (tmp_path / name).touch()
    assert [name for name, _ in list_folder(tmp_path)[0]] == ["cats", "dogs"]
    assert (
        capsys.readouterr().err == f"Leaving out the images in {tmp_path / 'mixed'}, as it holds a run or a report.\n"
    )


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILES", 2)
    with pytest.raises(SoagError, match="more than 2 files"):
        list_folder(touch(tmp_path, "a", "b", "c"))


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
        (["training_set/a.png", "test_set/a.png", "more/a.png"], "no images in class folders under training_set"),
        (["seg_train/seg_train/a/a.png", "seg_pred/seg_pred/a.png"], "cannot tell whether"),
        (["train_a/x/a.png", "train_b/x/a.png", "test/x/a.png"], "cannot tell which of train_a, train_b"),
        (["images/a/a.png", "images/b/a.png", "figures/a.png"], "images is a class or holds the classes"),
        (
            ["entrenar/a/a.png", "entrenar/b/a.png", "prueba/a/a.png", "prueba/b/a.png"],
            "are entrenar, prueba, or the folders that they share: a, b",
        ),
        (["train/a/a.png", "train/b/a.png", "test/c/a.png"], "not among the training classes: c"),
    ],
)
def test_unusable_folders_name_the_cause(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(tmp_path / name)
    with pytest.raises(SoagError, match=message):
        load(tmp_path)
