"""The gate's kernels, inside the whole layer. The common suite has them at sizes under one tile."""

from functools import partial

import pytest
import torch
from routes import DEVICE, sample
from torch import nn

pytest.importorskip("triton")

import triton_interpreter  # noqa: F401

from soag_kernels import FusedSoAG, explain, use_backend
from soag_kernels.backends.triton import WholeLayer, tiles
from soag_kernels.engine import passes, route
from soag_kernels.testing import assert_accurate, reference_of, results

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_buffers")]
NORMS = {
    "none": None,
    "batch": nn.BatchNorm1d,
    "running": lambda width: nn.BatchNorm1d(width).eval(),
    "layer": nn.LayerNorm,
    "bare batch": partial(nn.BatchNorm1d, affine=False, track_running_stats=False),
    "bare layer": partial(nn.LayerNorm, elementwise_affine=False),
    "layer without bias": partial(nn.LayerNorm, bias=False),
}


def lively(channels, width, hidden, norm, **options):
    """A layer whose norm is not the identity that it starts as."""
    layer = FusedSoAG(channels, width, rd_channels=hidden, gain=(0.25, 2), **options)
    if NORMS[norm]:
        layer.norm = NORMS[norm](width)
    with torch.no_grad():
        for tensor in layer.norm.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
    return layer.to(DEVICE)


def check(layer, x, form="moments", limit=torch.float32):
    """Holds the output, each gradient and the running statistics to the reference's."""
    exact, dy = reference_of(layer), torch.randn_like(x)
    with use_backend("triton", form):
        assert explain(layer, x).gate == "fused"
        got = results(layer, x, dy)
    want = results(exact, x.double(), dy)
    assert_accurate(got | dict(layer.named_buffers()), want | dict(exact.named_buffers()), limit)


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """The passes that a test has planned."""
    found = []
    monkeypatch.setattr(route, "plans", {})
    monkeypatch.setattr(
        passes, "planned", lambda name, problem: found.append(passes.backend(name).plan(problem)) or found[-1]
    )
    return found


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
@pytest.mark.parametrize("norm", NORMS)
def test_every_norm_and_activation_matches(planned, norm, activation):
    form = "moments" if activation is nn.ReLU else "streamed"
    check(lively(3, 7, 5, norm, act_layer=activation), sample((4, 3, 2, 3), device=DEVICE), form)
    assert isinstance(planned[-1], WholeLayer)


@pytest.mark.parametrize(
    ("norm", "batch", "channels", "width", "hidden"),
    [
        ("batch", 65, 2, 3, 2),
        ("layer", 33, 2, 5, 2),
        ("batch", 4, 3, 70, 37),
        ("layer", 2, 3, 530, 3),
        ("running", 2, 70, 9, 260),
    ],
    ids=["tiles of samples", "layer over tiles of samples", "tiles of fc1", "many terms", "tiles of fc2"],
)
def test_sizes_past_each_tile_match(norm, batch, channels, width, hidden):
    check(lively(channels, width, hidden, norm), sample((batch, channels, 2, 2), device=DEVICE))


def test_a_large_sample_is_shared_among_programs(monkeypatch):
    monkeypatch.setattr(tiles, "SMALL_SAMPLE", 0)
    check(lively(3, 7, 5, "batch"), sample((4, 3, 5, 9), device=DEVICE))


def test_a_wide_gate_runs_in_torch_inside_the_same_node(planned):
    check(lively(3, 17, 2**14, "layer", act_layer=nn.SiLU), sample((2, 3, 2, 3), device=DEVICE))
    assert not isinstance(planned[-1], WholeLayer)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_running_statistics_move_as_torchs_at_each_step(momentum):
    layer = lively(3, 7, 5, "batch")
    layer.norm.momentum = momentum
    for _ in range(2):
        check(layer, sample((4, 3, 2, 2), device=DEVICE))
    assert layer.norm.num_batches_tracked == 2


@pytest.mark.parametrize("half", ["proj_a proj_b", "fc1 fc2", "norm", "proj_a proj_b fc1 fc2 norm"])
def test_under_autocast_each_part_may_have_its_own_type(half):
    layer = lively(3, 7, 5, "batch", act_layer=nn.SiLU)
    for name in half.split():
        getattr(layer, name).half()
    with torch.autocast(DEVICE, torch.float16):
        check(layer, sample((6, 3, 2, 3), torch.float16, DEVICE), limit=torch.float16)
