"""timm, torchvision and PEFT, as installed, and what pruning libraries do."""

from functools import partial

import pytest
import torch
from dropin import BOTH, NEITHER, check, image, kernel_calls, small
from routes import needs_extension, sample
from torch import nn

from soag_kernels import AnyBatchNorm1d, FusedSoAG, SecondOrderPool, SoAG, explain
from soag_kernels.testing import assert_accurate, reference_of

pytestmark = needs_extension
IDENTITY = partial(FusedSoAG, gain=(0, 2), gate_bias=0)


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, FusedSoAG)]


def is_identity(layer):
    x = torch.randn(2, layer.channels, 3, 3)
    return torch.equal(layer(x), x)


@pytest.mark.parametrize(
    ("name", "options"),
    [("resnet50", {"block_args": {"attn_layer": FusedSoAG}}), ("efficientnet_b0", {"se_layer": FusedSoAG})],
)
def test_timm_models_train(name, options):
    model = pytest.importorskip("timm").create_model(name, num_classes=4, **options)
    layers = layers_of(model)
    assert len(layers) == 16
    x, labels, losses = torch.randn(4, 3, 64, 64), torch.arange(4), []
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    with kernel_calls() as seen:
        for _ in range(2):  # A ResNet's branches start at zero, so its layers' first gradients are zero.
            optimiser.zero_grad()
            losses.append(nn.functional.cross_entropy(model(x), labels))
            losses[-1].backward()
            optimiser.step()
    assert seen == BOTH
    assert losses[1] < losses[0]
    assert all(layer.proj_a.weight.grad.any() for layer in layers)
    twin = reference_of(model.eval(), None)
    with torch.no_grad():
        assert_accurate({"logits": model(x)}, {"logits": twin(x)}, torch.float32)


@pytest.mark.parametrize("gate_layer", [nn.Hardsigmoid, "hard_sigmoid"], ids=["class", "name"])
def test_timms_gate_layer_replaces_the_sigmoid(gate_layer):
    se_layer = partial(FusedSoAG, width=8, gain=(0, 1), gate_layer=gate_layer, gate_bias=1.5)
    mobilenet = pytest.importorskip("timm.models.mobilenetv3")  # Its named networks do not take `se_layer`.
    model = mobilenet.MobileNetV3(mobilenet.decode_arch_def([["ir_r1_k3_s2_e2_c16_se0.25"]]), se_layer=se_layer)
    layer = layers_of(model)[0]
    x = sample((2, layer.channels, 5, 4))
    torch.testing.assert_close(layer(x), 0.75 * x)
    layer.fc2.reset_parameters()
    check(model=layer, x=x)
    assert model(torch.randn(2, 3, 32, 32)).isfinite().all()


def test_the_identity_start_survives_timms_efficientnet():
    layers = layers_of(pytest.importorskip("timm").create_model("test_efficientnet_gn", se_layer=IDENTITY))
    assert layers and all(map(is_identity, layers))


def test_torchvisions_mbconv_gives_the_width_and_the_activation():
    efficientnet = pytest.importorskip("torchvision.models.efficientnet")
    block = efficientnet.MBConv(efficientnet.MBConvConfig(2, 3, 1, 24, 24, 1), 0, nn.BatchNorm2d, se_layer=FusedSoAG)
    (layer,), x = layers_of(block), sample((3, 48, 5, 4))
    assert (layer.channels, layer.width, type(layer.act), explain(layer, x).gate) == (48, 6, nn.SiLU, "fused")
    check(model=layer, x=x)
    assert block(x[:, :24]).shape == (3, 24, 5, 4)


def test_init_weights_brings_the_identity_back_after_torchvisions_efficientnet():
    efficientnet = pytest.importorskip("torchvision.models.efficientnet")
    config = efficientnet.MBConvConfig(2, 3, 1, 8, 8, 1, block=partial(efficientnet.MBConv, se_layer=IDENTITY))
    (layer,) = layers_of(efficientnet.EfficientNet([config], 0.0))
    assert not is_identity(layer)
    layer.init_weights()
    assert is_identity(layer)


@pytest.mark.parametrize("kind", [SoAG, FusedSoAG, SecondOrderPool])
def test_a_video_model_moves_to_channels_last_3d(kind):
    model, x = nn.Sequential(nn.Conv3d(3, 6, 2), kind(6, 20)), sample((4, 3, 3, 5, 4))
    want, parameters = model(x), list(model.parameters())
    want.square().sum().backward()  # Gradients move too.
    model.to(memory_format=torch.channels_last_3d)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last_3d)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert model[1].proj_a.weight.shape == model[1].proj_a.weight.grad.shape == (20, 6, 1, 1)
    got = model(x.contiguous(memory_format=torch.channels_last_3d))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert got.dim() == 2 or got.is_contiguous(memory_format=torch.channels_last_3d)


def prune(module, axis, size_name, keep):
    """As Torch-Pruning does: new, smaller tensors and sizes in a child, and nothing in its parent."""
    for name, tensor in module.state_dict().items():
        if tensor.dim() > axis:
            smaller = tensor.index_select(axis, torch.tensor(keep))
            setattr(module, name, smaller if name.startswith("running") else nn.Parameter(smaller))
    setattr(module, size_name, len(keep))


@pytest.mark.parametrize("kind", [SoAG, FusedSoAG])
@pytest.mark.parametrize("hooked", [False, True])
def test_pruning_channels_width_and_hidden_equals_zeroing_them(kind, hooked):
    layer, x = kind(16, 12, norm_layer=AnyBatchNorm1d), sample((8, 16, 5, 4))
    channels, width, hidden = list(range(0, 16, 2)), list(range(3, 12)), [0, 1, 2, 3]
    with torch.no_grad():
        x[:, 1::2], layer.fc1.weight[:, :3], layer.fc2.weight[:, 4:] = 0, 0, 0
    want = layer(x)[:, channels]
    for projection in (layer.proj_a, layer.proj_b):
        prune(projection, 1, "in_channels", channels)
        prune(projection, 0, "out_channels", width)
    prune(layer.norm, 0, "num_features", width)
    prune(layer.fc1, 1, "in_features", width)
    prune(layer.fc1, 0, "out_features", hidden)
    prune(layer.fc2, 1, "in_features", hidden)
    prune(layer.fc2, 0, "out_features", channels)
    if hooked:
        layer.proj_a.register_forward_hook(lambda *_: None)
    assert (layer.channels, layer.width, layer.hidden) == (8, 9, 4)
    torch.testing.assert_close(layer(x[:, channels]), want)


@pytest.mark.parametrize(("child", "kernels"), [("proj_a", NEITHER), ("fc1", BOTH)])
def test_lora_changes_the_output_gets_its_gradients_and_merges(child, kernels):
    peft = pytest.importorskip("peft")
    layer, x = small(), image()
    before = layer(x)
    config = peft.LoraConfig(r=2, target_modules=[child], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(layer), config)
    got = check(model=model, x=x, kernels=kernels)
    assert not torch.allclose(got["y"], before)
    assert sum("lora" in name for name in got) == 2

    merged = model.merge_and_unload()
    assert explain(layer, x).backend == "cpu"
    torch.testing.assert_close(merged(x), got["y"])
