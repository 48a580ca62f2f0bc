"""Every private API of torch that the library leans on. tests/test_torch_internals.py holds each to what we assume."""

from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.modules import module as hooks
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode

Function = TypeVar("Function", bound=Callable[..., Any])
Signature = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]

ORDINARY = (Tensor, nn.Parameter)
TRACED = (FakeTensor, FunctionalTensor)
GLOBAL_HOOKS = (
    hooks._global_forward_pre_hooks,
    hooks._global_forward_hooks,
    hooks._global_backward_pre_hooks,
    hooks._global_backward_hooks,
)

tf32_devices: dict[int, bool] = {}

NoAutocast = torch._C._DisableAutocast  # A tenth of the cost of `torch.autocast(enabled=False)`.
hide_from_dynamo = torch._disable_dynamo  # Unlike `torch.compiler.disable`, it imports Dynamo only on first use.
_has_storage, _is_dynamo_compiling = torch._C._has_storage, torch.compiler.is_dynamo_compiling


def constant_while_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def defaults_of(operator: Any) -> dict[str, Any]:
    """A registered operator's arguments in order, each with its default or None."""
    return {argument.name: argument.default_value for argument in operator.default._schema.arguments}


# Tensors


def signatures(tensors: Iterable[Any]) -> tuple[Signature | None, ...] | None:
    """Each tensor's shape, strides, type and device, or None if any is not an ordinary tensor with values in memory."""
    found: list[Signature | None] = []
    for each in tensors:
        if each is None:
            found.append(None)
        elif type(each) in ORDINARY and _has_storage(each) and not (each.is_neg() or each._is_zerotensor()):
            if each.is_nested:
                return None
            found.append((each.shape, each.stride(), each.dtype, each.device))
        else:
            return None
    return tuple(found)


def is_in_memory(tensor: Tensor) -> bool:
    """False for a batched or wrapped tensor, and for a lazily negated or lazily zero one."""
    return type(tensor) in TRACED or (_has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor()))


