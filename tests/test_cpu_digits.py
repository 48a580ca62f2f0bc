"""Which samples the CPU's moments form does again, and that they then meet the contract."""

import pytest
import torch
from routes import CPU, TYPES, in_layout, needs_extension, over, sample
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from soag_kernels import FusedSoAG, SecondOrderPool, explain, second_order_pool, use_backend
from soag_kernels.testing import assert_accurate, reference_of, results

pytestmark = [needs_extension, pytest.mark.usefixtures("poisoned_buffers")]
MOMENTS = [target for target in CPU if target.form == "moments"]


@pytest.fixture
def redone(monkeypatch):
    """The lost samples of each pass, by the type in which they were lost."""
    from soag_kernels.backends.cpu.moments import Moments

    def pieces(self, lost, *rest):
        seen.append((self.problem.dtype, lost))
        return original(self, lost, *rest)

    seen, original = [], Moments.pieces
    monkeypatch.setattr(Moments, "pieces", pieces)
    return seen


def cancelling(module, filters=slice(None)):
    with torch.no_grad():
        for projection in (module.proj_a, module.proj_b):
            projection.weight[filters] -= projection.weight[filters].mean(1, keepdim=True)
    return module


def shared_signal(ratios, channels=16, pixels=300):
    x = torch.randn(len(ratios), channels + 1, pixels, dtype=torch.float64)
    return x[:, 1:] + torch.tensor(ratios)[:, None, None] * x[:, :1]


def check(module, x, mask=None):
    exact, plain = reference_of(module), reference_of(module, x.dtype)
    dy = torch.randn(x.shape if isinstance(module, FusedSoAG) else (len(x), module.width)).to(x.dtype)

    def run(model, x):
        found = results(model, x, dy, lambda x: model(x, mask))
        return found | {"y": found["y"].nan_to_num()}

    got = run(module, x)
    with use_backend("reference"):
        assert_accurate(got, run(exact, x.double()), x.dtype, lambda: run(plain, x))


@over(MOMENTS[:1] + MOMENTS[1:][-1:], TYPES)  # The widest vectors and the narrowest.
@pytest.mark.parametrize("ratio", [2, 3, 10, 100, 1000])
@pytest.mark.parametrize("filters", [slice(None), slice(3, 5)], ids=["all", "few"])
def test_cancelling_filters_meet_the_contract_before_a_batch_norm(target, dtype, ratio, filters):
    head = cancelling(SecondOrderPool(16, 70, norm_layer=nn.BatchNorm1d).double(), filters).to(dtype)
    with target.forced():
        check(head, (shared_signal([ratio] * 12) / (10 if dtype == torch.float16 else 1)).to(dtype))  # So that z fits.


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("dtype", "ratio"), [(torch.float32, 1e3), (torch.float32, 1e6), (torch.float64, 1e3)])
def test_only_lost_samples_are_redone_in_pieces(monkeypatch, redone, channels_last, masked, dtype, ratio):
    monkeypatch.setattr("soag_kernels.backends.cpu.moments.CHUNK_ELEMENTS", 2000)
    x, mask = in_layout(shared_signal([0, ratio, 0, 0, ratio]).to(dtype), channels_last), None
    if masked:
        mask = (torch.rand(5, 300) < 0.7) & (torch.arange(300) < 200)
        x.masked_fill_(~mask[:, None], float("nan"))
    layer = cancelling(FusedSoAG(16, 24, norm_layer=nn.LayerNorm, act_layer=nn.SiLU, dtype=dtype))
    with use_backend("cpu", "moments"):
        check(layer, x, mask)
    assert redone[0] == (dtype, [1, 4]) or ratio > 1e3  # Beyond that, the batch's covariance tells nothing.
    assert any(kind == torch.float64 for kind, _ in redone) == (ratio > 1e3 or dtype == torch.float64)


@over(MOMENTS, TYPES)
def test_a_mean_of_squares_is_not_negative_in_one_grey_photo_among_others(target, dtype):
    x, weight = torch.rand(40, 3, 12, 12), torch.randn(30, 3)
    x[7] = x[7, 0]
    weight[:8] -= weight[:8].mean(1, keepdim=True)
    x, weight = x.to(dtype), weight.to(dtype)
    with target.forced():
        assert (second_order_pool(x, weight, weight) >= 0).all()


@pytest.mark.parametrize("ratio", [1, 2, 3])
@pytest.mark.parametrize("batch", [4, 8])
@pytest.mark.parametrize("tied", [False, True])
def test_mild_cancellation_survives_a_batch_norm_over_samples_that_are_much_alike(ratio, batch, tied):
    head = cancelling(SecondOrderPool(16, 32, bias=False))
    if tied:
        head.proj_b.load_state_dict(head.proj_a.state_dict())
    with use_backend("cpu", "moments"):
        check(head, shared_signal([ratio] * batch, pixels=96 * 96).float())


@pytest.mark.parametrize("ratio", [4, 5.5, 7, 30, 1000])
@pytest.mark.parametrize("batch", [1, 9])
@pytest.mark.parametrize("second", [0, 1])
def test_the_weights_gradients_hold_where_biases_hide_the_loss_from_z(ratio, batch, second):
    head, x = cancelling(SecondOrderPool(16, 32, norm_layer=None)), shared_signal([ratio] * batch, pixels=4096)
    with torch.no_grad():
        head.proj_b.weight.mul_(second), head.proj_a.bias.fill_(ratio), head.proj_b.bias.fill_(ratio)
    # With a constant v and a centred x, this gradient is zero but for rounding, and so has no relative error.
    head.proj_a.weight.requires_grad_(bool(second))
    with use_backend("cpu", "moments"):
        check(head, (x - x.mean(2, keepdim=True)).float())


def test_a_sample_that_is_not_finite_never_takes_the_streamed_form(redone):
    x = sample((3, 4, 50))
    x[1, 2, 3] = float("inf")
    with use_backend("cpu", "moments"):
        z = SecondOrderPool(4, 8, norm_layer=None)(x)
    assert z.isfinite().sum(1).tolist() == [8, 0, 8]
    assert redone == [(torch.float32, [1])]


def test_the_registered_operators_redo_samples_too(redone):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    head, x = cancelling(SecondOrderPool(16, 24, norm_layer=None)), shared_signal([0, 1000, 0]).float()
    with use_backend("cpu", "moments"), Watching():
        assert explain(head, x).mode == "operators"
        check(head, x)
    assert redone == [(torch.float32, [1])] * 2


def test_a_covariance_that_overflows_is_redone():
    head = SecondOrderPool(4, 8, norm_layer=None, bias=False)
    for parameter in head.parameters():
        parameter.data *= 1e-15
    with use_backend("cpu", "moments"):
        check(head, 1e20 * sample((3, 4, 50)))


@over(MOMENTS[:1], TYPES)
@pytest.mark.parametrize("shape", [(1, 3, 400), (9, 16, 1024), (33, 64, 64), (2, 256, 49), (2, 700, 3000)], ids=str)
def test_ordinary_inputs_are_not_redone(redone, target, dtype, shape):
    head = SecondOrderPool(shape[1], 128, norm_layer=None, dtype=dtype)
    with target.forced(), torch.no_grad():
        for x in (torch.randn(shape), torch.randn(shape).relu(), sample(shape), torch.zeros(shape)):
            head(x.to(dtype))
    assert not redone
