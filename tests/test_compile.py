"""`torch.compile`, and the registered operators that it records."""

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
from routes import CPU, KERNELS, PLAIN, needs_extension, over, same_order, sample
from torch import nn
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from soag_kernels import use_backend
from soag_kernels.engine import operators, schemas

pytestmark = [needs_extension, pytest.mark.usefixtures("fresh_compiler")]


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


def compiled(action=call, **options):
    return torch.compile(action, **{"backend": "aot_eager", "fullgraph": True} | options)


@over(KERNELS + PLAIN)
def test_one_dynamic_graph_serves_every_size(target):
    counter, layer = CompileCounterWithBackend("aot_eager"), small(device=target.device)
    action = compiled(backend=counter, dynamic=True)
    for shape in ((3, 6, 5, 4), (7, 6, 2, 9)):
        with target.forced():
            x = sample(shape, device=target.device)
            check(action, layer, x, baseline=call, kernels=NEITHER if target.backend == "reference" else BOTH)
    assert counter.frame_count == 1


@over(CPU[:2])
def test_inductor_runs_the_kernels_in_a_network(target):
    model = nn.Sequential(nn.Conv2d(6, 6, 3), small(), nn.Conv2d(6, 2, 1))
    with target.forced():
        check(compiled(backend="inductor"), model, image(channels_last=target.form == "moments"), baseline=call)


def test_another_build_shares_no_graph_that_the_compiler_caches(monkeypatch):
    def graphs():
        torch.compiler.reset()
        recorder = AotEagerAndRecordGraphs()
        compiled(backend=recorder)(small(), image())
        return {graph.code for graph in recorder.graphs + recorder.fw_graphs}

    ours = graphs()
    assert len(ours) == 2 and graphs() == ours
    for module in (operators, schemas):
        monkeypatch.setattr(module, "BUILD", module.BUILD + 1)
    assert not graphs() & ours


@over(CPU[:2])
def test_a_strided_clip_keeps_its_layout(target):
    x = sample((2, 6, 3, 4, 5), channels_last=True)[:, :, :, ::2]
    with target.forced():
        assert same_order(check(compiled(), small(bias=False), x, baseline=call)["y"], x * 2)


def test_a_compiled_layer_follows_use_backend():
    layer, action = small(), compiled()
    check(action, layer, baseline=call)
    with use_backend("reference", "moments"):
        check(action, layer, baseline=call, kernels=NEITHER)
    check(action, layer, baseline=call)


def test_use_backend_works_inside_a_compiled_function():
    def action(model, x):
        with use_backend("reference", "moments"):
            return model(x)

    check(compiled(action, fullgraph=False), baseline=call, kernels=NEITHER)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_compiled_inference(mode):
    layer = small()
    with mode():
        check(compiled(), layer, baseline=call, kernels=FORWARD)


