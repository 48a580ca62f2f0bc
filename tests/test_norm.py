"""`AnyBatchNorm1d`, alone and in a layer."""

import copy

import pytest
import torch
from dropin import check, small
from routes import needs_extension, sample
from torch import nn
from torch.utils.checkpoint import checkpoint

from soag_kernels import AnyBatchNorm1d, FusedSoAG, SecondOrderPool, explain


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_it_is_batch_norm_on_large_batches_and_in_eval_mode(options):
    ours, theirs = AnyBatchNorm1d(5, **options), nn.BatchNorm1d(5, **options)
    for training, batch in [(True, 8), (True, 0), (True, 11), (False, 2)]:
        z = torch.randn(batch, 5) + 3
        assert torch.equal(ours.train(training)(z), theirs.train(training)(z))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("batch", [1, 3])
def test_small_batches_find_the_statistics_and_are_normalised_as_in_eval_mode(batch):
    norm, scale = AnyBatchNorm1d(64), torch.logspace(-1, 2, 64)
    for _ in range(900 // batch):
        z = scale * (torch.randn(batch, 64) + 2)
        y = norm(z)
    assert abs((norm.running_mean / scale).mean() - 2) < 0.05
    assert abs((norm.running_var / scale**2).mean() - 1) < 0.1
    torch.testing.assert_close(y, norm.eval()(z))


def test_two_calls_share_a_backward_pass():
    norm, z = AnyBatchNorm1d(5), torch.randn(1, 5, requires_grad=True)
    first = norm(z)
    want = (norm.running_var + norm.eps).rsqrt()
    (first + norm(torch.randn(1, 5))).sum().backward()
    torch.testing.assert_close(z.grad[0], want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_gradients_nor_statistics(reentrant):
    layer, x = small(norm_layer=AnyBatchNorm1d), sample((1, 6, 5, 4)).requires_grad_()
    twin = copy.deepcopy(layer)
    layer(x).square().sum().backward()
    checkpoint(twin, x, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close(twin.proj_a.weight.grad, layer.proj_a.weight.grad)
    torch.testing.assert_close(twin.state_dict(), layer.state_dict())


@needs_extension
@pytest.mark.parametrize(("batch", "training", "gate"), [(8, True, "fused"), (7, True, "modules"), (1, False, "fused")])
def test_the_kernels_run_it_whenever_it_is_plain_batch_norm(batch, training, gate):
    x = sample((batch, 6, 5, 4))
    explain(small(norm_layer=nn.BatchNorm1d).train(training), x)  # Its plan must not be reused.
    layer = small(norm_layer=AnyBatchNorm1d).train(training)
    assert explain(layer, x).gate == gate
    check(lambda layer, x: {"y": layer(x), "variance": layer.norm.running_var}, layer, x, kernels={"forward"})
    check(model=layer, x=x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("kind", [FusedSoAG, SecondOrderPool])
@pytest.mark.parametrize(
    "record",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"),
    ],
    ids=["script", "fx", "compile"],
)
def test_a_recorded_layer_trains_at_either_size(kind, record):
    torch.compiler.reset()
    layer = kind(6, 20, norm_layer=AnyBatchNorm1d)
    twin = copy.deepcopy(layer)
    recorded = record(twin)
    for batch in (1, 8):
        x = sample((batch, 6, 5, 4))
        got, want = recorded(x), layer(x)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        (got.square().sum() + want.square().sum()).backward()
        torch.testing.assert_close(twin.state_dict(), layer.state_dict())
    torch.testing.assert_close(twin.proj_a.weight.grad, layer.proj_a.weight.grad, rtol=1e-3, atol=1e-3)
