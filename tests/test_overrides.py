"""Tensor subclasses, function modes and patches: code that asks to be run is run, and the rest keeps the kernels."""

import functools
import subprocess
import sys

import pytest
import torch
from dropin import NEITHER, Masked, call, check, image, small, upstream
from routes import needs_extension
from torch import nn
from torch.nn import functional as F
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from soag_kernels import SecondOrderPool, explain, second_order_pool
from soag_kernels.testing import assert_accurate, reference_of

pytestmark = [needs_extension, pytest.mark.usefixtures("every_gate")]


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        return 2 * result if function is F.conv2d else result


class MetaTensor(torch.Tensor):
    """Passes its metadata to each result, as MONAI's class of this name does."""

    __module__ = "monai.data.meta_tensor"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        if isinstance(result, cls) and (found := [each.meta for each in args if hasattr(each, "meta")]):
            result.meta = found[0]
        return result


class DoublingCarrier(Doubling, MetaTensor):
    pass


def wrap(kind, x):
    wrapped = x.as_subclass(kind)
    wrapped.meta = "spacing"
    return wrapped


@pytest.mark.parametrize("kind", [Tagged, MetaTensor, "torchvision", "torchvision, kept"])
@pytest.mark.parametrize("make", [small, Masked])
def test_a_subclass_without_operators_keeps_the_kernels_and_comes_back_as_from_the_reference(kind, make):
    tv_tensors, returned = pytest.importorskip("torchvision.tv_tensors"), []

    def action(model, x):
        with tv_tensors.set_return_type("TVTensor" if kind == "torchvision, kept" else "Tensor"):
            y = model(wrap(tv_tensors.Image if isinstance(kind, str) else kind, x))
        returned.append((type(y), getattr(y, "meta", None)))
        return y.as_subclass(torch.Tensor)

    check(action, make())
    assert returned[0] == returned[1]


def test_a_subclass_of_parameter_keeps_the_kernels():
    class Frozen(nn.Parameter):
        pass

    layer = small()
    layer.proj_a.weight, layer.fc1.bias = Frozen(layer.proj_a.weight.data), Frozen(layer.fc1.bias.data)
    check(model=layer)


@pytest.mark.parametrize("kind", [Doubling, DoublingCarrier])
def test_a_subclass_with_operators_is_obeyed(kind):
    assert kind.__name__ in explain(small(), wrap(kind, image())).reason
    check(lambda model, x: model(wrap(kind, x)).as_subclass(torch.Tensor), kernels=NEITHER)


def test_a_wrapper_subclass_never_reaches_the_kernels():
    def action(model, x):
        with torch.no_grad():
            y = model(TwoTensor(x.detach(), x.sin()))
        return {"a": y.a, "b": y.b}

    check(action, kernels=NEITHER)


def test_per_sample_gradients_by_expanded_weights():
    def action(model, x):
        y = call_for_per_sample_grads(model)(x)
        y.backward(upstream(y))
        return {name: parameter.grad_sample for name, parameter in model.named_parameters()}

    check(action, kernels=NEITHER)


class Coarse(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.conv2d, F.linear):
            args = (args[0], args[1] + (args[1].mul(4).round() / 4 - args[1]).detach(), *args[2:])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("forward", [call, torch.compile(call, backend="eager")], ids=["eager", "compiled"])
def test_a_function_mode_sees_every_projection(forward):
    layer, x = small(), image()
    forward(layer, x)
    with Coarse():
        assert "Coarse" in explain(layer, x).reason
        check(forward, layer, x, baseline=call, kernels=NEITHER)


def test_a_function_mode_reaches_the_head_and_the_function():
    head, x = SecondOrderPool(6, 20, bias=False, norm_layer=None), image()
    with Coarse():
        want = {"z": (head.proj_a(x) * head.proj_b(x)).mean((2, 3))}
        assert_accurate({"z": head(x)}, want, x.dtype)
        assert_accurate({"z": second_order_pool(x, head.proj_a.weight, head.proj_b.weight)}, want, x.dtype)


PATCHES = [
    (nn.Conv2d, "forward", "reference"),
    (nn.Conv2d, "_conv_forward", "reference"),
    (F, "conv2d", "reference"),
    (nn.Linear, "forward", "cpu"),
    (F, "linear", "cpu"),
    (nn.ReLU, "forward", "cpu"),
    (F, "relu", "cpu"),
    (nn.BatchNorm1d, "forward", "cpu"),
    (F, "batch_norm", "cpu"),
]


@pytest.mark.parametrize(("owner", "name", "backend"), PATCHES)
def test_a_patched_function_is_followed_until_it_is_restored(owner, name, backend, monkeypatch):
    layer, x, original = small(norm_layer=nn.BatchNorm1d, act_layer=nn.ReLU).eval(), image(), getattr(owner, name)
    assert explain(layer, x).gate == "fused"
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, functools.wraps(original)(lambda *a, **k: 3 * original(*a, **k)))
        route = explain(layer, x)
        assert (route.backend, route.gate) == (backend, "modules")
        assert_accurate({"y": layer(x)}, {"y": reference_of(layer)(x.double())}, x.dtype)
    assert explain(layer, x).gate == "fused"


@pytest.mark.parametrize("every_gate", ["one node"], indirect=True)
def test_a_patch_from_before_the_import_is_followed():
    program = """
import functools, torch
forward = torch.nn.Conv2d.forward
torch.nn.Conv2d.forward = functools.wraps(forward)(lambda self, x: 3 * forward(self, x))
from soag_kernels import FusedSoAG, SoAG, explain
layer, x = FusedSoAG(4, 8), torch.randn(2, 4, 3, 3)
torch.testing.assert_close(layer(x), SoAG.forward(layer, x))
torch.nn.Conv2d.forward = forward
print(explain(layer, x).backend)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "cpu"
