"""What people do to an `nn.Module`."""

import copy
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from dropin import BOTH, FORWARD, NEITHER, call, check, image, kernel_calls, layouts, outcome, small, upstream
from routes import CPU, needs_extension, over, sample
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from soag_kernels import FusedSoAG, SoAG, explain
from soag_kernels.testing import assert_accurate, reference_of

pytestmark = [needs_extension, pytest.mark.usefixtures("every_gate")]


def selective(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    return {"use_reentrant": False, "context_fn": contexts}


@over(CPU[:2])
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        selective(CheckpointPolicy.MUST_SAVE),
        selective(CheckpointPolicy.PREFER_RECOMPUTE),
    ],
    ids=["reentrant", "non_reentrant", "selective_save", "selective_recompute"],
)
def test_checkpointing(target, options):
    with target.forced():
        check(lambda model, x: checkpoint(model, x, **options), baseline=call)


def in_reverse_order(tensor):
    axes = list(range(tensor.dim()))[::-1]
    return tensor.permute(axes).contiguous().permute(axes)


OFFLOADERS = {
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
    "contiguous": lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t),
    "other_strides": lambda: torch.autograd.graph.saved_tensors_hooks(in_reverse_order, lambda t: t),
}


@over(CPU[:2])
@layouts
@pytest.mark.parametrize("offloader", OFFLOADERS)
def test_saved_tensors_may_come_back_in_any_layout(target, channels_last, offloader):
    with target.forced(), OFFLOADERS[offloader]():
        check(x=image(channels_last=channels_last))


def test_edits_in_place_are_allowed_where_autograd_is_told_to_copy():
    def action(model, x):
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            copied = x * 1
            y = model(copied)
            copied.zero_()
            y.backward(upstream(y))
        return y.detach()

    check(action)


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_a_file])
def test_a_used_layer_can_be_copied(clone):
    layer, x = small(), image()
    want = outcome(call, layer, x)
    torch.testing.assert_close(check(model=clone(layer), x=x), want, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_and_then_training(mode):
    layer = small()
    with mode():
        check(model=layer, kernels=FORWARD)
        check(kernels=FORWARD)
    check(model=layer)


def test_new_weights_are_always_seen():
    def action(model, x):
        model(x)
        model.proj_a.weight.data.mul_(2)
        model.proj_b.bias = nn.Parameter(model.proj_a.bias.detach() + 1)
        return model(x)

    check(action)


def test_tied_projections_sum_their_gradients():
    layer = small()
    layer.proj_b.weight = layer.proj_a.weight
    check(model=layer)
    layer.proj_b = layer.proj_a
    check(model=layer)


def test_weights_may_be_plain_attributes_made_from_the_input():
    def action(model, x):
        weight = model.proj_a.weight
        del model.proj_a.weight, model.act
        model.proj_a.weight, model.proj_a.source, model.act = weight * x.mean(), weight, torch.tanh
        return model(x)

    check(action)


def patch_forward(projection):
    projection.forward = lambda x: nn.Conv2d.forward(projection, x).tanh()


class Doubled(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


def replace(*arguments, kind=nn.Conv2d, **options):
    def change(model):
        torch.manual_seed(2)
        for name in ("proj_a", "proj_b"):
            setattr(model, name, kind(6, 20, *arguments, **options).to(model.fc1.weight.dtype))

    return change


PROJECTION_CHANGES = {
    "forward_hook": lambda m: m.proj_a.register_forward_hook(lambda _, __, u: u.tanh()),
    "pre_hook": lambda m: m.proj_b.register_forward_pre_hook(lambda _, inputs: inputs[0].sin()),
    "backward_hook": lambda m: m.proj_a.register_full_backward_hook(lambda _, grads, __: (3 * grads[0],)),
    "backward_pre_hook": lambda m: m.proj_b.register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],)),
    "broadcast": lambda m: m.proj_b.register_forward_hook(lambda _, __, v: v.mean(1, keepdim=True)),
    "patched": lambda m: patch_forward(m.proj_a),
    "weight_norm": lambda m: parametrizations.weight_norm(m.proj_a),
    "pruned": lambda m: prune.l1_unstructured(m.proj_b, "weight", 0.5),
    "wrapped": lambda m: setattr(m, "proj_a", nn.Sequential(m.proj_a, nn.Tanh())),
    "subclass": replace(1, kind=Doubled),
    "larger_kernel": replace(3),
    "strided": replace(1, stride=2),
    "padded": replace(1, padding=1),
    "grouped": replace(1, groups=2),
}


@pytest.mark.parametrize("change", PROJECTION_CHANGES)
def test_a_changed_projection_is_called_as_a_module(change):
    layer = small()
    check(lambda model, x: (PROJECTION_CHANGES[change](model), model(x))[1], layer, kernels=NEITHER)
    assert "hooked or replaced" in explain(layer, image()).reason


def test_the_kernels_return_when_the_change_is_undone():
    layer = small()
    prune.remove(prune.l1_unstructured(layer.proj_a, "weight", 0.5), "weight")
    layer.proj_b.register_forward_hook(lambda *_: None).remove()
    check(model=layer)


def test_a_hook_on_every_module_sees_every_child():
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: output + 0.1):
        check(kernels=NEITHER)