def has_own_operators(kind: type[Tensor]) -> bool:
    """Whether a subclass overrides either operator hook."""
    function: Any = kind.__torch_function__
    inherited = getattr(function, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    disabled = function is torch._C._disabled_torch_function_impl
    return not (inherited or disabled) or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_wanted(node: torch.autograd.graph.Node | None) -> bool:
    """Whether this backward pass uses a gradient. A gradient penalty's first pass asks for none of the weights'."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # It will not answer for a leaf that `torch.autograd.grad` was asked for.
        return True


def hint(size: int | torch.SymInt) -> int:
    """A size to plan with. Reading a symbolic size's example value leaves it free to vary."""
    if isinstance(size, int) and not torch.compiler.is_dynamo_compiling():  # Dynamo shows a symbolic size as an int.
        return size
    from torch.fx.experimental import symbolic_shapes  # Imports SymPy, which is slow.

    name = "optimization_hint" if hasattr(symbolic_shapes, "optimization_hint") else "size_hint"  # As in torch 2.11.
    return getattr(symbolic_shapes, name)(size, 64)


# Modes and transforms


def is_undisturbed() -> bool:
    """Whether operators run as they are called: no compiler, recorder, transform or mode but `torch.device`."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or is_in_torch_dispatch_mode()  # Also knows pre-dispatch modes, but another thread can clear it.
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()  # type: ignore[attr-defined]
        or (torch._C._len_torch_function_stack() and any(type(mode) is not DeviceContext for mode in function_modes()))
    )


def function_modes() -> list[object]:
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def transform() -> str | None:
    """The active transform, which no kernel has a rule for."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    return "forward-mode differentiation" if forward_ad._current_level >= 0 else None


def is_in_backward() -> bool:
    """Whether autograd is running a backward pass, as when checkpointing repeats a forward one."""
    return not torch.compiler.is_dynamo_compiling() and torch._C._current_graph_task_id() != -1


def is_watched() -> bool:
    """Whether a dispatch mode is active, which would not see a kernel that was called directly."""
    return torch._C._len_torch_dispatch_stack() > 0 or is_in_torch_dispatch_mode()


def is_traced(x: Tensor) -> bool:
    """Whether a graph is being made, or only shapes are being followed."""
    if torch.compiler.is_dynamo_compiling() or type(x) in TRACED:
        return True
    keys = torch._C._TorchDispatchModeKey
    return (
        any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
        or torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
    )


def flop_registries() -> list[dict[Any, Any]]:
    """The formulas of each active `FlopCounterMode`."""
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    return [counter.flop_registry for counter in counters if counter and hasattr(counter, "flop_registry")]


# Devices and their precision switches


@constant_while_compiling
def cuda_convolutions_round() -> bool:
    """Whether fp32 convolutions may use TF32. Without cuDNN they are matrix products, and follow that switch."""
    operation = "conv" if torch._C._get_cudnn_enabled() else "matmul"
    return torch._C._get_fp32_precision_getter("cuda", operation) == "tf32"  # type: ignore[attr-defined]


def products_round(device: torch.device) -> bool:
    """Whether fp32 matrix products may use TF32 or bf16."""
    library = "cuda" if device.type == "cuda" else "mkldnn"
    return torch._C._get_fp32_precision_getter(library, "matmul") not in ("none", "ieee")  # type: ignore[attr-defined]


@constant_while_compiling
def has_fp64(device: torch.device) -> bool:
    """MPS lacks it, as do some of Intel's GPUs. A device that we do not know is taken to lack it."""
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp64
    return device.type in ("cpu", "cuda", "meta")


def has_gpu(index: int) -> bool:
    """A graph may be traced with fake CUDA tensors, for a GPU that this machine lacks."""
    return torch.cuda.is_available() and index < torch.cuda.device_count()


@constant_while_compiling
def has_tf32(index: int) -> bool:
    """Whether a GPU is NVIDIA's, of compute capability 8.0 or later. An absent one is taken to be."""
    if index not in tf32_devices:
        old = torch.version.hip or (has_gpu(index) and torch.cuda.get_device_capability(index) < (8, 0))
        tf32_devices[index] = not old
    return tf32_devices[index]


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


# Modules


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_compiled(module: nn.Module) -> bool:
    """Whether TorchScript or `torch.compile` holds a graph of it, which a change to the module may not reach."""
    wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return wrapped or isinstance(module, torch.jit.ScriptModule)


def has_global_hooks() -> bool:
    """Leaves out the hooks by which `FlopCounterMode` tracks modules, so that it counts what really runs."""
    return any(
        getattr(hook, "__module__", None) != "torch.utils.module_tracker"
        for registered in GLOBAL_HOOKS
        for hook in registered.values()
    )


# What a call of each class runs, and the module that defines it: None for a compiled function.
CALLS: dict[type, tuple[tuple[Any, str, Any], ...]] = {
    nn.Conv2d: (
        (nn.Conv2d, "forward", nn.modules.conv),
        (nn.Conv2d, "_conv_forward", nn.modules.conv),
        (F, "conv2d", None),
    ),
    nn.Linear: ((nn.Linear, "forward", nn.modules.linear), (F, "linear", None)),
    nn.Identity: ((nn.Identity, "forward", nn.modules.linear),),
    nn.ReLU: ((nn.ReLU, "forward", nn.modules.activation), (F, "relu", F)),
    nn.SiLU: ((nn.SiLU, "forward", nn.modules.activation), (F, "silu", F)),
    nn.LayerNorm: ((nn.LayerNorm, "forward", nn.modules.normalization), (F, "layer_norm", F)),
    nn.BatchNorm1d: ((nn.BatchNorm1d, "forward", nn.modules.batchnorm), (F, "batch_norm", F)),
}
genuine: dict[tuple[type, str], object] = {}  # The functions that `is_torchs` has let through.


@constant_while_compiling
def is_torchs(function: Any, kind: type, index: int) -> bool:
    """Whether a function is torch's own, by where it was defined. `functools.wraps` does not copy that."""
    _, name, home = CALLS[kind][index]
    if type(function) is not (FunctionType if home else BuiltinFunctionType) or function.__name__ != name:
        return False
    if home and getattr(function, "__globals__", None) is not vars(home):
        return False
    genuine[kind, name] = function
    return True


def stock_children(parent: nn.Module, names: tuple[str, ...]) -> list[tuple[Any, dict[str, Any]]]:
    """Each child with its tensors by name, or None if its call would run anything but torch's code for its class.

    `nn.Module`'s own attribute lookup is a tenth of a small layer's time.
    """
    hooked, compiling = any(GLOBAL_HOOKS) and has_global_hooks(), _is_dynamo_compiling()
    found: list[tuple[Any, dict[str, Any]]] = []
    for name in names:
        child: Any = None if hooked or name in parent.__dict__ else parent._modules.get(name)
        kind = type(child)
        stock = kind in CALLS and not (
            child._forward_hooks
            or child._forward_pre_hooks
            or child._backward_hooks
            or child._backward_pre_hooks
            or "forward" in child.__dict__
            or "_conv_forward" in child.__dict__
        )
        for index, (owner, attribute, _) in enumerate(CALLS[kind] if stock else ()):
            function = getattr(owner, attribute)
            if (compiling or function is not genuine.get((kind, attribute))) and not is_torchs(function, kind, index):
                stock = False
        tensors = {**child._parameters, **child._buffers} if stock else {}
        for key in ("weight", "bias") if stock else ():  # FSDP and hypernetworks set plain attributes.
            if key in child.__dict__:
                tensors[key] = child.__dict__[key]
        found.append((child if stock else None, tensors))
    return found


class MovableModule(nn.Module):
    """A module whose 1×1 `Conv2d`s do not stop `model.to(memory_format=torch.channels_last_3d)`."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def at_any_rank(tensor: Tensor) -> Tensor:
            try:
                return fn(tensor)
            except RuntimeError as error:
                if tensor.dim() != 4 or "rank 5" not in str(error):
                    raise
                return fn(tensor.unsqueeze(-1)).squeeze(-1).detach()

        return super()._apply(at_any_rank, recurse)
