"""`torch.func`, forward mode, higher derivatives, fake tensors and dispatch modes."""

import pytest
import torch
from dropin import (
    BOTH,
    FORWARD,
    NEITHER,
    Masked,
    call,
    check,
    image,
    large_enough_for_moments,
    layouts,
    small,
    upstream,
)
from routes import CPU, FORMS, needs_extension, over, same_order, sample
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from soag_kernels import explain, use_backend
from soag_kernels.testing import reference_of

pytestmark = [needs_extension, pytest.mark.usefixtures("every_gate")]


def per_sample_gradients(model, x):
    def loss(parameters, one):
        return func.functional_call(model, parameters, one[None]).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


def ensemble(model, x):
    stacked = {name: torch.stack([value, value.flip(0)]) for name, value in model.named_parameters()}
    return func.vmap(lambda parameters: func.functional_call(model, parameters, x))(stacked)


def dual(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, upstream(x)))).tangent


def of_a_gain(transform):
    return lambda model, x: transform(lambda gain: model(gain * x).square().mean((0, 2, 3)))(
        x.new_ones(x.shape[1], 1, 1)
    )


TRANSFORMS = {
    "grad": lambda model, x: func.grad(lambda x: model(x).square().sum())(x),
    "vmap": lambda model, x: func.vmap(model, 2)(torch.stack([x, x.sin()], 2)),
    "jvp": lambda model, x: func.jvp(model, (x,), (upstream(x),))[1],
    "jacrev": of_a_gain(func.jacrev),
    "jacfwd": of_a_gain(func.jacfwd),
    "hessian": of_a_gain(func.hessian),
    "functionalize": lambda model, x: func.functionalize(model)(x),
    "per_sample_gradients": per_sample_gradients,
    "ensemble": ensemble,
    "dual": dual,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_run_plainly_in_either_form(name, form):
    with use_backend("reference", form):
        check(TRANSFORMS[name], kernels=NEITHER)


@layouts
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_leave_the_kernels_by_themselves(name, channels_last):
    check(TRANSFORMS[name], x=image(channels_last=channels_last), kernels=NEITHER)


def test_a_transform_is_explained_and_gains_from_the_moments_form():
    (layer, x), routes = large_enough_for_moments(), []
    func.grad(lambda x: routes.append(explain(layer, x)) or x.sum())(x)
    with forward_ad.dual_level():
        routes.append(explain(layer, x))
    assert [route[:2] for route in routes] == [("reference", "moments")] * 2
    assert "torch.func" in routes[0].reason and "forward-mode" in routes[1].reason


def test_functional_call_alone_keeps_the_kernels():
    check(lambda model, x: func.functional_call(model, {name: 2 * p for name, p in model.named_parameters()}, x))


def gradient_penalty(model, x):
    y = model(x)
    (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    return y + dx.square()


def meta_learning_step(model, x):
    parameters = dict(model.named_parameters())
    grads = torch.autograd.grad(model(x).square().mean(), list(parameters.values()), create_graph=True)
    stepped = {name: value - grad for (name, value), grad in zip(parameters.items(), grads, strict=True)}
    return func.functional_call(model, stepped, x)


def third_derivative(model, x):
    y = model(x)
    for _ in range(2):
        (y,) = torch.autograd.grad(y.square().mean(), x, create_graph=True)
    return y


@over(CPU[:2])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("action", [gradient_penalty, meta_learning_step, third_derivative])
def test_higher_derivatives(target, tied, action):
    layer = small()
    if tied:
        layer.proj_b.weight = layer.proj_a.weight
    with target.forced():
        check(action, layer)


@over(CPU[:2])
@pytest.mark.parametrize("by", ["autograd", "vmap"])
def test_batched_gradients(target, by):
    def action(model, x):
        y, inputs = model(x), (x, model.proj_a.weight)
        dys = upstream(y.expand(2, *y.shape))
        if by == "vmap":
            grads = torch.vmap(lambda dy: torch.autograd.grad(y, inputs, dy))(dys)
        else:
            grads = torch.autograd.grad(y, inputs, dys, is_grads_batched=True)
        return dict(zip(("of_x", "of_weight"), grads, strict=True))

    with target.forced():
        check(action, kernels=FORWARD)


@over(CPU[:2])
@layouts
def test_fake_tensors_get_shapes_and_layouts(target, channels_last):
    x = image(channels_last=channels_last)
    with FakeTensorMode() as mode, target.forced():
        layer, x = small(), mode.from_tensor(x).requires_grad_()
        y = layer(x)
        dx, dweight = torch.autograd.grad(y, (x, layer.proj_a.weight), y)
    assert same_order(y, x) and same_order(dx, x) and dweight.shape == (20, 6, 1, 1)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.name())
        return operator(*args, **(kwargs or {}))


@over(CPU[:2])
@pytest.mark.parametrize("watched", [BOTH, FORWARD, {"backward"}], ids=["both", "forward", "backward"])
def test_a_dispatch_mode_sees_the_kernels_as_operators(target, watched):
    watcher, layer = Watcher(), small()
    node = "layer" if explain(layer, image()).gate == "fused" else "pool"

    def action(model, x):
        with watcher if "forward" in watched else torch.enable_grad():
            y = model(x)
        with watcher if "backward" in watched else torch.enable_grad():
            y.backward(upstream(y))
        return y.detach()

    with target.forced():
        check(action, layer, baseline=call)
    assert {name for name in watcher.seen if "soag" in name} == {f"soag::{node}_{way}" for way in watched}


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_checkpoint_may_have_a_mode_in_one_direction_alone(watched, masked):
    def action(model, x):
        with FlopCounterMode(display=False) if watched == "forward" else torch.enable_grad():
            y = checkpoint(model, x, use_reentrant=False)
        with FlopCounterMode(display=False) if watched == "backward" else torch.enable_grad():
            y.backward(upstream(y))
        return y.detach()

    check(action, Masked() if masked else small(), baseline=call)


@pytest.mark.parametrize("name", ["grad", "vmap", "jvp", "penalty"])
@pytest.mark.parametrize("form", [None, "moments"])
def test_masks_and_the_head_work_under_transforms(name, form):
    action, model, x = TRANSFORMS.get(name, gradient_penalty), Masked(-1), sample((3, 5, 4, 6))
    if name == "penalty":
        action = lambda model, x: torch.autograd.grad(model(x).pow(3).sum(), x, create_graph=True)[0]  # noqa: E731
    with use_backend("reference", form) if form else torch.enable_grad():
        check(action, model, x, kernels=BOTH if name == "penalty" and not form else NEITHER)


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        y = model(x.requires_grad_())
        forward = counter.get_total_flops()
        y.sum().backward()
    return forward, counter.get_total_flops()


def test_the_flop_counter_counts_the_work_of_each_form():
    layer, x = small(), sample((3, 6, 16, 16))
    with use_backend("cpu", "streamed"):
        streamed = count_flops(layer, x)
    assert streamed == count_flops(reference_of(layer, None), x)
    with use_backend("cpu", "moments"):
        forward, both = count_flops(layer, x)
    covariance = 2 * 3 * 256 * (6 * 7 // 2)
    assert covariance < forward < both < streamed[0]