@pytest.mark.parametrize(("kind", "kernels"), [(nn.Conv2d, NEITHER), (nn.Linear, BOTH)])
def test_a_patched_class_is_followed(kind, kernels, monkeypatch):
    monkeypatch.setattr(kind, "forward", lambda self, x, forward=kind.forward: forward(self, x).tanh())
    check(kernels=kernels)


def test_a_hook_may_edit_the_input_in_place():
    def action(model, x):
        model.proj_b.register_forward_pre_hook(lambda _, inputs: inputs[0].relu_())
        with torch.no_grad():
            return model(x.clone())

    check(action, kernels=NEITHER)


def test_a_replaced_projection_may_return_another_type():
    layer, x = small(), image()
    for projection in (layer.proj_a, layer.proj_b):
        projection.register_forward_hook(lambda _, __, output: output.double())
    layer.norm.double(), layer.fc1.double(), layer.fc2.double()
    y = layer(x)
    assert y.dtype == x.dtype
    torch.testing.assert_close(y, reference_of(layer, None)(x))


GATE_CHANGES = {
    "hook": (lambda m: m.fc1.register_forward_hook(lambda _, __, h: h.tanh()), BOTH),
    "z_edited_in_place": (lambda m: m.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2)), BOTH),
    "backward_hook": (lambda m: m.fc2.register_full_backward_hook(lambda _, grads, __: (3 * grads[0],)), BOTH),
    "weight_norm": (lambda m: parametrizations.weight_norm(m.fc1), BOTH),
    "strided_logits": (lambda m: m.fc2.register_forward_hook(lambda _, __, s: s.T.contiguous().T), BOTH),
    "one_gate_a_sample": (lambda m: m.fc2.register_forward_hook(lambda _, __, s: s.mean(1, keepdim=True)), BOTH),
    "one_gate_a_batch": (lambda m: m.fc2.register_forward_hook(lambda _, __, s: s.mean(0, keepdim=True)), BOTH),
    "z_detached": (lambda m: m.norm.register_forward_hook(lambda _, __, z: z.detach()), FORWARD),
    "gate_detached": (lambda m: m.fc2.register_forward_hook(lambda _, __, s: s.detach()), FORWARD),
    "hooks_on_the_layer": (lambda m: m.register_full_backward_hook(lambda _, grads, __: (3 * grads[0],)), BOTH),
    "hook_on_a_weight": (lambda m: m.proj_a.weight.register_hook(lambda grad: 3 * grad), BOTH),
}


@pytest.mark.parametrize("name", GATE_CHANGES)
def test_a_changed_gate_keeps_the_kernels(name):
    change, kernels = GATE_CHANGES[name]
    check(lambda model, x: (change(model), model(x))[1], kernels=kernels)


@pytest.mark.parametrize("with_output", [False, True])
def test_a_loss_may_use_the_pooled_vector(with_output):
    def action(model, x):
        seen = []
        model.norm.register_forward_hook(lambda _, __, z: seen.append(z))
        y = model(x)
        return (seen[0] - upstream(seen[0])).square().sum() + (y if with_output else 0)

    check(action)


def test_anomaly_detection_and_the_profiler_find_nothing_amiss():
    with torch.autograd.set_detect_anomaly(True), torch.autograd.profiler.profile():
        check()


def test_the_default_device_and_type_are_not_used():
    layer, x = small(), image()
    want = outcome(call, layer, x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), kernel_calls() as seen:
            got = outcome(call, layer, x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert seen == BOTH
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_threads_may_share_a_layer():
    def run(x):
        y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, layer.proj_a.weight), x)

    layer, inputs = small(16, 64), [sample((4, 16, 20 + index, 20)) for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(run, inputs))
    torch.testing.assert_close(got, [run(x) for x in inputs], rtol=1e-4, atol=1e-3)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@over(CPU[:2])
def test_a_forked_loader_worker_can_run_the_layer(target):
    layer, x = small(16, 64).requires_grad_(False), sample((32, 16, 32, 32))
    with target.forced():
        want = layer(x)  # Starts the parent's threads, which the child will not have.
        (got,) = torch.utils.data.DataLoader(
            [x], batch_size=None, collate_fn=layer, num_workers=1, multiprocessing_context="fork", timeout=120
        )
    torch.testing.assert_close(got, want)


@pytest.mark.filterwarnings("ignore")
def test_dynamic_quantisation_of_the_gate_keeps_the_kernels():
    quantisation = pytest.importorskip("torch.ao.quantization")
    layer, x = small(), image()
    fused, plain = (quantisation.quantize_dynamic(model, {nn.Linear}) for model in (layer, reference_of(layer, None)))
    assert type(fused.fc1) is not nn.Linear and explain(fused, x).backend == "cpu"
    assert_accurate({"y": fused(x)}, {"y": plain(x)}, torch.float32)


@pytest.mark.parametrize("kind", [SoAG, FusedSoAG])
def test_a_subclass_can_extend_forward(kind):
    class Shifted(kind):
        def forward(self, x):
            return super().forward(x) + 1

    layer, x = Shifted(6, 20), image()
    torch.testing.assert_close(layer(x), SoAG.forward(layer, x) + 1)
