"""Paths and arithmetic that are particular to the Triton kernels. The common suite covers the rest."""

import pytest
import torch
from dropin import layouts
from routes import DEVICE, TRITON, Pool, check_layer, check_pool, in_layout, over, sample
from torch import nn

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from soag_kernels.backend import Weights  # noqa: E402
from soag_kernels.triton_backend import tiles  # noqa: E402
from soag_kernels.triton_backend.blocks import locate, span_of  # noqa: E402

from soag_kernels import FusedSoAG, triton_backend  # noqa: E402
from soag_kernels.testing import relative_error  # noqa: E402

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
MOMENTS = [target for target in TRITON if target.form == "moments"]


@pytest.fixture
def small_card(monkeypatch):
    """Programs then walk several tiles each at sizes that the interpreter can manage, as on real inputs."""
    monkeypatch.setattr(tiles, "multiprocessors", lambda device: 1)


@pytest.mark.usefixtures("small_card")
@over(TRITON, [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("shape", "width", "channels_last"),
    [
        ((1, 5, 47, 49), 9, False),
        ((3, 40, 13, 11), 9, True),
        ((1, 136, 9, 15), 70, True),
        ((35, 3, 1, 2), 5, False),
        ((1, 2, 2, 2), 1100, False),
    ],
    ids=["split pixels", "splits across samples", "wide and recomputed", "tiles of samples", "many shares of g"],
)
def test_programs_that_walk_several_tiles_match(target, dtype, shape, width, channels_last):
    check_pool(target, Pool(shape[1], width).to(DEVICE), sample(shape, dtype, DEVICE, channels_last))


@pytest.mark.usefixtures("small_card")
@over(MOMENTS)
@layouts
def test_the_scale_sums_over_several_tiles(target, channels_last):
    layer = FusedSoAG(3, 4, act_layer=nn.SiLU, device=DEVICE)
    check_layer(target, layer, sample((1, 3, 40, 55), device=DEVICE, channels_last=channels_last))


@pytest.mark.parametrize(("channels", "width", "kept"), [(128, 64, 128), (128, 65, 0), (64, 8, 0)])
def test_projections_are_kept_only_when_wide_and_no_larger_than_x(channels, width, kept):
    x, pool = torch.ones(1, channels, 1, 1, device=DEVICE), Pool(channels, width).to(DEVICE)
    _, saved = triton_backend.stream(x, Weights(*pool.parameters()), True)
    assert (saved.shape, saved.dtype) == triton_backend.saved_spec(x, width, "streamed")
    assert saved.numel() == kept


def covariance_error(x):
    stats, exact = triton_backend.moments(x)[0].double(), x[0].flatten(1).double()
    return relative_error(stats[:-2] - stats[-2].outer(stats[-2]), exact.cov(correction=0))


@layouts
@pytest.mark.parametrize(
    ("dtype", "mean"), [(torch.float32, 1e4), (torch.float16, 500), (torch.bfloat16, 100)], ids=str
)
def test_the_shift_removes_a_large_mean_exactly(dtype, mean, channels_last):
    x = (torch.randn(1, 4, 20, 20, device=DEVICE) + mean).to(dtype)
    assert covariance_error(in_layout(x, channels_last)) <= 2e-5


def test_16_bit_values_around_zero_are_not_rounded_again():
    assert covariance_error(sample((1, 4, 20, 20), torch.bfloat16, DEVICE)) <= 2e-5


def test_an_outlier_never_becomes_the_shift():
    x = torch.randn(64, 64, device=DEVICE) + 1e6 * torch.eye(64, device=DEVICE)  # At each pixel in turn.
    assert triton_backend.moments(x.reshape(1, 64, 8, 8))[0, -1].abs().max() < 10


def test_a_difference_beyond_fp16_does_not_overflow():
    x = torch.full((1, 2, 16, 16), 60000.0, dtype=torch.float16, device=DEVICE)
    x[0, :, 0, 0] = -60000.0
    assert covariance_error(x) <= 4e-3


@over(TRITON)
@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_fp16_weight_gradients_survive_any_size_of_dz(target, size):
    pool, x = Pool(8, 8).to(DEVICE), sample((2, 8, 6, 6), torch.float16, DEVICE)
    dz = size * torch.randn(2, 8, device=DEVICE)
    with target.forced():
        got = torch.autograd.grad(pool(x), list(pool.parameters()), dz)
    want = torch.autograd.grad(pool.double().as_drawn(x.double()), list(pool.parameters()), dz.double())
    assert max(map(relative_error, got, want)) <= 4e-3


@triton.jit
def last_offset_kernel(out_ptr, index, pixels, span, CHANNELS_LAST: tl.constexpr):
    sample, _, end = span_of(index, pixels, span, 16)
    lane = tl.arange(0, 16)
    offsets, mask = locate(sample, end - 16, 48 + lane[:, None], lane[None, :], pixels, 64, CHANNELS_LAST)
    tl.store(out_ptr, tl.max(tl.where(mask, offsets, 0)))


@layouts
@pytest.mark.parametrize(("batch", "pixels"), [(2049, 2**14), (1, 2**26), (2, 2**32)])
def test_offsets_do_not_wrap_at_32_bits(batch, pixels, channels_last):
    out = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    last_offset_kernel[(1,)](out, batch * pixels // 8192 - 1, pixels, 512, channels_last)
    assert out.item() == batch * 64 * pixels - 1
