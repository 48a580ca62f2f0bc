"""Mixed precision."""

import pytest
import torch
from dropin import BOTH, NEITHER, call, check, image, large_enough_for_moments, small, upstream
from routes import CPU, PLAIN, needs_extension, over
from torch import nn

from soag_kernels import explain
from soag_kernels.testing import assert_accurate, reference_of, relative_error

pytestmark = [needs_extension, pytest.mark.usefixtures("every_gate")]
HALVES = [torch.bfloat16, torch.float16]
ROUTES = CPU[:2] + [target for target in PLAIN if target.device == "cpu"]


def under_autocast(dtype, backward_inside=False):
    def action(model, x):
        with torch.autocast("cpu", dtype):
            y = model(x)
            assert y.dtype == x.dtype
            if backward_inside:
                y.backward(upstream(y))
                return y.detach()
        return y

    return action


@over(ROUTES, HALVES)
@pytest.mark.parametrize("half_input", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast_takes_either_input_type(target, dtype, half_input, backward_inside):
    plain = target.backend == "reference"
    rounds = (target.form, dtype) == ("streamed", torch.bfloat16)  # Its products are autocast's, as the reference's.
    with target.forced():
        got = check(
            under_autocast(dtype, backward_inside),
            x=image(dtype=dtype if half_input else torch.float32),
            baseline=call,
            kernels=NEITHER if plain else BOTH,
            limit=dtype if half_input or plain or backward_inside or rounds else torch.float32,
        )
    assert got["dproj_a.weight"].dtype == torch.float32


@over(CPU[:2], HALVES)
@pytest.mark.parametrize("cast", ["", "fc1", "proj_a proj_b", "proj_a proj_b fc1 fc2"])
def test_autocast_takes_children_of_any_type(target, dtype, cast):
    layer = small(norm_layer=nn.LayerNorm)
    for name in cast.split():
        getattr(layer, name).to(dtype)
    with target.forced():
        check(under_autocast(dtype), layer, baseline=call, limit=dtype)


def test_autocast_takes_projections_of_two_types():
    layer = small()
    layer.proj_b.bfloat16()
    check(under_autocast(torch.bfloat16), layer, baseline=call, kernels=NEITHER, limit=torch.bfloat16)


def test_autocast_leaves_float64_alone():
    check(under_autocast(torch.bfloat16), small().double(), image().double())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("fp32_norm", [False, True])
def test_a_model_cast_whole_works(dtype, fp32_norm):
    layer = small(norm_layer=nn.BatchNorm1d).eval().to(dtype)
    if fp32_norm:
        layer.norm.float()
    assert {value.dtype for name, value in check(model=layer, x=image(dtype=dtype)).items() if "norm" not in name} == {
        dtype
    }


def test_a_hooked_projection_does_not_overflow_fp16():
    layer, x = small(), image()
    for projection in (layer.proj_a, layer.proj_b):
        projection.register_forward_hook(lambda _, __, output: output + 300)
    with torch.autocast("cpu", torch.float16):
        y = layer(x)
    assert relative_error(y, reference_of(layer)(x.double())) <= 4e-3


def test_a_transform_under_autocast_does_not_round_the_moments():
    """`torch.func.grad` runs its backward pass under autocast, where the moments' products would be 16-bit."""
    (layer, x), routes = large_enough_for_moments(), []
    with torch.autocast("cpu", torch.bfloat16):
        torch.func.grad(lambda x: routes.append(explain(layer, x)) or x.sum())(x)
    assert routes[0][:2] == ("reference", "streamed")


def test_grad_scaler_skips_overflows_and_then_trains():
    def train(model, scaler, steps, autocast):
        optimiser = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(steps):
            optimiser.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=autocast):
                y = model(x.to(model[0].weight.dtype))
            scaler.scale(y.float().square().mean()).backward()
            scaler.step(optimiser)
            scaler.update()
        return {name: value - start[name] for name, value in model.state_dict().items()}

    model, x = nn.Sequential(nn.Conv2d(6, 6, 1), small()), image()
    start, exact = {name: value.clone() for name, value in model.state_dict().items()}, reference_of(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-28)
    got = train(model, scaler, 3, True)
    assert scaler.get_scale() == 2.0**12
    assert_accurate(got, train(exact, torch.amp.GradScaler("cpu", enabled=False), 2, False), torch.float16)
