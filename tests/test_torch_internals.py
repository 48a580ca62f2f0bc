"""Each private API of torch behaves as the library assumes, and only one file uses any."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from soag_kernels import torch_internals as internals


def test_no_other_file_uses_a_private_api():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\._(modules|parameters|buffers|\w+_hooks)\b")
    files = Path(internals.__file__).parent.rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] == ["torch_internals.py"]


def test_an_operators_arguments_have_their_names_and_defaults_in_order():
    defaults = list(internals.defaults_of(torch.ops.soag.pool_forward).items())
    assert defaults[0] == ("x", None)
    assert defaults[-4:] == [("build", 0), ("mask", None), ("channel_dim", 1), ("rounding", "none")]


def test_autocast_can_be_switched_off():
    with torch.autocast("cpu"):
        with internals.NoAutocast():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_dynamo_leaves_a_hidden_function_alone_and_calls_a_constant_one():
    hidden = internals.hide_from_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    constant = internals.constant_while_compiling(lambda: len(str(Path.cwd())))
    assert torch.compile(lambda x: x + hidden(), backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: x + constant(), backend="eager", fullgraph=True)(torch.zeros(())) == constant()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_only_tensors_in_memory_have_a_signature():
    x = torch.ones(2, 3)
    assert internals.signatures((x.T, None)) == (((3, 2), (1, 3), x.dtype, x.device), None)
    assert internals.is_in_memory(x)
    lazy = [torch._neg_view(x), torch._efficientzerotensor(2), x.to_sparse()]
    torch.vmap(lambda row: lazy.append((internals.is_in_memory(row), internals.signatures([row]))) or row)(x)
    assert lazy.pop() == (False, None)
    assert not any(map(internals.is_in_memory, lazy))
    assert not any(internals.signatures([each]) for each in [*lazy, torch.nested.nested_tensor([x]), x.numpy()])


def test_subclasses_with_operators_are_told_from_those_without():
    assert not internals.has_own_operators(type("Bare", (torch.Tensor,), {}))
    assert not internals.has_own_operators(type("Bare", (nn.Parameter,), {}))
    assert internals.has_own_operators(TwoTensor) and internals.has_own_operators(nn.UninitializedParameter)


def test_the_engine_says_which_gradients_it_wants():
    x, weight, wanted = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    y = x.sin() * weight.sin()
    nodes = [node for node, _ in y.grad_fn.next_functions]
    y.register_hook(lambda _: wanted.extend(map(internals.is_wanted, nodes)))
    torch.autograd.grad(y.sum(), x)
    assert wanted == [True, False]


def test_a_hint_leaves_a_size_free():
    graph = make_fx(lambda x: x * x.shape[0] + internals.hint(x.shape[0]), tracing_mode="symbolic")(torch.ones(5))
    assert graph(torch.ones(3)).tolist() == [3 + 5] * 3 and not graph.shape_env.guards


def state(x):
    return internals.is_undisturbed(), internals.is_watched(), internals.is_traced(x), internals.transform()


def test_each_kind_of_mode_is_told_apart():
    x, seen = torch.ones(2), []
    with torch.device("meta"):
        assert state(x) == (True, False, False, None) and len(internals.function_modes()) == 1
    with BaseTorchFunctionMode() as mode:
        assert state(x) == (False, False, False, None) and internals.function_modes() == [mode]
    with FlopCounterMode(display=False) as counter:
        assert state(x) == (False, True, False, None) and internals.flop_registries() == [counter.flop_registry]
        assert not internals.has_global_hooks()
    with FakeTensorMode():
        assert state(x) == (False, True, True, None) and internals.is_fake(torch.ones(2))
    with forward_ad.dual_level():
        assert state(x) == (False, False, False, "forward-mode differentiation")
    for wrap in (torch.vmap, make_fx, lambda function: make_fx(function, pre_dispatch=True)):
        wrap(lambda x: seen.append(state(x)) or x)(x)
    assert seen == [(False, False, False, "a torch.func transform"), *[(False, True, True, None)] * 2]


@pytest.fixture(autouse=True)
def exact_products_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("cudnn", [True, False])
@pytest.mark.parametrize("allowed", [True, False])
def test_convolutions_follow_cudnns_switch_or_else_the_products(cudnn, allowed):
    torch.set_float32_matmul_precision("highest" if allowed else "high")
    with torch.backends.cudnn.flags(enabled=cudnn, allow_tf32=allowed):
        assert internals.cuda_convolutions_round() == (allowed if cudnn else not allowed)
    assert internals.products_round(torch.device("cuda")) == (not allowed)


def test_the_cpus_switch_and_instructions_are_read():
    assert not internals.products_round(torch.device("cpu"))
    torch.set_float32_matmul_precision("medium")
    assert internals.products_round(torch.device("cpu"))
    assert not internals.cpu_has_bf16() or torch.backends.cpu.get_cpu_capability() == "AVX512"


@pytest.mark.parametrize("kind", internals.CALLS)
def test_each_of_torchs_classes_is_stock_until_it_is_hooked(kind):
    sizes = {nn.Conv2d: (2, 2, 1), nn.Linear: (2, 2), nn.ReLU: (), nn.SiLU: ()}.get(kind, (2,))
    parent = nn.Sequential(kind(*sizes))
    ((child, tensors),) = internals.stock_children(parent, ("0",))
    assert child is parent[0] and {key for key, value in tensors.items() if value is not None} == set(
        child.state_dict()
    )
    for register in (
        child.register_forward_hook,
        child.register_full_backward_pre_hook,
        nn.modules.module.register_module_forward_pre_hook,
    ):
        with register(lambda *_: None):
            assert internals.stock_children(parent, ("0",)) == [(None, {})]


def test_a_movable_module_lets_a_3d_layout_pass_and_still_casts():
    module = internals.MovableModule()
    module.conv = nn.Conv2d(3, 5, 1)
    weight, before = module.conv.weight, module.conv.weight.detach().double()
    weight.grad = torch.ones_like(weight)
    module.to(torch.float64, memory_format=torch.channels_last_3d)
    assert module.conv.weight is weight and torch.equal(weight, before) and weight.grad.dtype == torch.float64
