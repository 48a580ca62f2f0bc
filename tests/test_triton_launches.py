"""How many kernels a step launches, on what grids, and with how much Python. The launches are recorded, not run."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from dropin import layouts
from routes import DEVICE, FORMS, in_layout
from torch import nn

triton = pytest.importorskip("triton")

from triton_offline import SIZES, Case, steps  # noqa: E402

import soag_kernels  # noqa: E402
from soag_kernels import FusedSoAG, use_backend  # noqa: E402
from soag_kernels.backends.triton import launch  # noqa: E402
from soag_kernels.engine import passes, route  # noqa: E402

H100 = 132
STAGES = [(16, 32), (32, 16), (64, 8)]
types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
stages = pytest.mark.parametrize(("channels", "side"), STAGES)
forms = pytest.mark.parametrize("form", FORMS)


class Launches:
    """`dispatched` gets each launch that goes through Triton, and `started` each, with its arguments by name."""

    def __init__(self):
        self.dispatched, self.started = [], []

    def dispatch(self, planned, arguments):
        def start(*values, stream=None):
            self.started.append((planned, dict(zip(planned.kernel.arg_names, values, strict=True))))

        self.dispatched.append(planned)
        start(*arguments)
        return start


@pytest.fixture
def launches(monkeypatch):
    found = Launches()
    monkeypatch.setattr(launch, "dispatch", found.dispatch)
    monkeypatch.setattr(launch, "multiprocessors", lambda device: H100)
    monkeypatch.setattr(route, "plans", {})
    passes.planned.cache_clear()
    yield found
    passes.planned.cache_clear()  # These plans remember launches that run nothing.


def training_step(channels, side, form, dtype=torch.bfloat16, channels_last=True, masked=False):
    layer = FusedSoAG(channels, norm_layer=nn.BatchNorm1d, device=DEVICE)
    x = in_layout(torch.empty(128, channels, side, side, dtype=dtype, device=DEVICE), channels_last).requires_grad_()
    mask, dy = torch.ones(128, side, side, dtype=torch.bool, device=DEVICE) if masked else None, x.detach()
    autocast = torch.autocast(DEVICE, torch.bfloat16 if dtype == torch.float32 else dtype, dtype != torch.float32)

    def step():
        with autocast:
            y = layer(x, mask)
        torch.autograd.grad(y, [x, *layer.parameters()], dy)

    with use_backend("triton", form):
        step()
        yield step


@layouts
@types
@forms
@stages
@pytest.mark.parametrize("masked", [False, True], ids=["whole", "masked"])
def test_a_step_is_eight_launches_and_none_is_torchs(launches, channels, side, form, dtype, channels_last, masked):
    for step in training_step(channels, side, form, dtype, channels_last, masked):
        launches.started.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
    operators = {event.name for event in profile.events() if event.name.startswith("aten::")}
    assert "aten::empty_like" in operators
    assert not [name for name in operators if "empty" not in name and name != "aten::detach"]
    assert len(launches.started) == 8


@forms
@stages
def test_a_step_is_at_most_fifty_python_calls_and_twenty_of_the_backends(launches, channels, side, form):
    package, calls = Path(soag_kernels.__file__).parent, []

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(package)):
            calls.append(frame.f_code)

    for step in training_step(channels, side, form):
        with torch.autograd.set_multithreading_enabled(False):  # A GPU's backward pass has a thread of its own.
            sys.setprofile(count)
            try:
                step()
            finally:
                sys.setprofile(None)
    ours = [code for code in calls if Path(code.co_filename).parent == package / "backends" / "triton"]
    assert {"layer", "layer_backward"} <= {code.co_name for code in ours}
    assert len(ours) <= 20
    assert len(calls) <= 50, [code.co_name for code in calls]


@forms
@pytest.mark.parametrize("case", [Case(3, torch.float16, True, 9, 5, 2), Case(70, torch.float32, False, 4000, 40, 2)])
def test_a_replay_passes_the_addresses_and_scalars_that_the_dispatcher_got(launches, form, case):
    (step,) = steps(case._replace(masked=True, forms=(form,)))
    step(), step()
    first, second = launches.started[: len(launches.dispatched)], launches.started[len(launches.dispatched) :]
    for (planned, given), again in zip(first, second, strict=True):
        addresses = {name: each.data_ptr() for name, each in given.items() if isinstance(each, torch.Tensor)}
        assert again == (planned, given | addresses)


@pytest.mark.parametrize(
    ("knobs", "name", "value"),
    [
        (triton.knobs.runtime, "debug", True),
        (triton.knobs.compilation, "instrumentation_mode", "consan"),
        (triton.knobs.runtime, "add_stages_inspection_hook", print),
    ],
    ids=["debug", "instrumentation", "stages"],
)
def test_a_change_in_tritons_settings_reaches_its_dispatcher(launches, monkeypatch, knobs, name, value):
    (step,) = steps(Case(16, torch.bfloat16, True, forms=("moments",)))
    step(), step()
    assert len(launches.dispatched) == 8
    monkeypatch.setattr(knobs, name, value)
    step()
    assert len(launches.dispatched) == 16


def test_an_unaligned_input_does_not_replay_the_aligned_kernels(launches):
    layer, memory = FusedSoAG(4, 8, device=DEVICE), torch.empty(2 * 4 * 9 + 4, device=DEVICE)
    counts = []
    with use_backend("triton", "moments"), torch.no_grad():
        for offset in (0, 4, 1):
            layer(memory[offset : offset + 72].view(2, 4, 9))
            counts.append(len(launches.dispatched))
    assert counts == [3, 3, 6]


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("batch", "channels", "side"), [*[(128, *stage) for stage in STAGES], (1, 16, 256), (1, 64, 256), (1, 256, 128)]
)
def test_every_pass_over_x_fills_the_card(launches, batch, channels, side, dtype, channels_last):
    # Meta tensors have no values, so this also shows that no pass waits to read one.
    for step in steps(Case(channels, dtype, channels_last, side * side, batch=batch, norm="layer", masked=True)):
        step()
    over_x = [planned.programs for planned, given in launches.started if given.get("x_ptr") is not None]
    assert len(over_x) == 9 + (channels > 64)  # As many as without a mask.
    assert min(over_x) >= (128 if batch == 128 else H100)


@pytest.mark.parametrize(
    "case",
    [
        Case(2048, torch.float16, True, pixels=1, batch=4096, norm=None, forms=("streamed",)),
        Case(1024, torch.float32, False, pixels=4096, width=2048, batch=1, norm=None, forms=("moments",)),
        Case(16, torch.float16, False, pixels=4096 * 4096, batch=1, norm="layer", masked=True),
    ],
    ids=["pixels=1", "width=2048", "one large image"],
)
def test_no_workspace_dwarfs_the_input(launches, case):
    for step in steps(case):
        step()
    tensors = [each for _, given in launches.started for each in given.values() if isinstance(each, torch.Tensor)]
    size = case.batch * case.channels * case.pixels * case.dtype.itemsize
    assert max(tensor.untyped_storage().nbytes() for tensor in tensors) <= 16 * size


def test_fifty_image_sizes_and_a_short_batch_need_a_handful_of_kernels(launches):
    """The variants are told apart by Triton's own specialisation of the arguments."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    for case in SIZES:
        for step in steps(case):
            step()
    binders, variants, compiler = {}, set(), make_backend(GPUTarget("cuda", 90, 32))
    for planned, given in launches.started:
        if (kernel := planned.kernel) not in binders:
            jitted = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
            binders[kernel] = create_function_from_signature(jitted.signature, jitted.params, compiler)
        variants.add((kernel, planned.tile, str(binders[kernel](**given)[1])))
    assert max(Counter(kernel for kernel, *_ in variants).values()) <= 6
