"""Inputs on which careless arithmetic fails."""

import pytest
import torch
from dropin import layouts
from routes import ALL, CPU, KERNELS, PLAIN, Pool, check_pool, in_layout, over, sample

from soag_kernels import FusedSoAG, routing
from soag_kernels.testing import relative_error

ROUTES = KERNELS + PLAIN


def zero_sum_pool(channels, width, device):
    """Filters that cancel whatever all channels share."""
    pool = Pool(channels, width, biases=(False, False)).to(device)
    with torch.no_grad():
        for weight in pool.parameters():
            weight -= weight.mean(1, keepdim=True)
    return pool


def shared_signal(ratio, device, shape=(2, 16, 24, 24)):
    return (torch.randn(shape) + ratio * torch.randn(shape[0], 1, *shape[2:])).to(device)


@over(ALL)
@layouts
def test_a_large_mean_costs_no_accuracy(target, channels_last):
    x = in_layout(torch.randn(2, 16, 24, 24, device=target.device) + 100, channels_last)
    check_pool(target, zero_sum_pool(16, 32, target.device), x)


@over(CPU)
@layouts
def test_a_mean_that_changes_across_the_image_is_right(target, channels_last):
    x = torch.randn(1, 8, 150, 150) + 30
    x[:, :, :10] = 0  # A letterbox.
    x[0, 0, 0, 0] = 1e4
    check_pool(target, Pool(8, 16), in_layout(x, channels_last))


@over(ROUTES, [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("ratio", [10, 50])
def test_a_shared_signal_survives_16_bit_inputs(target, dtype, ratio):
    pool = zero_sum_pool(16, 32, target.device).to(dtype)
    check_pool(target, pool, shared_signal(ratio, target.device).to(dtype))


@over(CPU[:2])
@layouts
@pytest.mark.parametrize(("mean", "spread"), [(30, 1), (500, 0.5), (1000, 1)])
def test_a_large_mean_survives_bf16_inputs(target, channels_last, mean, spread):
    x = in_layout((torch.randn(2, 16, 63, 63) * spread + mean).bfloat16(), channels_last)
    check_pool(target, zero_sum_pool(16, 32, "cpu").bfloat16(), x)


@over(ROUTES)
@pytest.mark.parametrize("ratio", [3, 10, 100])
def test_the_moments_form_loses_no_more_than_its_stated_limit(target, ratio):
    pool, x = zero_sum_pool(16, 32, target.device), shared_signal(ratio, target.device)
    with target.forced(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        z = pool(x)
    limit = max(2e-5, 6e-7 * ratio**2 if target.form == "moments" else 0)  # Typically 4e-7 ratio².
    assert relative_error(z, pool.double().as_drawn(x.double())) <= limit


@over([target for target in ROUTES if target.form == "moments"])
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_moments_form_ignores_the_tf32_switches(target, precision):
    pool, x = zero_sum_pool(16, 32, target.device), shared_signal(3, target.device)
    torch.set_float32_matmul_precision(precision)
    try:
        with target.forced():
            z = pool(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert relative_error(z, pool.double().as_drawn(x.double())) <= 2e-5


@over(KERNELS)
def test_small_fp16_gradients_do_not_underflow(target):
    pool, x = Pool(16, 32).to(target.device), 30 * sample((2, 16, 32, 32), torch.float16, target.device)
    with target.forced():
        dz = 1e-4 * torch.randn(2, 32, device=target.device)
        (dx,) = torch.autograd.grad(pool(x.requires_grad_()), x, dz)
    exact = x.detach().double().requires_grad_()
    (want,) = torch.autograd.grad(pool.double().as_drawn(exact), exact, dz.double())
    assert relative_error(dx, want) <= max(4e-3, 2 * relative_error(want.half(), want))


@over(ROUTES)
@pytest.mark.parametrize(("projection", "side"), [(300, 4), (5, 64)])
def test_the_statistic_does_not_overflow_under_fp16_autocast(target, projection, side):
    layer, seen = FusedSoAG(4, 16, device=target.device), []
    for bias in (layer.proj_a.bias, layer.proj_b.bias):
        torch.nn.init.constant_(bias, projection)
    layer.norm.register_forward_hook(lambda module, inputs, z: seen.append(z))
    with target.forced(), torch.autocast(target.device, torch.float16):
        y = layer(torch.zeros(1, 4, side, side, dtype=torch.float16, device=target.device))
    assert y.isfinite().all()
    assert relative_error(seen[0], torch.full((1, 16), float(projection**2))) <= 4e-3


@over([target for target in KERNELS if not target.interpreted])
@layouts
def test_rounding_does_not_grow_with_millions_of_pixels(target, channels_last):
    x = in_layout(torch.rand(1, 2, 2048, 2048, device=target.device) + 1, channels_last)
    check_pool(target, Pool(2, 2).to(target.device), x)


@over(ALL, [torch.float32, torch.bfloat16, torch.float16])
@layouts
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_sample_shows_and_spoils_no_other(target, dtype, channels_last, value):
    layer = FusedSoAG(5, 19, device=target.device, dtype=dtype)
    clean = sample((3, 5, 7, 7), dtype, target.device, channels_last)
    spoilt = clean.clone()
    spoilt[1, 2, 3, 4] = value
    outputs = []
    for x in (clean, spoilt):
        with target.forced():
            y = layer(x.requires_grad_())
        outputs.append((y, *torch.autograd.grad(y, x, torch.ones_like(y))))
    for before, after in zip(*outputs, strict=True):
        assert not after[1].isfinite().any()
        assert torch.equal(after[::2], before[::2])


@over([target for target in CPU if target.form == "moments"], [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(target, dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(1, 1, 256, 256)
    with target.forced():
        y, gate = routing.kernels("cpu").scale(x, torch.tensor([[0.3]]))
    want = (x.float() * (1 + gate)).to(dtype)
    # The bf16 conversion instruction flushes subnormals, which are under 1.2e-38.
    torch.testing.assert_close(y, want, rtol=0, atol=torch.finfo(torch.float32).tiny, equal_nan=True)