@pytest.mark.parametrize(("weights", "inputs"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_compiled_autocast(weights, inputs):
    def action(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    check(compiled(action), small(dtype=weights), image(dtype=inputs), baseline=call, limit=torch.bfloat16)


def test_a_hooked_projection_compiles():
    layer = small()
    layer.proj_a.register_forward_hook(lambda _, __, u: u.tanh())
    check(compiled(), layer, baseline=call, kernels=NEITHER)


@pytest.mark.parametrize("where", ["gate", "layer", "forward"])
def test_graph_breaks_around_and_inside_the_layer_are_harmless(where):
    def step(model, x):
        y = (torch.compiler.disable(model.__call__, recursive=where == "layer") if where != "gate" else model)(x.sin())
        y.backward(dy)
        return y.detach()

    layer, dy = small(), upstream(image())
    layer.fc1.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    check(compiled(step, fullgraph=False), layer, baseline=lambda model, x: model(x.sin()))


def test_a_compiled_checkpoint():
    check(compiled(lambda model, x: checkpoint(model, x, use_reentrant=False)), baseline=call)


def test_a_compiled_transform():
    def action(model, x):
        return torch.vmap(torch.func.grad(lambda one: model(one[None]).square().sum()))(x).detach()

    check(compiled(action), *large_enough_for_moments(), baseline=action, kernels=NEITHER)


@pytest.mark.parametrize("forward", [call, compiled()], ids=["eager", "compiled"])
@pytest.mark.parametrize("gate", [{}, {"norm_layer": nn.BatchNorm1d, "bias": False}, {"act_layer": nn.GELU}], ids=str)
def test_compiled_autograd(forward, gate):
    def action(model, x):
        y = forward(model, x)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            y.backward(upstream(y))
        return y.detach()

    check(action, small(**gate), sample((16, 6, 3, 3)), baseline=call)


def test_a_class_patched_after_compiling_is_followed(monkeypatch):
    layer, action = small(), compiled()
    check(action, layer, baseline=call)
    monkeypatch.setattr(nn.Conv2d, "forward", lambda self, x: 3 * self._conv_forward(x, self.weight, self.bias))
    check(action, layer, baseline=call, kernels=NEITHER)


@over(KERNELS + PLAIN)
@pytest.mark.parametrize("channel_dim", [1, -1])
def test_one_dynamic_graph_serves_masked_sequences_and_the_head(target, channel_dim):
    counter, model = CompileCounterWithBackend("aot_eager"), Masked(channel_dim).to(target.device)
    action = compiled(backend=counter, dynamic=True)
    for batch, length in ((3, 5), (7, 9)):
        x = sample((batch, 6, length), device=target.device).movedim(1, channel_dim).contiguous()
        with target.forced():
            check(action, model, x, baseline=call, kernels=NEITHER if target.backend == "reference" else BOTH)
    assert counter.frame_count == 1


@over(CPU[:2])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_batch_chosen_by_the_data_may_be_empty(target):
    def select(model, x):
        return model(x[x[:, 0, 0, 0] > 0])

    layer, action, x = small(), compiled(select), image().abs()
    with target.forced():
        check(action, layer, x, baseline=select)
        check(action, layer, -x, baseline=select, kernels=NEITHER)


@pytest.mark.parametrize("options", [{"fullgraph": False}, {}, {"dynamic": True}], ids=str)
def test_an_error_still_names_its_cause(options):
    with pytest.raises(Exception, match=r"x has .*5.* channels"):
        compiled(**options)(small(), torch.ones(2, 5, 3, 3))


def operands(target, channels_last, dtype=torch.float32, shape=(3, 6, 5, 4)):
    layer = small(shape[1], device=target.device).to(memory_format=torch.channels_last)
    x = sample(shape, dtype, target.device, channels_last).requires_grad_()
    return x, layer.proj_a.weight, layer.proj_b.weight, layer.proj_a.bias, None, target.backend, target.form


@over(KERNELS)
def test_opcheck(target):
    arguments = operands(target, target.form == "moments")
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.soag.pool, (*arguments, schemas.BUILD))
    torch.library.opcheck(torch.ops.soag.pool_forward, arguments, test_utils=checks)
    with torch.no_grad():
        z, saved = torch.ops.soag.pool_forward(*arguments)
    detached = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
    layout = torch.channels_last if target.form == "moments" else torch.contiguous_format
    torch.library.opcheck(torch.ops.soag.pool_backward, (*detached, layout, saved, z, True, True))


@over(KERNELS, [torch.float32, torch.float16, torch.bfloat16])
@layouts
@pytest.mark.parametrize("shape", [(3, 6, 5, 4), (1, 1, 3, 2), (2, 6, 1, 1), (2, 6, 2, 1, 3)], ids=str)
@pytest.mark.parametrize("sliced", [False, True])
def test_fake_outputs_have_the_real_strides(target, dtype, channels_last, shape, sliced):
    def outputs(x, *rest):
        z, saved = torch.ops.soag.pool_forward(x, *rest)
        grads = torch.ops.soag.pool_backward(
            x, *rest, torch.channels_last if channels_last else torch.contiguous_format, saved, z, True, True
        )
        # The stride of an axis of size 1 is never used.
        return [
            (each.shape, each.dtype, [step for size, step in zip(each.shape, each.stride(), strict=True) if size > 1])
            for each in (z, saved, *grads)
        ]

    x, *rest = operands(target, channels_last, dtype, shape)
    with torch.no_grad():
        arguments = x.detach()[..., ::2] if sliced else x, *rest
        real = outputs(*arguments)
        with FakeTensorMode() as mode:
            assert outputs(*[mode.from_tensor(v) if isinstance(v, torch.Tensor) else v for v in arguments]) == real
