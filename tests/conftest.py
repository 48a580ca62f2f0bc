import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from soag_kernels.passes import pool_forward

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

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


GATES = {
    "one node": {"act_layer": torch.nn.ReLU},
    "one node after a norm": {"act_layer": torch.nn.ReLU, "norm_layer": torch.nn.LayerNorm},
    "gate as modules": {"act_layer": torch.nn.SiLU},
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
    """Passes the kernels' `z` through a function, to show that a check notices."""

    def spoil(change):
        def spoilt(*arguments):
            z, saved = pool_forward(*arguments)
            return change(z), saved

        monkeypatch.setattr("soag_kernels.passes.pool_forward", spoilt)

    return spoil
