"""The public interface, and inputs and gradients in every shape and layout."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from dropin import BOTH, FORWARD, NEITHER, call, check, image, kernel_calls, layouts, outcome, small, upstream
from routes import CPU, FORMS, KERNELS, PLAIN, in_layout, needs_extension, over, same_order, sample
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import soag_kernels
from soag_kernels import FusedSoAG, SoAG, explain, second_order_pool, use_backend
from soag_kernels.engine import passes, route
from soag_kernels.testing import assert_accurate, relative_error

classes = pytest.mark.parametrize("kind", [SoAG, FusedSoAG])


def check_on(target, action=call, model=None, x=None):
    model, x = small() if model is None else model, image(device=target.device) if x is None else x
    with target.forced():
        return check(action, model.to(target.device), x, kernels=NEITHER if target.backend == "reference" else BOTH)


@classes
@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({}, 256),
        ({"width": 37}, 18),
        ({"width": 1}, 1),
        ({"rd_ratio": 0.25}, 6),
        ({"rd_ratio": 0.001}, 1),
        ({"rd_channels": 5, "rd_ratio": 0.25}, 5),
    ],
)
def test_the_hidden_size_follows_its_rule(kind, options, hidden):
    layer = kind(24, **options)
    assert layer.fc1.weight.shape == (hidden, options.get("width", 512))
    assert layer.fc2.weight.shape == (24, hidden)


@classes
def test_a_fresh_layer_scales_by_about_one_and_a_half(kind):
    x = torch.randn(4, 16, 8, 8)
    assert relative_error(kind(16)(x), 1.5 * x) < 0.02


@classes
def test_gate_bias_starts_the_layer_near_the_identity(kind):
    x = 10 * image()
    assert 0 < relative_error(kind(6, gate_bias=-6)(x), x) < 0.003


def test_both_layers_start_from_the_same_weights_and_load_each_others():
    def make(kind, seed):
        torch.manual_seed(seed)
        return kind(6, 20, bias=False, norm_layer=nn.BatchNorm1d, act_layer=nn.PReLU)

    torch.testing.assert_close(make(FusedSoAG, 0).state_dict(), make(SoAG, 0).state_dict(), rtol=0, atol=0)
    x = image()
    for source, target in ((make(SoAG, 1), make(FusedSoAG, 2)), (make(FusedSoAG, 1), make(SoAG, 2))):
        target.load_state_dict(source.state_dict())
        torch.testing.assert_close(target(x), source(x))


@needs_extension
@pytest.mark.parametrize("act_layer", [nn.ReLU, nn.PReLU])
@pytest.mark.parametrize("training", [True, False])
def test_other_norms_and_activations_work(training, act_layer):
    def with_statistics(model, x):
        y = model(x)
        y.backward(upstream(y))
        return {"y": y, "variance": model.norm.running_var}

    layer = small(bias=False, norm_layer=nn.BatchNorm1d, act_layer=act_layer).train(training)
    check(with_statistics, layer, sample((16, 6, 3, 3)))


@needs_extension
@pytest.mark.parametrize("norm_layer", [None, nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_stock_gate_runs_in_the_kernels_with_or_without_a_norm(norm_layer, autocast):
    layer = small(norm_layer=norm_layer, act_layer=nn.ReLU)
    with torch.autocast("cpu", enabled=autocast):
        assert explain(layer, image(dtype=torch.bfloat16 if autocast else torch.float32)).gate == "fused"


@needs_extension
def test_a_gradient_penalty_updates_the_norms_statistics_once():
    def penalty(model, x):
        y = model(x)
        (dx,) = torch.autograd.grad(y, x, upstream(y), create_graph=True)
        dx.square().sum().backward()
        return {"dx of y": dx, "variance": model.norm.running_var}

    check(
        penalty, small(bias=False, norm_layer=nn.BatchNorm1d, act_layer=nn.ReLU), sample((16, 6, 3, 3)), kernels=FORWARD
    )


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, lambda width: nn.Sequential(nn.GroupNorm(2, width))])
@pytest.mark.parametrize("device", [None, "cpu", "meta"])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_fake_layer_is_built_as_a_real_one_is(norm, device, dtype):
    def state():
        layer = FusedSoAG(6, 20, norm_layer=norm, act_layer=nn.PReLU, device=device, dtype=dtype)
        return {
            key: (v.shape, v.dtype, v.device, v.requires_grad) for key, v in layer.state_dict(keep_vars=True).items()
        }

    FakeTensorMode.cache_clear()  # Only a result that is not from its cache is weakly referenced.
    with FakeTensorMode():
        fake = state()
    assert fake == state()


@needs_extension
def test_a_layer_built_on_meta_runs_there_and_can_be_given_memory():
    with torch.device("meta"):
        layer = small(norm_layer=nn.LayerNorm, gate_bias=-6)
    x = image(channels_last=True).to("meta").requires_grad_()
    assert "meta" in explain(layer, x).reason
    y = layer(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == x.shape and same_order(y, x)

    for parameter in layer.to_empty(device="cpu").parameters():
        nn.init.constant_(parameter, float("nan"))
    layer.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    assert (layer.fc2.bias == -6).all()
    check(model=layer)


@needs_extension
def test_use_backend_nests_restores_and_binds_one_thread():
    layer, x = small(), image()
    default = explain(layer, x)
    assert default.backend == "cpu"
    with use_backend("reference"):
        with pytest.raises(KeyError), use_backend("cpu", form="streamed"):
            assert explain(layer, x)[:2] == ("cpu", "streamed")
            raise KeyError
        assert explain(layer, x)[:2] == ("reference", "streamed")
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(explain, layer, x).result() == default
    assert explain(layer, x) == default


@needs_extension
@pytest.mark.parametrize("form", FORMS)
def test_backward_follows_the_forward_route_on_any_thread(form):
    def action(model, x):
        with use_backend("cpu", form):
            y = model(x)
        with use_backend("reference"), ThreadPoolExecutor(1) as pool:
            pool.submit(y.backward, upstream(y)).result()
        return y.detach()

    check(action)


@needs_extension
def test_explain_computes_nothing():
    layer = small()
    layer.fc1.register_forward_hook(lambda *_: pytest.fail("the gate ran"))
    with kernel_calls() as seen:
        assert explain(layer, image()).reason.endswith(".")
    assert not seen
    assert explain(SoAG(6), image()).backend == "reference"


def test_without_the_extension_the_layer_warns_once_and_runs_in_torchs_operators(monkeypatch):
    def forget():
        passes.load.cache_clear()
        passes.refusal.cache_clear()
        route.plans.clear()

    layer, x = small(), image()
    want = outcome(call, layer, x)
    monkeypatch.setitem(sys.modules, "soag_kernels.backends.cpu", None)
    forget()
    try:
        with pytest.warns(UserWarning, match="torch's operators") as warned:
            got = [outcome(call, layer, x) for _ in range(2)]
        assert len(warned) == 1
        assert explain(layer, x).backend == "aten" and "could not be imported" in explain(layer, x).reason
        with pytest.raises(RuntimeError, match="could not be imported"), use_backend("cpu"):
            layer(x)
    finally:
        forget()
    assert_accurate(got[1], want, torch.float32)


def test_importing_loads_neither_triton_nor_the_compiler():
    program = (
        "import sys, torch; before = set(sys.modules); import soag_kernels;"
        "soag_kernels.FusedSoAG(4)(torch.ones(1, 4, 2, 2)).sum().backward();"
        "print({'triton', 'torch._dynamo', 'sympy'} & set(sys.modules) - before, torch.cuda.is_initialized())"
    )
    root = Path(soag_kernels.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True).strip() == "set() False"


VIEWS = {
    "rows": lambda x: x[:, :, ::2],
    "samples": lambda x: x[1:],
    "channels": lambda x: torch.cat([x, 2 * x], 1)[:, 3:9],
    "transposed": lambda x: x.mT,
    "batch_inside": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "expanded_batch": lambda x: x[:1].expand(3, -1, -1, -1),
    "expanded_pixels": lambda x: x[:, :, :1, :1].expand(-1, -1, 3, 3),
    "overlapping_clip": lambda x: x.unfold(2, 3, 1),
    "one_pixel": lambda x: x[:, :, 2:3, 1:2],
}


@over(KERNELS + PLAIN)
@layouts
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides_of_the_input_work(target, channels_last, view):
    def action(model, x):
        x = VIEWS[view](x)
        y = model(x)
        assert "expanded" in view or "overlapping" in view or same_order(y, x * 2)
        return y

    check_on(target, action, x=image(device=target.device, channels_last=channels_last))


def add_in_place(model, x):
    y = model(x)
    y += x
    return y.relu_()


def twice_backward(model, x):
    y = model(x)
    y.backward(y.detach(), retain_graph=True)
    return y


USES = {
    "concatenated": lambda model, x: torch.cat([model(x), x], 1),
    "summed": lambda model, x: model(x).sum(),
    "averaged": lambda model, x: model(x).mean((2, 3)),
    "transposed": lambda model, x: model(x).mT,
    "beside_a_branch": lambda model, x: model(x) + x.sin(),
    "added_to_in_place": add_in_place,
    "in_series": lambda model, x: model(model(x)),
    "in_parallel": lambda model, x: model(x) + model(x),
    "twice_backward": twice_backward,
}


@over(KERNELS)
@layouts
@pytest.mark.parametrize("use", USES)
def test_any_use_of_the_output_works(target, channels_last, use):
    check_on(target, USES[use], x=image(device=target.device, channels_last=channels_last))


@over(KERNELS)
@layouts
def test_a_gradient_in_the_other_layout_is_read_but_not_changed(target, channels_last):
    def action(model, x):
        y = model(x)
        dy = in_layout(upstream(y), not channels_last)
        (dx,) = torch.autograd.grad(y + x.sin(), x, dy, retain_graph=True)
        assert torch.equal(dy, upstream(y))
        return {"y": y, "with_branch": dx, "alone": torch.autograd.grad(y, x, dy)[0]}

    x = image(device=target.device, channels_last=channels_last)
    assert same_order(check_on(target, action, x=x)["alone"], x)


@over(PLAIN)
@layouts
def test_plain_routes_keep_the_layout_that_input_and_gradient_share(target, channels_last):
    x = image(device=target.device, channels_last=channels_last).requires_grad_()
    with target.forced():
        y = small(device=target.device)(x)
    assert same_order(torch.autograd.grad(y, x, torch.randn_like(x))[0], x)


@needs_extension
def test_lazily_negated_and_lazily_zero_tensors_are_not_read_as_memory():
    def negated_gradient(model, x):
        y = model(x)
        y.backward(torch._neg_view(upstream(y)))
        return y.detach()

    check(lambda model, x: model(torch._neg_view(x)), kernels=NEITHER)
    check(negated_gradient, kernels=FORWARD)
    check(lambda model, x: model(x).sgn() + model(x))  # The gradient of sgn is a zero tensor with no memory.


@over(KERNELS + PLAIN)
def test_an_empty_batch_gives_an_empty_output_and_zero_gradients(target):
    layer, x = small(device=target.device), image(device=target.device)[:0]
    with target.forced():
        got = outcome(call, layer, x)
    assert got.pop("y").shape == got.pop("dx").shape == x.shape
    assert len(got) == 8 and not any(grad.any() for grad in got.values())


@over(CPU[:2] + PLAIN)
@pytest.mark.parametrize("tied", [False, True])
def test_the_pool_takes_strided_and_tied_weights_in_either_shape(target, tied):
    def operands(model):
        a = model.proj_a.weight.flatten(1).T.contiguous().T
        return a, a if tied else model.proj_b.weight, model.proj_a.bias[:1].expand(20), None

    def as_drawn(model, x):
        a, b, bias, _ = operands(model)
        return ((x.movedim(1, -1) @ a.T + bias) * (x.movedim(1, -1) @ b.flatten(1).T)).mean((1, 2))

    with target.forced():
        check(
            lambda model, x: second_order_pool(x, *operands(model)),
            small(device=target.device),
            image(device=target.device),
            baseline=as_drawn,
            kernels=NEITHER if target.backend == "reference" else BOTH,
        )


@needs_extension
@pytest.mark.parametrize("frozen", ["x", "x proj", "x proj norm", "x proj norm fc1", "proj norm fc", "fc2"])
def test_parts_around_a_norm_may_be_frozen(frozen):
    layer = small(norm_layer=nn.LayerNorm, act_layer=nn.ReLU)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(not name.startswith(tuple(frozen.split())))
    check(lambda model, x: model(x.detach() if "x" in frozen else x), layer)
