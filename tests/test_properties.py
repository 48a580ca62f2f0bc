"""Seeded property tests over shapes, strides and options."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from routes import ALL, TYPES, Pool, check_layer, check_pool, over, random_mask, same_order, sample
from torch import nn

from soag_kernels import FusedSoAG

pytestmark = pytest.mark.usefixtures("poisoned_buffers")


@st.composite
def strided(draw, shape, dtype, device):
    """A tensor that is dense in any order of its axes, or cut from a larger one, or expanded."""
    rank = len(shape)
    usual = [list(range(rank)), [0, *range(2, rank), 1]]
    order = draw(st.sampled_from(usual) | st.permutations(range(rank)))
    kinds = draw(st.just("d" * rank) | st.text("ddose", min_size=rank, max_size=rank))  # Dense, offset, step, expanded.
    sizes = [{"d": size, "o": size + 1, "s": 2 * size, "e": 1}[kind] for size, kind in zip(shape, kinds, strict=True)]
    base = torch.empty_permuted(sizes, order, dtype=dtype, device=device).copy_(sample(sizes))
    return base[tuple(slice(kind == "o", None, 2 if kind == "s" else 1) for kind in kinds)].expand(shape)


@st.composite
def cases(draw, target, most_channels, most_side):
    torch.manual_seed(draw(st.integers(0, 999)))
    image = draw(st.lists(st.integers(1, most_side), min_size=1, max_size=2))
    image += draw(st.lists(st.integers(1, 3), max_size=2))
    shape = (draw(st.integers(1, 9)), draw(st.integers(1, most_channels)), *image)
    return shape, draw(st.integers(1, most_channels)), draw(st.sampled_from([t for t in TYPES if target.serves(t)]))


@st.composite
def inputs(draw, shape, dtype, device):
    """`x`, its channel axis, and perhaps a mask, which may be strided too."""
    channel_dim = draw(st.sampled_from([1, -1]))
    x = draw(strided(shape, dtype, device)).movedim(1, channel_dim)
    mask = random_mask(x, channel_dim)
    return x, channel_dim, draw(st.sampled_from([None, mask, mask.mT.contiguous().mT]))


def drawn(target):
    """Runs a check on drawn cases, at a size that suits the target's speed."""
    examples, *limits = (8, 20, 6) if target.interpreted else (40, 90, 20)
    return lambda check: settings(max_examples=examples)(given(st.data(), cases(target, *limits))(check))()


@over(ALL)
def test_the_pool_is_right_for_any_shape_strides_and_biases(target):
    @drawn(target)
    def check(data, case):
        shape, width, dtype = case
        x, channel_dim, mask = data.draw(inputs(shape, dtype, target.device))
        biases = data.draw(st.tuples(st.booleans(), st.booleans()))
        pool = Pool(shape[1], width, biases, channel_dim).to(target.device, dtype)
        pool.weight_b = nn.Parameter(data.draw(strided((width, shape[1]), dtype, target.device)) / shape[1])
        check_pool(target, pool, x, mask=mask)


@over(ALL)
def test_the_layer_is_right_for_any_shape_strides_and_options(target):
    @drawn(target)
    def check(data, case):
        shape, width, dtype = case
        options = {"bias": st.booleans(), "rd_channels": st.sampled_from([None, 1, 4, 37])}
        options |= {
            "act_layer": st.sampled_from([nn.SiLU, nn.Tanh]),
            "gain": st.sampled_from([(1, 2), (0, 1), (-1, 3)]),
        }
        x, channel_dim, mask = data.draw(inputs(shape, dtype, target.device))
        layer = FusedSoAG(shape[1], width, channel_dim=channel_dim, **data.draw(st.fixed_dictionaries(options)))
        dy = data.draw(strided(shape, dtype, target.device)).movedim(1, channel_dim)
        # In 16 bits the gate's own rounding decides a one-element gradient, so the gate stays in fp32 under autocast.
        with torch.autocast(target.device, dtype, enabled=True) if dtype.itemsize == 2 else torch.enable_grad():
            got = check_layer(target, layer.to(target.device, torch.promote_types(dtype, torch.float32)), x, dy, mask)
        # An expanded input has no order of its own, and torch's product then takes the other operand's.
        assert same_order(got["y"], torch.empty_like(x)) or (target.backend == "reference" and 0 in x.stride())
