"""Masks, ranks and the channel axis, on every backend."""

import pytest
import torch
from routes import (
    ALL,
    KERNELS,
    PLAIN,
    TYPES,
    Pool,
    check_layer,
    check_pool,
    crossed,
    off_the_kink,
    over,
    random_mask,
    sample,
)
from torch import nn

from soag_kernels import FusedSoAG, SecondOrderPool, SoAG, explain, second_order_pool, use_backend
from soag_kernels.testing import assert_accurate, results

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
SHAPES = [((4, 16, 70), 32), ((3, 5, 7, 3), 37), ((4, 70, 19), 20), ((2, 3, 2, 3, 2, 2), 4)]


@crossed(ALL, TYPES, SHAPES)
def test_a_masked_pool_matches_the_reference(target, dtype, channels_last, case):
    (shape, width), channel_dim = case, -1 if channels_last else 1
    x = sample(shape, dtype, target.device).movedim(1, channel_dim).contiguous()
    pool = Pool(shape[1], width, channel_dim=channel_dim).to(target.device, dtype)
    check_pool(target, pool, x, mask=random_mask(x, channel_dim))


@crossed([target for target in ALL if not target.interpreted], TYPES[:2], [((5, 20, 9000), 24), ((4, 150, 300), 140)])
def test_a_masked_layer_matches_across_blocks(target, dtype, channels_last, case):
    shape, width = case
    x = sample(shape, dtype, target.device, channels_last)
    layer = off_the_kink(FusedSoAG(shape[1], width, device=target.device, dtype=dtype))
    check_layer(target, layer, x, mask=random_mask(x))


@crossed(ALL, TYPES, SHAPES[:2])
def test_what_is_masked_passes_unchanged_and_reaches_nothing(target, dtype, channels_last, case):
    shape, width = case
    layer = off_the_kink(FusedSoAG(shape[1], width, gain=(0, 2), device=target.device, dtype=dtype))
    x, dy = (sample(shape, dtype, target.device, channels_last) for _ in range(2))
    mask = random_mask(x)
    clean, hidden = check_layer(target, layer, x, dy, mask), ~mask[:, None].expand_as(x)
    junk = torch.tensor([float("nan"), float("inf"), -6e4]).to(x)
    x[hidden], dy[hidden] = junk[torch.randint(3, (2, int(hidden.sum())))]
    with target.forced():
        spoilt = results(layer, x, dy, lambda x: layer(x, mask))
    want = clean | {"y": x.where(hidden, clean["y"]), "dx": dy.where(hidden, clean["dx"])}
    torch.testing.assert_close(spoilt, want, rtol=0, atol=0, equal_nan=True)


@over(KERNELS + PLAIN)
@pytest.mark.parametrize("kind", [SoAG, FusedSoAG, SecondOrderPool])
def test_a_padded_sample_gives_what_it_gives_alone(target, kind):
    layer, x = kind(6, 20, norm_layer=nn.LayerNorm, device=target.device), sample((1, 6, 4, 5), device=target.device)
    padded, mask = torch.cat((x, torch.full_like(x, 50)), 3), (torch.arange(10, device=x.device) < 5).expand(1, 4, 10)
    with target.forced():
        got, want = layer(padded, mask), layer(x)
    assert_accurate({"y": got if kind is SecondOrderPool else got[..., :5]}, {"y": want}, x.dtype)


@over(KERNELS + PLAIN)
def test_a_sample_with_nothing_real_pools_to_zero(target):
    x = torch.full((2, 6, 5), float("nan"), device=target.device)
    with target.forced():
        got = results(pool := Pool(6, 20).to(target.device), x, torch.ones(2, 20).to(x), lambda x: pool(x, x[:, 0] > 0))
    assert not any(value.any() for value in got.values())


@over([target for target in KERNELS if not target.interpreted])
@pytest.mark.parametrize("shape", [(3, 6, 7), (3, 6, 4, 5), (3, 6, 2, 3, 2)], ids=str)
@pytest.mark.parametrize("channel_dim", [1, -1])
@pytest.mark.parametrize("moved", [False, True])
def test_any_rank_and_axis_reaches_the_passes_uncopied(target, shape, channel_dim, moved):
    x = sample(shape, device=target.device, channels_last=moved).movedim(1, channel_dim)
    layer, saved = FusedSoAG(6, 20, channel_dim=channel_dim, device=target.device), []
    assert check_layer(target, layer, x)["y"].stride() == x.stride()
    with target.forced(), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda _: x):
        layer(x)
    assert saved[0] == x.data_ptr()


@pytest.mark.parametrize("form", ["moments", "streamed"])
def test_a_mask_never_waits_for_its_values(form):
    """A tensor on `meta` has none to read."""
    x = torch.empty(3, 6, 7, device="meta", requires_grad=True)
    with use_backend("aten", form):
        y = FusedSoAG(6, 20, norm_layer=nn.BatchNorm1d, device="meta")(x, x[:, 0] > 0)
    assert torch.autograd.grad(y, x, y)[0].shape == x.shape


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": torch.ones(2, 5)}, TypeError, "mask has dtype torch.float32, expected bool, True at real"),
        ({"mask": torch.ones(2, 1, 5).bool()}, ValueError, r"mask has shape \(2, 1, 5\), expected \(2, 5\)"),
        ({"mask": torch.ones(1, 5).bool()}, ValueError, r"mask has shape \(1, 5\), expected \(2, 5\)"),
        ({"mask": [[True] * 5] * 2}, TypeError, "mask is a list"),
        ({"mask": torch.ones(2, 5, device="meta").bool()}, ValueError, "mask is on meta, expected it on cpu"),
        ({"channel_dim": 2}, ValueError, r"channel_dim is 2, expected 1 \(channels first\) or -1"),
        ({"channel_dim": True}, ValueError, "channel_dim is True"),
        ({"channel_dim": -1}, ValueError, "x has 5 channels.*expected 6.*pass channel_dim=1"),
    ],
)
def test_a_wrong_mask_or_axis_is_refused(options, error, message):
    x, weight, mask, axis = torch.ones(2, 6, 5), torch.ones(4, 6), options.get("mask"), options.get("channel_dim", 1)
    second_order_pool(x, weight, weight)  # A remembered plan must not let the next call through.
    refusers = [lambda kind=kind: kind(6, 4, channel_dim=axis)(x, mask) for kind in (SoAG, FusedSoAG, SecondOrderPool)]
    refusers += [lambda: second_order_pool(x, weight, weight, **options)]
    refusers += [lambda: explain(FusedSoAG(6, 4, channel_dim=axis), x, mask)]
    for refuser in refusers:
        with pytest.raises(error, match=message):
            refuser()
