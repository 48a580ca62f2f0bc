"""Paths and arithmetic that are particular to the Triton kernels. The common suite covers the rest."""

import pytest
import torch
from dropin import layouts
from routes import DEVICE, TRITON, Pool, check_layer, check_pool, in_layout, over, random_mask, sample
from torch import nn

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
import triton_interpreter  # noqa: E402, F401

from soag_kernels import FusedSoAG  # noqa: E402
from soag_kernels.backends import triton as backend  # noqa: E402
from soag_kernels.backends.triton import launch, tiles  # noqa: E402
from soag_kernels.backends.triton.blocks import locate, span_of  # noqa: E402
from soag_kernels.engine import passes, route  # noqa: E402
from soag_kernels.operands import Weights, problem_of  # noqa: E402
from soag_kernels.testing import relative_error  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_buffers")]
MOMENTS = [target for target in TRITON if target.form == "moments"]


@pytest.fixture
def small_card(monkeypatch):
    """Programs then walk several tiles each at sizes that the interpreter can manage, as on real inputs."""
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 1)
    monkeypatch.setattr(route, "plans", {})
    monkeypatch.setattr(passes, "planned", passes.planned.__wrapped__)


def with_holes(x):
    """`x` with NaN at the pixels that a random mask hides, and the mask."""
    mask = random_mask(x)
    return x.masked_fill_(~mask.unsqueeze(1), torch.nan), mask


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
    ids=["split pixels", "splits across samples", "wide and recomputed", "tiles of samples", "many parts of g"],
)
def test_programs_that_walk_several_tiles_match(target, dtype, shape, width, channels_last):
    if target.interpreted and target.form == "moments" and shape[1] > 64:
        width = 3  # The weights' gradients take a program for each channel and tile of the width.
    x = sample(shape, dtype, DEVICE, channels_last)
    x, mask = with_holes(x) if (dtype == torch.float16) == channels_last else (x, None)
    check_pool(target, Pool(shape[1], width).to(DEVICE), x, mask=mask)


@over([target for target in TRITON if target.form == "streamed"], [torch.float16])
def test_kept_projections_share_their_tensor_with_the_masks_counts(target, dtype):
    x, mask = with_holes(sample((3, 66, 5), dtype, DEVICE))
    check_pool(target, Pool(66, 3).to(DEVICE), x, mask=mask)


@pytest.mark.usefixtures("small_card")
@over(MOMENTS)
@pytest.mark.parametrize(("channels_last", "pixels"), [(False, 700), (True, 2200)], ids=["whole", "split"])
def test_the_scale_sums_over_several_tiles(target, channels_last, pixels):
    layer, x = (
        FusedSoAG(3, 4, act_layer=nn.SiLU, device=DEVICE),
        sample((1, 3, pixels), torch.float32, DEVICE, channels_last),
    )
    check_layer(target, layer, x, mask=random_mask(x))


def saved_by_pool(x, form, width=1, mask=None):
    weights = Weights(*torch.ones(2, width, x.shape[1], device=DEVICE), None, None)
    problem = problem_of(x, mask, 1, weights, "none", form)
    saved = backend.plan(problem).pool(x, mask, weights, True)[1]
    assert (saved.shape, saved.dtype) == backend.saved_spec(problem)
    return saved


@pytest.mark.parametrize(("channels", "width", "kept"), [(128, 64, 128), (128, 65, 0), (64, 8, 0)])
def test_projections_are_kept_only_when_wide_and_no_larger_than_x(channels, width, kept):
    assert saved_by_pool(torch.ones(1, channels, 1, device=DEVICE), "streamed", width).numel() == kept


def covariance_error(x, mask=None):
    channels, exact = x.shape[1], (x[0].flatten(1) if mask is None else x[0][:, mask[0]]).double()
    stats = saved_by_pool(x, "moments", mask=mask).flatten()[: (channels + 2) * channels].view(-1, channels).double()
    return relative_error(stats[:-2] - stats[-2].outer(stats[-2]), exact.cov(correction=0))


@pytest.mark.usefixtures("small_card")
@pytest.mark.parametrize(
    ("pixels", "real"),
    [(300, slice(3)), (1500, slice(1400, None)), (300, slice(5, None, 16)), (tiles.SHORT_MASK + 9, slice(-30, None))],
    ids=["three pixels", "the end", "one column", "the end of a long mask"],
)
def test_the_shift_comes_from_real_pixels_however_few(pixels, real):
    x, mask = torch.zeros(1, 4, pixels, device=DEVICE), torch.zeros(1, pixels, dtype=torch.bool, device=DEVICE)
    mask[:, real] = True
    x[:, :, real].normal_(1e4)
    assert covariance_error(x, mask) <= 2e-5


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
    assert saved_by_pool(x[None], "moments")[0, -1].abs().max() < 10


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
