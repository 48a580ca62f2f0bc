"""The C++ kernels' own branches: masks across tiles and parts, and the gate on both sides of each block size."""

import pytest
import torch
from routes import CPU, TYPES, Pool, check_pool, needs_extension, over, sample
from torch import nn

from soag_kernels import FusedSoAG, explain
from soag_kernels.engine import passes, route
from soag_kernels.testing import assert_accurate, reference_of, results

pytestmark = [needs_extension, pytest.mark.usefixtures("poisoned_buffers")]
MOMENTS = [target for target in CPU if target.form == "moments"]
NORMS = {
    "none": None,
    "batch": nn.BatchNorm1d,
    "running": nn.BatchNorm1d,
    "bare batch": lambda width: nn.BatchNorm1d(width, affine=False, track_running_stats=False),
    "layer": nn.LayerNorm,
    "layer without bias": lambda width: nn.LayerNorm(width, bias=False),
}


def check(target, layer, x, mask=None):
    dy, exact, plain = torch.randn_like(x), reference_of(layer), reference_of(layer, None)

    def run(model, x):
        found = results(model, x, dy, lambda x: model(x, mask))
        return found | {name: buffer.clone() for name, buffer in model.named_buffers()}

    with target.forced():
        assert explain(layer, x).gate == "fused"
        got = run(layer, x)
    want = run(exact, x.double())
    if mask is not None:
        passed = ~mask[:, None].expand_as(x)
        torch.testing.assert_close(got["y"][passed], x[passed], rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got["dx"][passed], dy[passed])
        got["y"], want["y"] = got["y"][~passed], want["y"][~passed]
    assert_accurate(got, want, x.dtype, None if mask is not None else lambda: run(plain, x))


@over(CPU, TYPES)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("channels", "pixels", "threads"), [(70, 301, 1), (3, 4201, 3)], indirect=["threads"])
def test_masks_hold_across_tiles_and_parts(target, dtype, channels_last, channels, pixels, threads):
    place = torch.arange(pixels)
    random, start, end = torch.rand(pixels) < 0.6, place < pixels // 3, place >= pixels // 2
    mask = torch.stack([random, start, end, place == pixels - 1, place < 0, place >= 0])
    x = sample((len(mask), channels, pixels), dtype, channels_last=channels_last)
    x.masked_fill_(~mask[:, None], float("nan"))
    check(target, FusedSoAG(channels, 20, act_layer=nn.SiLU, gain=(0.5, 3), dtype=dtype), x, mask)


@pytest.fixture
def own_products(request, monkeypatch):
    """Which products the streamed form takes depends on the processor. This tries either on any."""

    def forget():
        route.plans.clear()
        passes.planned.cache_clear()

    monkeypatch.setattr("soag_kernels.backends.cpu.OWN_PRODUCTS", request.param)
    forget()
    yield
    forget()


@over(CPU[1:2], [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("own_products", [False, True], indirect=True)
@pytest.mark.parametrize("threads", [5], indirect=True)
def test_either_streamed_product_holds_across_blocks(target, dtype, channels_last, own_products, threads):
    x = sample((9, 530, 47), dtype, channels_last=channels_last)
    check_pool(target, Pool(530, 200).to(dtype), x)
    mask = torch.rand(9, 47) < 0.7
    check(target, FusedSoAG(530, 20, dtype=dtype), x.masked_fill_(~mask[:, None], float("inf")), mask)


@over(CPU[1:2])
@pytest.mark.parametrize("own_products", [False], indirect=True)
def test_inference_in_chunks_keeps_each_sample_with_its_mask(monkeypatch, target, own_products):
    monkeypatch.setattr("soag_kernels.backends.cpu.products.CHUNK_ELEMENTS", 2500)
    layer, x, mask = FusedSoAG(4, 20), sample((5, 4, 30)), torch.rand(5, 30) < 0.5
    with target.forced(), torch.no_grad():
        y = layer(x, mask)
    assert_accurate({"y": y}, {"y": reference_of(layer)(x.double(), mask)}, torch.float32)


@over(MOMENTS, [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("batch", "width", "hidden", "activation", "threads"),
    [(8, 37, 19, nn.SiLU, 1), (5, 144, 80, nn.ReLU, 3), (260, 80, 70, nn.SiLU, 3)],
    indirect=["threads"],
)
def test_every_gate_matches_and_moves_its_statistics(target, dtype, norm, batch, width, hidden, activation, threads):
    layer = FusedSoAG(21, width, rd_channels=hidden, norm_layer=NORMS[norm], act_layer=activation, gain=(-1, 2))
    with torch.no_grad():
        for tensor in layer.norm.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5)
        if activation is nn.ReLU:  # Both sides of it, and far from its kink.
            layer.fc1.bias.copy_(6 - 12 * (torch.arange(hidden) % 3 == 1))
    check(target, layer.to(dtype).train(norm != "running"), sample((batch, 21, 3, 2), dtype))


@over(MOMENTS, [torch.float32, torch.float64])
def test_the_sigmoid_is_exact_over_its_whole_range(target, dtype):
    logits = torch.cat([torch.linspace(-30, 30, 301), torch.tensor([-1e30, -800, -80, 80, 800, 1e30])])
    logits = torch.cat([logits, torch.tensor([float("-inf"), float("inf"), float("nan")])]).to(dtype)
    layer = FusedSoAG(len(logits), 1, gain=(0, 1), dtype=dtype)
    with torch.no_grad(), target.forced():
        layer.fc2.weight.zero_()
        layer.fc2.bias.copy_(logits)
        y = layer(torch.ones(1, len(logits), 1, dtype=dtype))
    torch.testing.assert_close(y.flatten(), logits.sigmoid(), rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)


@over(CPU[:2])
@pytest.mark.parametrize("norm_type", [torch.float32, torch.float16])
def test_under_autocast_each_group_of_parameters_may_have_its_own_type(target, norm_type):
    layer, x = FusedSoAG(6, 20, norm_layer=nn.BatchNorm1d, act_layer=nn.SiLU), sample((9, 6, 5, 5), torch.float16)
    layer.norm.to(norm_type), layer.fc1.bfloat16(), layer.fc2.bfloat16()
    dy, exact = torch.randn_like(x), reference_of(layer)
    with target.forced(), torch.autocast("cpu", torch.float16):
        assert explain(layer, x).gate == "fused"
        got = results(layer, x, dy) | dict(layer.named_buffers())
    assert_accurate(got, results(exact, x.double(), dy) | dict(exact.named_buffers()), torch.bfloat16)
