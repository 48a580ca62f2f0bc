"""How many kernels a step launches, and on what grids. The launches are recorded, not run."""

import pytest
import torch
from dropin import layouts
from routes import DEVICE, FORMS, in_layout
from torch.utils._python_dispatch import TorchDispatchMode

pytest.importorskip("triton")

from soag_kernels.triton_backend import contract_kernels, moments_kernels, scale_kernels, stream_kernels, tiles
from triton_offline import Case, run_passes

from soag_kernels import FusedSoAG, routing, use_backend

H100 = 132
STAGES = [(16, 32), (32, 16), (64, 8)]
types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def launches(monkeypatch):
    """Each Triton launch's kernel, programs and tensors."""
    found = []

    def record(kernel, programs, tile, tensors, *scalars):
        found.append((kernel.fn.__name__, programs, [tensor for tensor in tensors if tensor is not None]))

    for module in (contract_kernels, moments_kernels, scale_kernels, stream_kernels):
        monkeypatch.setattr(module, "launch", record)
    monkeypatch.setattr(tiles, "multiprocessors", lambda device: H100)
    return found


class TorchLaunches(TorchDispatchMode):
    """Lists the operators that would start a kernel: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))


@layouts
@types
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("channels", "side"), STAGES)
def test_a_step_takes_at_most_nine_launches(launches, monkeypatch, channels, side, form, dtype, channels_last):
    monkeypatch.setattr(routing, "intercepted", lambda x: False)  # Watch the eager route.
    layer = FusedSoAG(channels, device=DEVICE)
    x = in_layout(torch.zeros(128, channels, side, side, dtype=dtype, device=DEVICE), channels_last).requires_grad_()
    z, dlogits = torch.zeros(128, 512, device=DEVICE, requires_grad=True), torch.zeros(128, channels, device=DEVICE)

    with TorchLaunches() as gate:
        logits = layer.fc2(layer.act(layer.fc1(z)))
        torch.autograd.grad(logits, [z, *layer.fc1.parameters(), *layer.fc2.parameters()], dlogits)
    with TorchLaunches() as step:
        with use_backend("triton", form), torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
            y = layer(x)
        torch.autograd.grad(y, [x, *layer.parameters()], x.detach())

    for name in gate.names:
        step.names.remove(name)
    ours = [name for name, _, _ in launches]
    assert 6 <= len(ours) <= 9 - len(step.names), ours + step.names


@layouts
@types
@pytest.mark.parametrize(
    ("batch", "channels", "side"),
    [*[(128, *stage) for stage in STAGES], (1, 16, 256), (1, 64, 256), (1, 256, 128)],
)
def test_every_pass_over_x_fills_the_card(launches, batch, channels, side, dtype, channels_last):
    # Meta tensors have no values, so this also shows that no launcher waits to read one.
    run_passes(Case(channels, dtype, channels_last, side * side, batch=batch))
    over_x = [(name, programs) for name, programs, tensors in launches if tensors[0].dim() == 4]
    assert len(over_x) >= 7
    assert not [launch for launch in over_x if launch[1] < H100]


@pytest.mark.parametrize(
    "case",
    [
        Case(2048, torch.float16, True, pixels=1, batch=4096, forms=("streamed", "scale")),
        Case(1024, torch.float32, False, pixels=4096, width=2048, batch=1, forms=("moments",)),
        Case(16, torch.float16, False, pixels=4096 * 4096, batch=1),
    ],
    ids=["pixels=1", "width=2048", "one large image"],
)
def test_no_buffer_dwarfs_the_input(launches, case):
    run_passes(case)
    size = case.batch * case.channels * case.pixels * case.dtype.itemsize
    assert max(tensor.nbytes for _, _, tensors in launches for tensor in tensors) <= 16 * size
