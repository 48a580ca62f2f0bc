import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # For the workers, whose idle threads would spin.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton_interpreter")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_buffers():
    """Fills fresh tensors with NaN, so that an output that a kernel fails to write shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


class OwnSiLU(torch.nn.SiLU):
    """Not one of torch's own classes, so it has to be called."""


GATES = {
    "one node": {},
    "one node with a norm": {"norm_layer": torch.nn.LayerNorm},
    "gate as modules": {"act_layer": OwnSiLU},
}


@pytest.fixture(params=GATES)
def every_gate(request, monkeypatch):
    """Runs a test on each eager route of `dropin.small`: a stock gate joins the kernels' own autograd node."""
    monkeypatch.setattr("dropin.DEFAULTS", GATES[request.param])


@pytest.fixture(autouse=True)
def full_precision_convolutions(monkeypatch):
    """On a GPU, the streamed form uses TF32 where convolutions may, and by default they may."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def spoil_pool(monkeypatch):
    """Passes the weights that the kernels get through a function, to show that a check notices."""
    from soag_kernels.engine import autograd

    def spoil(change):
        def spoilt(x, plan, mask, weights, *rest):
            return forward(x, plan, mask, weights._replace(weight_a=change(weights.weight_a)), *rest)

        forward = autograd.layer_forward
        monkeypatch.setattr(autograd, "layer_forward", spoilt)

    return spoil
