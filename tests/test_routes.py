"""`explain` tells every route apart, and a route is planned once."""

import ast
import functools
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from dropin import image, large_enough_for_moments, small
from routes import needs_extension, sample
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import soag_kernels
from soag_kernels import FusedSoAG, SecondOrderPool, SoAG, explain, use_backend
from soag_kernels.backends import costs
from soag_kernels.backends.aten import moments
from soag_kernels.engine import plain, route
from soag_kernels.measure import saved_bytes
from soag_kernels.testing import reference_of

pytestmark = needs_extension


def hooked(name):
    layer = FusedSoAG(4, 128)
    getattr(layer, name).register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("make", "context", "want"),
    [
        (lambda: FusedSoAG(4, 128), nullcontext, "cpu moments fused direct"),
        (lambda: FusedSoAG(4, 128), lambda: torch.device("meta"), "cpu moments fused direct"),
        (lambda: FusedSoAG(4, 128), lambda: use_backend("aten", "streamed"), "aten streamed fused direct"),
        (lambda: FusedSoAG(4, 128), lambda: FlopCounterMode(display=False), "cpu moments fused operators"),
        (lambda: FusedSoAG(4, 128), lambda: FakeTensorMode(allow_non_fake_inputs=True), "cpu moments modules traced"),
        (lambda: FusedSoAG(4, 128), forward_ad.dual_level, "reference moments modules plain"),
        (lambda: FusedSoAG(4, 128), lambda: use_backend("reference"), "reference streamed modules modules"),
        (lambda: hooked("fc1"), nullcontext, "cpu moments modules direct"),
        (lambda: hooked("proj_b"), nullcontext, "reference streamed modules modules"),
        (lambda: SoAG(4, 128), nullcontext, "reference streamed modules modules"),
        (lambda: SecondOrderPool(4, 128), nullcontext, "cpu moments none direct"),
    ],
)
def test_explain_names_the_route(make, context, want):
    layer, x = make(), large_enough_for_moments()[1]
    with context():
        found = explain(layer, x)
    assert [found.backend, found.form, found.gate, found.mode] == want.split()


def test_a_repeated_call_is_looked_up_and_any_change_is_planned_anew():
    layer, x = small(norm_layer=nn.BatchNorm1d), image()
    with mock.patch.object(route, "plans", {}), mock.patch.object(route, "decide", wraps=route.decide) as decide:
        changes = [
            lambda: layer(x),
            lambda: layer(x[1:]),
            lambda: layer(x.mT),
            lambda: layer(x, x[:, 0] > 0),
            lambda: layer.eval()(x),
            lambda: torch.autocast("cpu")(layer)(x),
            lambda: use_backend("aten")(layer)(x),
            lambda: setattr(layer, "gain", (0, 1)) or layer(x),
        ]
        for count, change in enumerate(changes, 1):
            change(), change()
            assert decide.call_count == count


def test_a_device_without_kernels_gets_the_aten_backend_and_its_moments_under_autocast():
    layer, x = FusedSoAG(16), torch.ones(128, 16, 32, 32, dtype=torch.bfloat16)
    with use_backend("aten"), torch.autocast("cpu"):
        assert explain(layer, x)[:3] == ("aten", "moments", "fused")
        ours = saved_bytes(layer, x[:8])
    with torch.autocast("cpu"):
        assert 20 * ours < saved_bytes(reference_of(layer, None), x[:8])
    assert explain(layer.to("meta"), x.to("meta", torch.float32)).backend == "aten"


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64
        return result


@pytest.mark.parametrize("backend", ["aten", "reference"])
def test_a_device_without_fp64_is_never_asked_for_it(backend, monkeypatch):
    for module in (costs, moments, plain):
        monkeypatch.setattr(module, "has_fp64", lambda device: False)
    monkeypatch.setattr(route, "plans", {})
    layer, x = large_enough_for_moments()
    with use_backend("aten"):
        assert explain(layer, x).form == "streamed"  # fp32 moments could lose digits that the reference keeps.
    weights = route.Weights(layer.proj_a.weight, layer.proj_b.weight, None, None)
    with NoFloat64():
        if backend == "reference":
            plain.pool(x, None, 1, weights, "moments").sum().backward()
        else:
            with torch.no_grad():
                passes = moments.Moments(route.problem_of(x, None, 1, weights, "none", "moments"))
                z, saved = passes.pool(x, None, weights, True)
                passes.pool_backward(x, None, weights, saved, z, True, True)


@pytest.mark.parametrize("kind", [SoAG, FusedSoAG])
@pytest.mark.parametrize("hook", [False, True])
def test_sizes_follow_pruned_children(kind, hook):
    layer, narrow = kind(16, 20), kind(8, 12)
    layer(sample((2, 16, 3, 3)))
    for name in ("proj_a", "proj_b", "fc1", "fc2"):
        setattr(layer, name, getattr(narrow, name))
    if hook:
        layer.proj_a.register_forward_hook(lambda *_: None)
    x = sample((2, 8, 3, 3))
    torch.testing.assert_close(layer(x), narrow(x))
    assert (layer.channels, layer.width, layer.hidden) == (8, 12, 6)
    with pytest.raises(ValueError, match=r"x has 16 channels.*expected 8"):
        layer(sample((2, 16, 3, 3)))


def test_the_library_has_at_most_nine_levels_of_imports():
    """A backend is loaded by name, and has levels of its own. Imports inside functions count too."""
    root = Path(soag_kernels.__file__).parent

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                for alias in node.names:
                    places = [
                        each
                        for stem in (base / alias.name, base)
                        for each in (stem.with_suffix(".py"), stem / "__init__.py")
                    ]
                    yield from [each for each in places if each.exists() and alias.name != "_C"][:1]

    @functools.cache
    def level(path):
        return 1 + max(map(level, set(imported(path)) - {path}), default=0)

    levels = {str(path.relative_to(root)): level(path) for path in root.rglob("*.py")}
    assert {name: depth for name, depth in levels.items() if depth > 9} == {}
