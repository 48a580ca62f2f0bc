"""One suite for every backend, form, type and layout, against the reference in float64."""

import pytest
import torch
from dropin import layouts
from routes import (
    ALL,
    CPU,
    KERNELS,
    TYPES,
    Pool,
    check_layer,
    check_pool,
    crossed,
    off_the_kink,
    over,
    same_order,
    sample,
)

from soag_kernels import FusedSoAG
from soag_kernels.testing import assert_accurate, reference_of, results

pytestmark = pytest.mark.usefixtures("poisoned_buffers")

# (shape of x, width): whole tiles, sizes under a tile, odd sizes, several tiles each way, and a clip.
SHAPES = [
    ((6, 16, 8, 8), 32),
    ((2, 1, 5, 3), 1),
    ((2, 3, 7, 7), 4),
    ((5, 24, 1, 1), 37),
    ((2, 100, 7, 7), 37),
    ((1, 24, 23, 19), 70),
    ((2, 8, 3, 4, 5), 16),
]
# Past each block size of the C++ kernels. The interpreter would take minutes over these.
LARGE_SHAPES = [
    ((300, 20, 3, 3), 140),
    ((2, 150, 17, 17), 300),
    ((5, 150, 3, 3), 300),
    ((3, 17, 100, 101), 20),
    ((9, 64, 8, 8), 512),
]


@crossed(ALL, TYPES, SHAPES)
def test_pool_matches_the_reference(target, dtype, channels_last, case):
    shape, width = case
    check_pool(
        target, Pool(shape[1], width).to(target.device, dtype), sample(shape, dtype, target.device, channels_last)
    )


@crossed([target for target in ALL if not target.interpreted], TYPES, LARGE_SHAPES)
def test_pool_matches_across_blocks(target, dtype, channels_last, case):
    shape, width = case
    check_pool(
        target, Pool(shape[1], width).to(target.device, dtype), sample(shape, dtype, target.device, channels_last)
    )


@crossed(ALL, TYPES, [SHAPES[0], *SHAPES[-3:]])
def test_layer_matches_the_reference_and_keeps_the_layout(target, dtype, channels_last, case):
    shape, width = case
    layer = off_the_kink(FusedSoAG(shape[1], width, device=target.device, dtype=dtype))
    x = sample(shape, dtype, target.device, channels_last)
    got = check_layer(target, layer, x)
    assert same_order(got["y"], x)
    assert same_order(got["dx"], x) or target.backend == "reference"


@over(KERNELS, [torch.bfloat16, torch.float16])
@layouts
def test_fp32_weights_serve_a_16_bit_input(target, dtype, channels_last):
    check_pool(target, Pool(24, 37).to(target.device), sample((3, 24, 9, 7), dtype, target.device, channels_last))


@over(KERNELS)
@pytest.mark.parametrize("biases", [(False, False), (True, False), (False, True)], ids=str)
def test_either_bias_may_be_absent(target, biases):
    check_pool(target, Pool(10, 20, biases).to(target.device), sample((3, 10, 7, 7), device=target.device))


@over(KERNELS)
@pytest.mark.parametrize("frozen", ["x", "proj_a", "proj", "proj fc", "x proj"])
def test_frozen_parts_change_no_other_gradient(target, frozen):
    layer, x = FusedSoAG(6, 20, device=target.device), sample((3, 6, 5, 5), device=target.device)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(not name.startswith(tuple(frozen.split())))
    dy = torch.randn_like(x)
    want = results(reference_of(layer), x.double(), dy)
    with target.forced():
        y = layer(x.requires_grad_("x" not in frozen))
    y.backward(dy)
    got = {"y": y, "dx": x.grad} | {f"d{name}": parameter.grad for name, parameter in layer.named_parameters()}
    if "x" in frozen:
        del want["dx"]
    assert {name for name, value in got.items() if value is not None} == set(want)
    assert_accurate(got, want, torch.float32)


@over(KERNELS)
@layouts
def test_inference_matches_and_saves_nothing(target, channels_last):
    layer = FusedSoAG(12, 512, device=target.device)
    x = sample(
        (2, 12, 5, 5) if target.interpreted else (9, 12, 23, 23), device=target.device, channels_last=channels_last
    )
    saved = []
    with target.forced(), torch.no_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = layer(x)
    assert not saved
    assert_accurate({"y": y}, {"y": reference_of(layer)(x.double())}, torch.float32)


@over(CPU)
@layouts
@pytest.mark.parametrize("threads", [1, 3, 7], indirect=True)
@pytest.mark.parametrize(("shape", "width"), [((1, 40, 40, 41), 100), ((5, 33, 21, 20), 16)], ids=str)
def test_any_number_of_threads_gives_the_same_result(target, channels_last, threads, shape, width):
    x = sample(shape, channels_last=channels_last)
    check_pool(target, Pool(shape[1], width), x)
    check_layer(target, off_the_kink(FusedSoAG(shape[1], width)), x)


@over(KERNELS)
def test_backward_repeats_bit_for_bit(target):
    shape, repeats = ((2, 16, 8, 8), 2) if target.interpreted else ((33, 24, 30, 30), 20)
    layer, x = FusedSoAG(shape[1], 64, device=target.device), sample(shape, device=target.device)
    dy = torch.randn_like(x)
    with target.forced():
        first, *others = (results(layer, x, dy) for _ in range(repeats))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
