"""`insert`."""

import copy
import pickle
from collections import namedtuple

import pytest
import torch
from torch import nn

from soag_kernels import FusedSoAG, SoAG, fuse, insert, unfuse

Pair = namedtuple("Pair", "x extra")
ALIVE = {"gate_bias": None}  # Layers that change the output from the start.


class Block(nn.Module):
    def __init__(self, inputs, outputs, pack=None):
        super().__init__()
        self.conv, self.norm, self.pack = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), pack

    def forward(self, x):
        y = self.norm(self.conv(x)).relu()
        return y if self.pack is None else self.pack(y)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.pool, self.act = Block(3, 8), nn.MaxPool2d(2), nn.ReLU()
        self.middle = nn.Sequential(nn.Conv2d(8, 12, 1), nn.Dropout(), nn.Upsample(scale_factor=2))
        self.up, self.unused, self.flat = Block(20, 5), Block(1, 1), nn.Flatten()

    def forward(self, x):
        skip = self.act(self.down(x))
        return self.flat(self.act(self.up(torch.cat([skip, self.middle(self.pool(skip))], 1))))


def photos(batch=2, size=8):
    return torch.randn(batch, 3, size, size)


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, FusedSoAG)}


def anatomy(model):
    """Every module's class and attributes, with tensors by their values, and modules and hooks by identity."""

    def described(value):
        if isinstance(value, dict):
            return {key: described(each) for key, each in value.items()}
        return (id(value), value.tolist()) if isinstance(value, torch.Tensor) else value

    return {name: (type(module), described(vars(module))) for name, module in model.named_modules()}


def assert_inserted(model, x, count, **options):
    """Keys and outputs stay, and each layer gets a gradient from the output."""

    def outputs():
        y = model(x)
        return y if isinstance(y, list) else [y]

    with torch.no_grad():
        keys, before = set(model.eval().state_dict()), outputs()
    assert insert(model, x, **options) is model
    assert len(layers(model)) == count
    assert {key for key in model.state_dict() if ".soag" not in key} == keys
    after = outputs()
    torch.testing.assert_close(after, before)
    gates = [layer.fc2.bias for layer in layers(model).values()]
    assert all(grad.any() for grad in torch.autograd.grad(sum(y.square().sum() for y in after), gates))


TINY = {"depths": (1, 1, 1, 1), "dims": (8, 16, 24, 32)}
SWIN = {"img_size": 32, "embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
TWINS = {"img_size": 32, "embed_dims": (8, 8, 8, 16), "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}
ONLY = {"features_only": True}
TIMM = {
    "resnet": ("test_resnet", {}, 4, 1),
    "efficientnet": ("test_efficientnet", {}, 5, 1),
    "convnext with as many channels as columns": ("convnext_atto", TINY, 4, 1),
    "swin with as many channels as rows": ("swin_tiny_patch4_window7_224", SWIN, 2, -1),
    "vit with as many channels as tokens": ("test_vit", {"img_size": 32, "embed_dim": 5, "num_heads": 1}, 6, -1),
    "densenet, whose stages are dicts": ("densenet121", {"growth_rate": 4, "block_config": (2, 2, 2, 2)}, 4, 1),
    "regnet, whose stages run their children": ("regnetx_002", {}, 4, 1),
    "twins, whose stages are misnamed lists": ("twins_pcpvt_small", TWINS, 4, -1),
    "tnt, whose tokens come second": ("tnt_s_patch16_224", {"img_size": 32, "embed_dim": 12, "depth": 2}, 2, -1),
    "features, flattened": ("convnext_atto", TINY | ONLY | {"out_indices": (0, 2)}, 3, 1),
    "features, hooked": ("test_resnet", ONLY | {"feature_cls": "hook"}, 4, 1),
    "features, wrapped": ("test_vit", ONLY | {"img_size": 32, "out_indices": (1, 2)}, 3, -1),
}


@pytest.mark.parametrize(("name", "options", "count", "axis"), TIMM.values(), ids=TIMM)
def test_timm_models(name, options, count, axis):
    model = pytest.importorskip("timm").create_model(name, **options)
    assert_inserted(model, photos(size=32), count)
    assert {layer.channel_dim for layer in layers(model).values()} == {axis}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("resnet18", (2, 3, 32, 32)),
        ("r3d_18", (1, 3, 4, 16, 16)),
        ("regnet_x_400mf", (2, 3, 32, 32)),
        ("mobilenet_v3_small", (2, 3, 64, 64)),
    ],
)
def test_torchvision_models(name, shape):
    assert_inserted(pytest.importorskip("torchvision").models.get_model(name), torch.randn(shape), 4)


