"""A GPU on which Triton imports but cannot build. Triton's own tools run, for a card that is only described."""

import pytest

pytest.importorskip("triton")

from triton_offline import without_interpreter

SCRIPT = """
import contextlib, os, tempfile, warnings
from unittest import mock
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from soag_kernels import torch_internals
from soag_kernels.backends.triton import launch
from soag_kernels.engine import passes, route
from soag_kernels.operands import Weights
from triton_offline import pretend_to_have

class NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, *_):
        raise SystemExit(f"the trial ran {operator}")

def routes(case):
    launch.build_failure.cache_clear(), passes.refusal.cache_clear(), launch._trial_kernel.device_caches.clear()
    torch_internals.tf32_devices.clear()
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(None):
        warnings.simplefilter("always")
        with NoOperators():
            passes.refusal("triton", inputs[0].device, inputs[0].dtype)
        found = [route.resolve(x, None, 1, weights, None, None) for x in inputs]
    print(case, *{each.backend for each in found}, len(caught), found[-1].reason, sep="|")

with FakeTensorMode():
    inputs = [torch.empty(2, 4, 9, dtype=dtype, device="cuda:0") for dtype in (torch.float32, torch.float16)]
    weights = Weights(*[torch.empty(8, 4, device="cuda:0")] * 2, None, None)
routes("no card")

card = dict(is_available=lambda: True, device_count=lambda: 1, get_device_capability=lambda _: (9, 0))
with mock.patch.multiple(torch.cuda, device=contextlib.nullcontext, **card):
    # Triton compiles its driver's C on first use. An empty file stands in for the CUDA library that it links to.
    with tempfile.TemporaryDirectory() as folder:
        open(f"{folder}/libcuda.so.1", "w").close()
        with mock.patch.dict(os.environ, PATH=folder, TRITON_CACHE_DIR=folder, TRITON_LIBCUDA_PATH=folder):
            os.environ.pop("CC", None)
            routes("no compiler")
    with mock.patch.object(torch.cuda, "get_device_capability", lambda _: (7, 5)):
        routes("too old")
    for case, arch in (("too new", 130), ("working", 90)):
        launches = pretend_to_have(arch)
        routes(case)
        assert not launches
"""


def test_only_a_card_that_triton_cannot_build_for_falls_back_and_it_warns_once():
    lines = without_interpreter("-c", SCRIPT, CUDA_VISIBLE_DEVICES="")
    outcomes = {case: rest for case, *rest in (line.split("|", 3) for line in lines)}
    assert outcomes["no card"][:2] == outcomes["working"][:2] == ["triton", "0"]
    assert outcomes["no compiler"][:2] == outcomes["too new"][:2] == ["aten", "1"]
    assert outcomes["too old"][:2] == ["aten", "0"] and "8.0" in outcomes["too old"][2]
    assert "C compiler" in outcomes["no compiler"][2]
    assert "ptxas" in outcomes["too new"][2].lower()
