"""Inputs on which careless arithmetic fails."""

from contextlib import nullcontext

import pytest
import torch
from dropin import layouts
from routes import ALL, CPU, KERNELS, PLAIN, Pool, case, check_pool, in_layout, over, random_mask, sample

from soag_kernels import FusedSoAG, second_order_pool, use_backend
from soag_kernels.engine import passes
from soag_kernels.operands import Problem, image_of
from soag_kernels.testing import assert_accurate, reference_of, relative_error, results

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


# Forcing the moments form elsewhere overrides the plan, which would not choose it for these inputs.
EXACT = [(t, torch.float32) for t in ALL if t.backend != "triton" or t.form == "streamed"]
EXACT += [(t, torch.float64) for t in CPU]


@pytest.mark.parametrize(("target", "dtype"), [case(*each) for each in EXACT], ids=str)
@pytest.mark.parametrize(("ratio", "masked"), [(3, False), (10, True), (100, False), (1000, False), (1000, True)])
def test_filters_that_cancel_a_strong_signal_lose_no_digits(target, dtype, ratio, masked):
    x = shared_signal(ratio, target.device, (4, 16, 12, 12))
    x[3] = torch.randn(16, 12, 12)  # An ordinary sample among them.
    mask = random_mask(x) if masked else None
    check_pool(target, zero_sum_pool(16, 32, target.device).to(dtype), in_layout(x.to(dtype), masked), mask=mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("route", ["default", "aten", "vmap", "compiled", "penalty"])
def test_no_route_chooses_a_form_that_loses_digits(route, dtype):
    pool, x = zero_sum_pool(4, 128, "cpu").to(dtype), shared_signal(1000, "cpu", (3, 4, 32, 32)).to(dtype)

    def outcome(model, forward, x):
        if route != "penalty":
            return results(model, x, dz, forward)
        return {"dx": torch.autograd.grad(forward(x.requires_grad_()), x, dz.to(x), create_graph=True)[0]}

    exact, dz = reference_of(pool), torch.randn(3, 128)
    forward = {"vmap": lambda x: torch.vmap(pool)(x[None])[0], "compiled": torch.compile(pool, backend="aot_eager")}
    with use_backend("aten") if route == "aten" else nullcontext():
        got = outcome(pool, forward.get(route, pool), x)
    assert_accurate(got, outcome(exact, exact.as_drawn, x.double()), dtype, lambda: outcome(pool, pool.as_drawn, x))


@over([target for target, dtype in EXACT if dtype == torch.float32])
def test_a_mean_of_squares_is_not_negative(target):
    """Colour opponents on a photo that is nearly grey, beside a filter that cancels nothing."""
    x = (torch.rand(2, 1, 32, 32) * 255 + 0.01 * torch.randn(2, 3, 32, 32)).to(target.device)
    weight = torch.tensor([[1, -1, 0], [0.5, 0.5, -1], [0.3, -0.7, 0.4], [1, 1, 1]], device=target.device)
    with target.forced():
        z = second_order_pool(x, weight, weight)
    want = (x.double().flatten(2).mT @ weight.double().T).square().mean(1)
    torch.testing.assert_close(z.double(), want, rtol=1e-2, atol=0)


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


@over([target for target in KERNELS if (target.backend, target.form) != ("aten", "streamed")])
def test_small_fp16_gradients_do_not_underflow(target):
    """The aten backend's streamed form has the reference's convolutions, and underflows as they do."""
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
    factor, problem = torch.tensor([[1.574]]), Problem(image_of(x, None, 1), 1, dtype, x.device, "none", "moments")
    with target.forced():
        y = passes.planned("cpu", problem._replace(types=(dtype,) * 4)).scale(x, None, factor)
    want = (x.float() * factor).to(dtype)
    # The bf16 conversion instruction flushes subnormals, which are under 1.2e-38.
    torch.testing.assert_close(y, want, rtol=0, atol=torch.finfo(torch.float32).tiny, equal_nan=True)