def test_a_backbone_is_found_inside_a_model_and_its_layers_run_under_checkpointing():
    backbone, x = pytest.importorskip("timm").create_model("test_resnet"), photos(size=32)
    backbone.set_grad_checkpointing()
    model = insert(nn.Sequential(backbone), x, **ALIVE)
    assert list(layers(model)) == [f"0.layer{stage}.soag" for stage in (1, 2, 3, 4)] and backbone.grad_checkpointing
    model(x).sum().backward()
    assert all(layer.fc2.bias.grad.any() for layer in layers(model).values())


def test_a_network_of_timms_blocks_by_name():
    blocks = pytest.importorskip("timm").create_model("test_efficientnet").blocks
    assert_inserted(blocks, torch.randn(2, 24, 16, 16), 1, after="2.0")


def test_resnet50_gains_at_most_a_twentieth():
    with torch.device("meta"):
        model, x = pytest.importorskip("timm").create_model("resnet50"), photos(size=32)
    before = sum(each.numel() for each in model.parameters())
    assert before < sum(each.numel() for each in insert(model, x).parameters()) <= 1.05 * before
    assert all(each.is_meta for each in model.parameters())


def test_a_unet_by_name():
    assert_inserted(UNet(), photos(), 4, after=["down", "pool", "middle", "up"])


@pytest.mark.parametrize("after", ["down", "pool", "middle", "up.conv"])
def test_the_layer_gates_the_modules_output_before_any_hook_sees_it(after):
    model, x, seen = UNet().eval(), photos(), []
    model.get_submodule(after).register_forward_hook(lambda _, __, y: seen.append(y))
    twin = copy.deepcopy(model)
    (layer,) = layers(insert(model, x, after=after, **ALIVE)).values()
    twin.get_submodule(after).register_forward_hook(lambda _, __, y: layer(y))
    assert torch.equal(model(x), twin(x))
    assert torch.equal(seen[-2], layer(seen[-1]))


def test_the_trial_pass_leaves_no_trace():
    class Observer(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.cache = nn.Buffer(torch.zeros(())), {}

        def forward(self, x):
            self.calls += 1
            self.cache["x"] = self.last = x
            return x

    model = nn.Sequential(Observer(), UNet())
    model[1].down.eval()
    before = anatomy(model)
    after = anatomy(insert(model, photos(), after="1.middle"))
    del after["1.middle"][1]["_modules"]["soag"]
    assert {name: after[name] for name in before} == before


@pytest.mark.parametrize(
    "pack", [lambda y: (y, 7), lambda y: [y, 7], lambda y: Pair(y, 7)], ids=["tuple", "list", "named"]
)
@pytest.mark.parametrize("after", ["0", "0.0"])
def test_the_first_of_several_outputs_is_gated(pack, after):
    model, x = nn.Sequential(nn.Sequential(Block(3, 4, pack))).eval(), photos()
    before = model(x)
    (layer,) = layers(insert(model, x, after=after, **ALIVE)).values()
    got = model(x)
    assert type(got) is type(before) and torch.equal(got[0], layer(before[0])) and got[1] == 7


def test_a_shared_module_shares_its_layer():
    shared = Block(3, 3).eval()
    model, twin, x = nn.Sequential(shared, shared), copy.deepcopy(shared), photos()
    layer = insert(model, x, after="1", **ALIVE)[0].soag
    assert torch.equal(model(x), layer(twin(layer(twin(x)))))


@pytest.mark.parametrize("keywords", [False, True])
def test_several_inputs_and_tokens(keywords):
    model, x, memory = nn.TransformerDecoderLayer(6, 2, 8, batch_first=True), torch.randn(2, 6, 6), torch.randn(2, 3, 6)
    insert(model, {"tgt": x, "memory": memory} if keywords else (x, memory), after=["self_attn", "norm3"])
    assert [(layer.channels, layer.channel_dim) for layer in layers(model).values()] == [(6, -1)] * 2


def test_type_and_mode_follow_the_model_whatever_autocast_says():
    assert insert(UNet().double(), photos().double(), after="up").up.soag.fc1.weight.dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        layer = insert(UNet(), photos(), after="up", width=10).up.soag
    assert (layer.fc1.weight.dtype, layer.training, layer.width, layer.hidden) == (torch.float32, True, 10, 40)
    assert not insert(UNet().eval(), photos(), after="up").up.soag.norm.training


@pytest.mark.parametrize(("pack", "axis"), [(lambda y: y.repeat(1, 2, 1, 1), 1), (lambda y: y.movedim(1, -1), None)])
def test_a_concatenation_keeps_its_axis_and_a_permutation_does_not(pack, axis):
    model = nn.Sequential(Block(3, 4, pack))
    if axis is None:
        with pytest.raises(ValueError, match="channel axis is unclear"):
            insert(model, photos(), after="0")
    else:
        assert insert(model, photos(), after="0")[0].soag.channel_dim == axis


@pytest.mark.parametrize("options", [{"rd_channels": 2}, {"rd_ratio": 0.25}])
def test_the_hidden_size_can_be_chosen(options):
    assert insert(UNet(), photos(), after="down", **options).down.soag.hidden == 2


def test_an_unclear_axis_is_asked_for():
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Linear(4, 4)), torch.randn(2, 4, 4)
    with pytest.raises(ValueError, match=r"'0' returns shape \(2, 4, 4\), whose channel axis is unclear"):
        insert(model, x, after="0")
    assert insert(model, x, after="0", channel_dim=1)[0].soag.channel_dim == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "no stages of a UNet"),
        ({"after": []}, ValueError, "after is empty"),
        ({"after": ["up", "midle"]}, ValueError, "'midle'.*such as 'middle'"),
        ({"after": nn.Sequential()}, TypeError, "holds a Sequential"),
        ({"after": ["up", "up"]}, ValueError, "only once"),
        ({"after": ["up", "down"]}, ValueError, "'down' already has an inserted layer"),
        ({"after": ["up", "unused"]}, ValueError, "'unused' was not called"),
        ({"after": ["up", "act"]}, ValueError, r"'act' is shared.*\(2, 5, 8, 8\)"),
        ({"after": ["up", "flat"]}, ValueError, r"shape \(2, 320\), expected floats in 3 or more"),
        ({"after": "up", "channel_dim": 2}, ValueError, "channel_dim is 2"),
        ({"after": "up", "widht": 2}, TypeError, "widht"),
        ({"after": "up", "example_input": torch.zeros(2, 4, 8, 8)}, RuntimeError, "3 channels"),
    ],
)
def test_an_error_names_its_cause_and_changes_nothing(options, error, message):
    model = insert(UNet(), photos(), after="down")
    before = anatomy(model)
    with pytest.raises(error, match=message):
        insert(model, **{"example_input": photos()} | options)
    assert anatomy(model) == before


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Block(3, 4, lambda y: {"y": y}), TypeError, "'0' returns a dict"),
        (lambda: nn.LazyConv2d(4, 1), ValueError, "'0' is lazy"),
        (lambda: torch.compile(Block(3, 4), backend="eager"), TypeError, "'0' is compiled"),
        (lambda: nn.Sequential(nn.Flatten(2), nn.GRU(64, 4)), ValueError, "batch_first=False"),
    ],
)
def test_what_cannot_take_a_layer_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        insert(nn.Sequential(make()), photos(), after="0")


