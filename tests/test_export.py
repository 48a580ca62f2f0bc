"""`torch.export`, `make_fx`, `torch.fx`, TorchScript and ONNX."""

import io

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
    small,
    upstream,
    with_input_gradient,
)
from routes import CPU, FORMS, Pool, needs_extension, over, sample
from torch import nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

from soag_kernels import FusedSoAG, SecondOrderPool, SoAG, use_backend
from soag_kernels.testing import assert_accurate, reference_of

pytestmark = [needs_extension, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]
FREE = ({0: Dim("batch"), 2: Dim("rows"), 3: Dim("columns")},)


def targets(graph):
    return " ".join(str(node.target) for node in graph.nodes)


def check_recording(recorded, model, x, kernels):
    """`recorded` is a module with parameters of the same names as `model`'s."""

    def action(_, x):
        y = recorded(x)
        parameters = dict(recorded.named_parameters())
        grads = torch.autograd.grad(y, [x, *parameters.values()], upstream(y))
        return {"y": y} | {f"d{name}": grad for name, grad in zip(["x", *parameters], grads, strict=True)}

    check(action, model, x, baseline=call, kernels=kernels)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained_at_other_sizes(strict):
    layer, file = small(), io.BytesIO()
    program = torch.export.export(layer, (image(),), dynamic_shapes=FREE, strict=strict)
    assert "soag.pool" in targets(program.graph)
    torch.export.save(program, file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    check_recording(loaded, layer, sample((5, 6, 3, 7), channels_last=True), BOTH)
    check_recording(loaded, layer, sample((1, 6, 2, 2)), BOTH)


@over(CPU[:2])
def test_a_decomposed_program_keeps_the_kernels(target):
    layer = small()
    with target.forced():
        program = torch.export.export(layer, (image(),), dynamic_shapes=FREE).run_decompositions()
    assert "soag.pool_forward" in targets(program.graph)
    check_recording(program.module(), layer, sample((5, 6, 3, 7)), BOTH)


def test_an_exported_program_can_be_transformed():
    def gradient(model, x):
        return torch.func.grad(lambda x: model(x).square().sum())(x).detach()

    layer = small()
    exported = torch.export.export(layer, (image(),)).module()
    check(lambda _, x: gradient(exported, x), layer, baseline=gradient, kernels=NEITHER)


@pytest.mark.parametrize("form", FORMS)
def test_the_reference_backend_exports_only_standard_operators(form):
    layer = small()
    with use_backend("reference", form):
        program = torch.export.export(layer, (image(),), dynamic_shapes=FREE)
    assert "soag" not in targets(program.graph)
    check_recording(program.module(), layer, sample((5, 6, 3, 7)), NEITHER)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}], ids=str)
def test_make_fx_records_the_kernels_and_not_their_results(options):
    def run(parameters, x):
        return action(lambda x: torch.func.functional_call(layer, parameters, x), x)

    backward = "pre_dispatch" not in options
    layer, action = small(), with_input_gradient if backward else lambda model, x: {"y": model(x)}
    parameters = dict(layer.named_parameters())
    graph = make_fx(run, **options)(parameters, image().requires_grad_())
    check(lambda _, x: graph(parameters, x), layer, baseline=action, kernels=BOTH if backward else FORWARD)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("channel_dim", [1, -1])
def test_masked_sequences_and_the_head_export(strict, channel_dim):
    model, file = Masked(channel_dim), io.BytesIO()
    x, other = (sample(shape).movedim(1, channel_dim).contiguous() for shape in ((3, 6, 5), (4, 6, 9)))
    free = ({0: Dim("batch"), 2 if channel_dim == 1 else 1: Dim("length")},)
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=free, strict=strict), file)
    file.seek(0)
    check_recording(torch.export.load(file).module(), model, other, BOTH)


RECORDERS = {
    "fx": torch.fx.symbolic_trace,
    "trace": lambda model: torch.jit.trace(model, image()),
    "script": torch.jit.script,
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", [SoAG, FusedSoAG])
@pytest.mark.parametrize("recorder", RECORDERS)
def test_older_recorders_get_the_reference_and_leave_the_model_alone(kind, recorder):
    model = nn.Sequential(nn.Conv2d(6, 6, 1), kind(6, 20))
    recorded = RECORDERS[recorder](model)
    assert type(model[1]) is kind
    if recorder != "fx":
        recorded = torch.jit.load(io.BytesIO(recorded.save_to_buffer()))
    check_recording(recorded, model, sample((5, 6, 3, 7)), NEITHER)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("recorder", ["fx", "trace"])
def test_older_recorders_take_the_pool(recorder):
    pool, x = Pool(6, 20), sample((5, 6, 3, 7))
    want = reference_of(pool).as_drawn(x.double())
    assert_accurate({"z": RECORDERS[recorder](pool)(x)}, {"z": want}, torch.float32)


@pytest.mark.parametrize("kind", [SoAG, FusedSoAG, SecondOrderPool])
@pytest.mark.parametrize("recorder", ["fx", "script"])
def test_a_recorded_layer_takes_a_mask_or_none(kind, recorder):
    layer, x, mask = kind(6, 20, channel_dim=-1).eval(), sample((3, 5, 6)), torch.rand(3, 5) < 0.7
    recorded = RECORDERS[recorder](layer)
    torch.testing.assert_close((recorded(x), recorded(x, mask)), (layer(x), layer(x, mask)))


@pytest.mark.parametrize("form", FORMS)
def test_onnx_runtime_runs_masks_and_the_head_at_another_length(form, tmp_path):
    pytest.importorskip("onnxscript")
    onnxruntime, model, path = pytest.importorskip("onnxruntime"), Masked(-1).eval(), str(tmp_path / "model.onnx")
    with use_backend("reference", form):
        free = ({0: Dim("batch"), 1: Dim("length")},)
        torch.onnx.export(model, (sample((3, 5, 6)),), path, dynamic_shapes=free, verbose=False)
    x = sample((4, 9, 6))
    x[0] = -1  # No position is real.
    (z,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    assert_accurate({"z": torch.from_numpy(z)}, {"z": reference_of(model)(x.double())}, torch.float32)


@pytest.mark.parametrize("source", ["small", "large", "program", "legacy"])
def test_onnx_runtime_runs_an_export_at_another_batch_size(source, tmp_path):
    pytest.importorskip("onnxscript")
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    layer, x = large_enough_for_moments() if source == "large" else (small(), image())
    with torch.no_grad():
        layer.fc1.weight *= 30  # So that `y` shows an error in `z`.
    path, batch = str(tmp_path / "layer.onnx"), ({0: Dim("batch")},)
    if source == "legacy":
        torch.onnx.export(layer.eval(), (x,), path, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    elif source == "program":
        torch.onnx.export(torch.export.export(layer.eval(), (x,), dynamic_shapes=batch), f=path, verbose=False)
    else:
        torch.onnx.export(layer.eval(), (x,), path, dynamic_shapes=batch, verbose=False)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    assert any(node.op_type == "Conv" for node in nodes) == (source != "large")

    x = sample((7, *x.shape[1:]))
    (y,) = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    assert_accurate({"y": torch.from_numpy(y)}, {"y": reference_of(layer)(x.double())}, torch.float32)
