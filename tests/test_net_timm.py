"""Fine-tuning timm's models, on its own tiny test network with the hub's answer stubbed."""

from unittest import mock

import numpy as np
import pytest
import torch
from net_helpers import (
    assert_same_run,
    checkpoint,
    fails,
    metrics,
    onnx_and_predict,
    settings,
    stop_after_first_epoch,
    succeeds,
    train_args,
    write_set,
)
from PIL import Image

import soag_net
from soag_kernels import FusedSoAG, SoAG, insert
from soag_net.images import read_image, read_random_crop
from soag_net.preparation import normalise
from soag_net.settings import resolve

timm = pytest.importorskip("timm")
NAME = "test_resnet.r160_in1k"
HUB = "timm.models._builder.load_state_dict_from_hf"


def hub(name=NAME):
    torch.manual_seed(9)
    weights = timm.create_model(name, zero_init_last=False if name == NAME else None).state_dict()
    return mock.patch(HUB, side_effect=lambda *args, **options: dict(weights))


def tune_args(data, out, *extra, epochs=2):
    return train_args(data, out, "--image-size", 32, "--precision", "fp32", *extra, model=f"timm/{NAME}", epochs=epochs)


@pytest.fixture(autouse=True)
def offline():
    with mock.patch(HUB, side_effect=ConnectionError("no route")):
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("colours"), count=32)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    with hub():
        assert "fine-tune recipe" in succeeds(*tune_args(data, out, "--dropout", 0.1))
    return out


def layers(model):
    return [type(module) for module in model.modules() if isinstance(module, FusedSoAG | SoAG)]


def test_it_learns_with_our_layers_and_evaluates_offline(run, data):
    assert metrics(run)[-1]["test_accuracy"] == 100
    assert succeeds("eval", run, "--data", data).startswith("100.00% ")
    assert set(layers(soag_net.load(run))) == {FusedSoAG}


def test_it_resumes_exactly_and_offline(run, data, tmp_path):
    with hub():
        stop_after_first_epoch(*tune_args(data, tmp_path, "--dropout", 0.1))
    succeeds("train", "--out", tmp_path, "--resume", "--device", "cpu")
    assert_same_run(tmp_path, run)


def test_init_continues_from_it_offline(run, data, tmp_path):
    succeeds("train", "--init", run, "--data", data, "--epochs", 1, "--lr", 0, "--device", "cpu", "--out", tmp_path)
    torch.testing.assert_close(*(dict(soag_net.load(each).named_parameters()) for each in (tmp_path, run)))
    assert checkpoint(tmp_path)["preparation"] == checkpoint(run)["preparation"]


def test_layer_none_trains_timms_own_model_from_its_pretrained_weights(data, tmp_path):
    with hub():
        succeeds(*tune_args(data, tmp_path, "--layer", "none", "--lr", 0, epochs=1))
        pretrained = timm.create_model(NAME, pretrained=True, num_classes=3)
    pretrained.fc.weight.data.zero_(), pretrained.fc.bias.data.zero_()
    torch.testing.assert_close(
        *(dict(each.named_parameters()) for each in (soag_net.load(tmp_path).network, pretrained))
    )


def test_the_layers_are_inserts_defaults():
    chosen = settings(model=f"timm/{NAME}", image_size=32)
    torch.manual_seed(1)
    ours = chosen.build(3)
    torch.manual_seed(1)
    inserted = insert(timm.create_model(NAME, num_classes=3), torch.zeros(2, 3, 32, 32))
    gates = [[module for module in model.modules() if isinstance(module, FusedSoAG)] for model in (ours, inserted)]
    torch.testing.assert_close(*([gate.state_dict() for gate in each] for each in gates), rtol=0, atol=0)
    assert [gate.gain for gate in gates[0]] == [gate.gain for gate in gates[1]]


@pytest.mark.parametrize(("name", "size"), [(NAME, 32), ("test_vit.r160_in1k", 64), ("test_convnext.r160_in1k", 32)])
def test_other_families_take_our_layers_in_either_form(name, size):
    model = settings(model=f"timm/{name}", image_size=size, layer="reference").build(3)
    assert set(layers(model)) == {SoAG} and model(torch.randn(2, 3, size, size)).shape == (2, 3)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_base_patch16_384", "convnext_tiny.fb_in22k_ft_in1k_384"])
def test_size_normalisation_and_crop_are_timms(name):
    pixels = np.random.default_rng(0).integers(256, size=(300, 410, 3), dtype=np.uint8)
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    preparation = resolve({"model": f"timm/{name}", "data": "set", "lr": 0}, "fp32").preparation()
    got = normalise(torch.from_numpy(read_image(pixels, preparation))[None], *preparation.affine())
    torch.testing.assert_close(got[0], timm.data.create_transform(**config)(Image.fromarray(pixels)))
    first, again, other = (read_random_crop(pixels, preparation, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_model_without_batch_norm_gets_a_lower_rate():
    assert [settings(model=f"timm/{name}").lr for name in (NAME, "test_vit.r160_in1k")] == [8e-4, 1e-4]


def test_its_onnx_file_matches_predict(run, data, tmp_path):
    pytest.importorskip("onnxruntime")
    np.testing.assert_allclose(*onnx_and_predict(run, data / "test", tmp_path), atol=1e-5)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([], "timm could not load test_resnet.r160_in1k: no route"),
        (["--model", "timm/resnet18.a1_1k"], "no pretrained model named resnet18.a1_1k; it has resnet18.a1_in1k"),
        (["--head", "conv"], "--head=conv is for the CIFAR networks"),
        (["--layer", "none", "--width", 8], "--width=8 is for SoAG layers, and --layer is none"),
        (["--recipe", "muon"], "--recipe=muon is for the CIFAR networks"),
        (["--layer", "first-order"], "is for the soag_resnet models"),
    ],
)
def test_bad_options_name_the_cause(data, tmp_path, extra, message):
    assert message in fails(*tune_args(data, tmp_path, *extra))