def inserted():
    return insert(UNet(), photos(), after=["down", "middle"], **ALIVE).eval()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_copy_runs_its_own_layers(clone):
    model, x = inserted(), photos()
    twin, want = clone(model), model(x)
    nn.init.zeros_(model.down.soag.fc2.weight)
    assert torch.equal(twin(x), want) and not torch.equal(model(x), want)
    assert type(twin.down) is type(model.down) and isinstance(twin.down, Block)


def test_it_reloads_and_converts():
    model, twin, x = inserted(), inserted(), photos()
    twin.load_state_dict(model.state_dict())
    assert [type(module) for module in unfuse(twin).modules()].count(SoAG) == 2
    torch.testing.assert_close(twin(x), model(x))
    assert torch.equal(fuse(twin)(x), model(x))


def test_a_graph_compiled_without_the_layers_is_not_reused():
    model, x = UNet().eval(), photos()
    before = torch.compile(model, fullgraph=True, backend="eager")(x)
    insert(model, x, after="down", **ALIVE)
    after = torch.compile(model, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(after, model(x))
    assert not torch.allclose(after, before)


def test_it_compiles_for_training():
    model, x = inserted().train(), photos(8)
    model.middle[1].p = 0
    twin = copy.deepcopy(model)
    model(x).square().mean().backward()
    torch.compile(twin, fullgraph=True, backend="aot_eager")(x).square().mean().backward()
    torch.testing.assert_close(twin.down.soag.proj_a.weight.grad, model.down.soag.proj_a.weight.grad)
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("strict", [False, True])
def test_it_exports(strict):
    model, x = inserted(), photos(5)
    program = torch.export.export(model, (photos(),), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict)
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize(("optimiser", "rate"), [(torch.optim.SGD, 0.1), (torch.optim.AdamW, 3e-3)])
def test_the_default_learns_a_gate_that_depends_on_the_image(optimiser, rate, batch):
    """The right factor is 1.5 where the first two channels agree in sign, and 0.5 where they are opposed."""

    def task(batch):
        x, sign = torch.randn(batch, 3, 32), torch.randn(batch, 1).sign()
        x[:, 1] = sign * x[:, 0]
        return x, x * (1 + sign.unsqueeze(1) / 2)

    model = insert(nn.Sequential(nn.Identity()), task(1)[0], after="0", channel_dim=1)
    optimiser = optimiser(model.parameters(), rate)
    for _ in range(150):
        x, y = task(batch)
        nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
        optimiser.zero_grad()
    x, y = task(256)
    assert nn.functional.mse_loss(model.eval()(x), y) < 0.025  # No constant factor does better than 0.25.
