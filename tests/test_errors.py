"""Bad input gets an error that names the cause, on every route."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from dropin import check, image, kernel_calls, small
from routes import CPU, needs_extension, over
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from soag_kernels import FusedSoAG, SoAG, explain, fuse, second_order_pool, use_backend


@pytest.mark.parametrize("kind", [SoAG, FusedSoAG])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"channels": 0}, ValueError, "channels is 0, expected at least 1"),
        ({"channels": 4.0}, TypeError, "channels is 4.0, expected an integer"),
        ({"channels": True}, TypeError, "channels is True"),
        ({"width": -1}, ValueError, "width is -1"),
        ({"rd_channels": 0}, ValueError, "rd_channels is 0"),
        ({"rd_ratio": 0}, ValueError, "rd_ratio is 0"),
        ({"rd_ratio": "1/4"}, TypeError, "rd_ratio is '1/4'"),
        ({"gate_bias": float("nan")}, ValueError, "gate_bias is nan"),
        ({"act_layer": nn.ReLU()}, TypeError, r"act_layer is ReLU\(\), expected a class"),
        ({"act_layer": "relu"}, TypeError, "act_layer is 'relu'"),
        ({"norm_layer": float}, TypeError, "norm_layer returned a float"),
        ({"dtype": torch.int32}, TypeError, "dtype is torch.int32"),
        ({"rd_chanels": 4}, TypeError, "rd_chanels"),
    ],
)
def test_bad_arguments_are_refused(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(**{"channels": 4} | options)


@contextmanager
def hooked():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield


ROUTES = {
    "default": nullcontext,
    "plain": lambda: use_backend("reference"),
    "moments": lambda: use_backend("reference", "moments"),
    "operators": lambda: FlopCounterMode(display=False),
    "dual": torch.autograd.forward_ad.dual_level,
    "hooked": hooked,
}
BAD_INPUTS = [
    (torch.ones(5, 6), ValueError, "x has 2 dimensions.*expected 3 or more"),
    (torch.ones(2, 5, 5, 6), ValueError, "x has 5 channels.*expected 6.*pass channel_dim=-1"),
    (torch.ones(2, 6, 0, 5), ValueError, "x has no pixels"),
    (torch.ones(2, 6, 1, 5, 0), ValueError, "x has no pixels"),
    (torch.ones(2, 6, 5, 5, dtype=torch.uint8), TypeError, "x has dtype torch.uint8"),
    (torch.ones(2, 6, 5, 5, dtype=torch.complex64), TypeError, "x has dtype torch.complex64"),
    (torch.ones(2, 6, 5, 5).to_sparse(), TypeError, "x is torch.sparse_coo"),
    (torch.ones(2, 6, 5, 5).numpy(), TypeError, "x is a ndarray"),
    (None, TypeError, "x is a NoneType"),
]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("x", "error", "message"), BAD_INPUTS)
def test_bad_inputs_are_refused(route, x, error, message):
    layer = small()
    for refuser in (
        layer,
        SoAG(6, 20),
        lambda x: explain(layer, x),
        lambda x: second_order_pool(x, layer.proj_a.weight, layer.proj_b.weight),
    ):
        with ROUTES[route](), pytest.raises(error, match=message):
            refuser(x)


@pytest.mark.parametrize("route", [name for name in ROUTES if name != "hooked"])
@pytest.mark.parametrize(
    ("to", "error", "message"),
    [
        (torch.float64, TypeError, "x has dtype torch.float64, expected the weights' torch.float32"),
        (torch.bfloat16, TypeError, "x has dtype torch.bfloat16, expected the weights' torch.float32"),
        ("meta", ValueError, "x is on meta, expected it on cpu"),
    ],
)
def test_an_input_unlike_the_weights_is_refused(route, to, error, message):
    with ROUTES[route](), pytest.raises(error, match=message):
        small()(image().to(to))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("weight_a", torch.ones(20, 6, 3, 3), ValueError, r"weight_a has shape \(20, 6, 3, 3\)"),
        ("weight_a", torch.ones(20), ValueError, "weight_a has shape"),
        ("weight_a", torch.ones(0, 6), ValueError, "weight_a has shape"),
        ("weight_a", torch.ones(20, 6).half(), TypeError, "expected the weights' torch.float16"),
        ("weight_b", None, TypeError, "weight_b is a NoneType"),
        ("weight_b", torch.ones(19, 6), ValueError, r"weight_b has shape \(19, 6\), expected \(20, 6\)"),
        ("weight_b", torch.ones(20, 6).double(), TypeError, "weight_b has dtype torch.float64"),
        ("weight_b", torch.ones(20, 6, device="meta"), ValueError, "weight_b is on meta"),
        ("bias_a", torch.ones(1), ValueError, r"bias_a has shape \(1,\), expected \(20,\)"),
        ("bias_b", torch.ones(20).long(), TypeError, "bias_b has dtype torch.int64"),
        ("bias_b", True, TypeError, "bias_b is a bool"),
    ],
)
def test_mismatched_weights_are_refused(route, name, value, error, message):
    weights = {"weight_a": torch.ones(20, 6), "weight_b": torch.ones(20, 6), name: value}
    with ROUTES[route](), pytest.raises(error, match=message):
        second_order_pool(image(), **weights)


@pytest.mark.parametrize(("arguments", "message"), [(["cuda"], "backend is 'cuda'"), (["cpu", "x"], "form is 'x'")])
def test_an_unknown_route_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message), use_backend(*arguments):
        pass


def test_a_route_that_cannot_be_taken_is_refused():
    for route in (["cpu"], ["reference", "moments"]):
        with pytest.raises(RuntimeError, match="hooked or replaced"), use_backend(*route), hooked():
            small()(image())
    with pytest.raises(RuntimeError, match="do not take meta tensors"), use_backend("cpu"):
        small(device="meta")(image(device="meta"))
    with pytest.raises(RuntimeError, match="cannot be followed"), use_backend("cpu"):
        torch.vmap(small())(image()[None])


def test_other_objects_are_not_explained_or_fused():
    with pytest.raises(TypeError, match="layer is a ReLU"):
        explain(nn.ReLU(), image())
    with pytest.raises(TypeError, match="model is a list"):
        fuse([SoAG(4)])


@over(CPU[:2])
@pytest.mark.parametrize("name", ["saved", "dz"])
@pytest.mark.parametrize("spoil", [lambda t: t[1:], lambda t: t.mT, lambda t: t.int(), lambda t: t.to("meta")])
def test_the_backward_operator_checks_its_buffers(target, name, spoil):
    operands = image(), torch.ones(20, 6), torch.ones(20, 6), None, None, "cpu", target.form
    z, saved = torch.ops.soag.pool_forward(*operands)
    buffers = {"saved": saved, "dz": z}
    buffers[name] = spoil(buffers[name])
    with kernel_calls() as seen, pytest.raises((TypeError, ValueError), match=f"^{name} "):
        torch.ops.soag.pool_backward(*operands, torch.contiguous_format, *buffers.values(), True, True)
    assert not seen


@needs_extension
@pytest.mark.parametrize(
    ("channels", "route", "message"),
    [(5, ("cpu", "moments"), "x has 6 channels"), (6, ("gpu", "moments"), "backend is"), (6, ("cpu", ""), "form is")],
)
def test_the_forward_operator_checks_its_arguments(channels, route, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.soag.pool_forward(image(), torch.ones(20, channels), torch.ones(20, channels), None, None, *route)


@over(CPU[:2])
@pytest.mark.parametrize("edited", ["x", "weight"])
def test_an_edit_between_forward_and_backward_is_reported(target, edited):
    layer, x = small(), image().requires_grad_() * 1
    with target.forced():
        y = layer(x)
    with torch.no_grad():
        (x if edited == "x" else layer.proj_b.weight).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@over(CPU[:2])
def test_weights_cast_between_forward_and_backward_are_reported(target):
    layer = small(dtype=torch.float16)
    with target.forced():
        y = layer(image(dtype=torch.float16))
    layer.proj_b.bfloat16()
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        y.sum().backward()


@needs_extension
def test_a_weight_whose_memory_was_freed_is_reported():
    layer = small()
    layer.proj_b.weight.untyped_storage().resize_(0)
    with use_backend("cpu", "moments"), pytest.raises((ValueError, RuntimeError), match=r"storage|allocated"):
        layer(image())


@needs_extension
@pytest.mark.parametrize("shape", [(2**20, 1, 2**14, 2**14), (1, 2**23 + 2**22, 1, 1)], ids=["input", "statistics"])
def test_a_failed_allocation_is_an_exception(shape):
    x, weight = torch.ones(()).expand(shape), torch.ones(()).expand(1, shape[1])
    with pytest.raises((RuntimeError, MemoryError), match="alloc"), use_backend("cpu", "moments"):
        second_order_pool(x, weight, weight)
    check()
