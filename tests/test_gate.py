"""The gate inside the layer's one autograd node: its norms, activations and gain, on every backend."""

from functools import partial

import pytest
import torch
from dropin import kernel_calls
from routes import ALL, KERNELS, TYPES, check_layer, crossed, off_the_kink, over, sample
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from soag_kernels import FusedSoAG, explain
from soag_kernels.testing import assert_accurate, reference_of

pytestmark = pytest.mark.usefixtures("poisoned_buffers")
GATES = [target for target in ALL if target.backend != "reference" and target.form == "moments"]
ONE_EACH = [target for target in KERNELS if target.form == "moments"]
NORMS = {
    "none": None,
    "batch": nn.BatchNorm1d,
    "batch, evaluating": lambda width: nn.BatchNorm1d(width).eval(),
    "layer": nn.LayerNorm,
}
BATCH_NORMS = {
    "usual": nn.BatchNorm1d,
    "not affine": partial(nn.BatchNorm1d, affine=False),
    "no statistics": partial(nn.BatchNorm1d, track_running_stats=False),
    "plain average": partial(nn.BatchNorm1d, momentum=None),
    "other numbers": partial(nn.BatchNorm1d, eps=0.1, momentum=0.5),
}


def gated(channels, width, norm, target, dtype=torch.float32, **options):
    """A layer whose norm is not at its start, where a forgotten weight or statistic would not show."""
    layer = FusedSoAG(channels, width, norm_layer=norm, **options)
    for tensor in layer.norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return (off_the_kink(layer) if type(layer.act) is nn.ReLU else layer).to(target.device, dtype)


def varied(shape, target, dtype=torch.float32, channels_last=False):
    """Samples that differ in scale, so that `z` varies over the batch by far more than its rounding."""
    x = sample(shape, dtype, target.device, channels_last)
    return x * torch.linspace(0.3, 2, len(x)).to(x).view(-1, *[1] * (x.dim() - 1))


@crossed(GATES, TYPES, list(NORMS))
def test_each_norm_and_activation_matches_the_reference(target, dtype, channels_last, case):
    options = {"act_layer": nn.SiLU, "gain": (0.5, 3)} if channels_last else {}
    layer, x = gated(24, 37, NORMS[case], target, dtype, **options), varied((9, 24, 3, 2), target, dtype, channels_last)
    with target.forced():
        assert explain(layer, x).gate == "fused"
    check_layer(target, layer, x)


@over([target for target in GATES if not target.interpreted])
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("batch", "channels", "width", "hidden"), [(5, 1, 3, 1), (300, 70, 140, 150), (128, 16, 512, 256)]
)
def test_the_gate_matches_across_blocks(target, norm, batch, channels, width, hidden):
    layer = gated(channels, width, NORMS[norm], target, rd_channels=hidden, act_layer=nn.SiLU)
    check_layer(target, layer, varied((batch, channels, 3, 2), target))


@over([target for target in KERNELS if target.form == "streamed"])
def test_the_gate_follows_the_streamed_form_too(target):
    check_layer(target, gated(6, 20, nn.BatchNorm1d, target), varied((5, 6, 3, 2), target))


@over(ONE_EACH, [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast", ["", "norm", "fc1 fc2", "proj_a proj_b fc1 fc2"])
def test_under_autocast_each_part_may_have_its_own_type(target, dtype, cast):
    layer, x = gated(6, 20, nn.BatchNorm1d, target), varied((9, 6, 3, 2), target, dtype)
    for name in cast.split():
        getattr(layer, name).to(dtype)
    with torch.autocast(target.device, dtype):
        with target.forced():
            assert explain(layer, x).gate == "fused"
        check_layer(target, layer, x)


@over(ONE_EACH)
@pytest.mark.parametrize("norm", BATCH_NORMS)
def test_running_statistics_move_exactly_when_the_references_do(target, norm):
    def history(model, dtype):
        found = {}

        def record(name, run=lambda x: model(x), mode=torch.enable_grad):
            torch.manual_seed(len(found))
            with mode():
                y = run(varied((4, 3, 2, 2), target).to(dtype))
            found.update({f"{name} {key}": value.clone() for key, value in [("y", y), *model.named_buffers()]})

        def recomputed(x):
            y = checkpoint(model, x, use_reentrant=False)
            y.sum().backward()
            return y

        record("training")
        record("no gradient", mode=torch.no_grad)
        record("watched", mode=partial(FlopCounterMode, display=False))
        record("checkpointed", recomputed)
        model.norm.eval()
        record("evaluating")
        model.train().norm.track_running_stats = False
        record("frozen")
        return found

    layer = gated(3, 8, BATCH_NORMS[norm], target)
    want = history(reference_of(layer), torch.float64)
    with target.forced():
        assert_accurate(history(layer, torch.float32), want, torch.float32)


@pytest.mark.parametrize("training", [True, False])
def test_two_calls_may_come_before_one_backward_pass(training):
    def gradient(model, x):
        return torch.autograd.grad((model(x.requires_grad_()) * model(2 * x)).sum(), x)[0]

    layer, x = FusedSoAG(6, 20, norm_layer=nn.BatchNorm1d).train(training), sample((8, 6, 3, 2))
    want = gradient(reference_of(layer), x.double())
    assert_accurate({"dx": gradient(layer, x)}, {"dx": want}, x.dtype)


def test_batch_norm_refuses_to_train_on_one_sample():
    layer, x = FusedSoAG(6, 20, norm_layer=nn.BatchNorm1d), sample((1, 6, 3, 2))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(x)
    assert explain(layer.eval(), x).gate == "fused"


@pytest.mark.parametrize(
    "options",
    [
        {"norm_layer": nn.SyncBatchNorm},
        {"norm_layer": nn.RMSNorm},
        {"norm_layer": type("Own", (nn.BatchNorm1d,), {})},
        {"act_layer": nn.GELU},
        {"gate_layer": nn.Hardsigmoid, "gain": (0, 1)},
    ],
    ids=str,
)
def test_any_other_gate_is_called_as_modules_after_the_pools_kernels(options):
    layer, x = FusedSoAG(6, 20, **options).eval(), sample((4, 6, 3, 2))
    assert explain(layer, x).gate == "modules"
    with kernel_calls() as seen:
        y = layer(x)
    assert seen == {"forward"}
    assert_accurate({"y": y}, {"y": reference_of(layer)(x.double())}, x.dtype)


@over(ONE_EACH)
def test_a_gain_from_0_to_2_starts_as_the_exact_identity(target):
    layer, x = FusedSoAG(6, 20, gain=(0, 2), gate_bias=0, device=target.device), varied((3, 6, 3, 2), target)
    with target.forced():
        assert torch.equal(layer(x), x)


@pytest.mark.parametrize("gain", [(1, 2), (0, 1), (-1, 3)])
def test_the_gain_is_the_range_of_the_factor(gain):
    x = sample((3, 6, 3, 2))
    for bias, factor in ((-40, gain[0]), (0, sum(gain) / 2), (40, gain[1])):
        torch.testing.assert_close(FusedSoAG(6, 20, gain=gain, gate_bias=bias)(x), factor * x)


@over(ONE_EACH)
@pytest.mark.parametrize("norm", NORMS)
def test_the_whole_layer_is_one_autograd_node(target, norm):
    with target.forced():
        y = gated(3, 8, NORMS[norm], target)(varied((3, 3, 2), target).requires_grad_())
    assert {node.name() for node, _ in y.grad_fn.next_functions} == {"torch::autograd::AccumulateGrad"}
