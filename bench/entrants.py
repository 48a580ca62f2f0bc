"""Builds each rival of a case: the call to time, and the check that this very call gives the right result."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from soag_kernels.backend import Form, Weights
from torch import Tensor, nn
from torch.nn import functional as F

import soag_net
from soag_kernels import FusedSoAG, explain, routing, use_backend
from soag_kernels.measure import exact_results, problem, saved_bytes
from soag_kernels.reference import per_channel
from soag_kernels.testing import assert_accurate, errors, reference_of

from .routes import ROUTES, Job
from .suites import RIVALS, Case

Context = Callable[[], AbstractContextManager[object]]
Check = Callable[[Sequence[Tensor]], float]  # Raises if a job's outputs are wrong, or else gives their largest error.


@dataclass(frozen=True)
class Setting:
    """Where cases run. A rehearsal has tiny shapes and no Inductor, so its figures mean nothing."""

    device: torch.device
    rehearsal: bool = False
    interpreted: bool = False

    @property
    def half(self) -> torch.dtype:
        return torch.float16 if self.interpreted else torch.bfloat16  # The interpreter multiplies bf16 wrongly.

    @property
    def backend(self) -> routing.BackendName:
        return "triton" if self.interpreted or self.device.type == "cuda" else "cpu"

    def dtype(self, case: Case) -> torch.dtype:
        return torch.float32 if case.precision == "fp32" else self.half

    def kernels(self, form: Form | None = None) -> Context:
        return partial(use_backend, self.backend, form) if form or self.interpreted else nullcontext

    def autocast(self, case: Case) -> Context:
        on = partial(torch.autocast, self.device.type, self.half, cache_enabled=False)
        return on if case.precision == "autocast" else nullcontext

    def compile(self, model: nn.Module) -> Any:
        """With `fullgraph`, a graph break or Dynamo's recompile limit is an error, and not a quiet return to eager."""
        return torch.compile(model, fullgraph=True, dynamic=False, backend="eager" if self.rehearsal else "inductor")


@dataclass
class Entrant:
    job: Job
    check: Check | None = None  # None if the job is not the layer's, as for a copy.
    facts: dict[str, Any] = field(default_factory=dict)


Builder = Callable[[str], Entrant]


def checker(want: Mapping[str, Tensor], dtype: torch.dtype, plain: Job | None, rival: str) -> Check:
    """Our code is held to the accuracy contract. A rival need only compute the same function, so may use TF32."""
    if rival in RIVALS and dtype == torch.float32:
        dtype = torch.float16  # It has TF32's precision.

    def check(outputs: Sequence[Tensor]) -> float:
        got = dict(zip(want, outputs, strict=True))
        assert_accurate(got, want, dtype, (lambda: dict(zip(want, plain(), strict=True))) if plain else None)
        return max(errors(got, want).values())

    return check


def laid_out(case: Case, x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if case.channels_last else x.contiguous()


def operands(case: Case, setting: Setting) -> tuple[FusedSoAG, Tensor, Tensor]:
    layer, *tensors = problem(case.shape, case.width, setting.device)
    x, dy = (laid_out(case, tensor.to(setting.dtype(case))) for tensor in tensors)
    return layer.to(torch.float32 if case.precision == "autocast" else x.dtype), x, dy


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(1, channels // 16)
        self.gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * per_channel(self.gate(x.mean(tuple(range(2, x.dim())))), x)


def layer_job(case: Case, setting: Setting, model: Any, x: Tensor, dy: Tensor, route: Context = nullcontext) -> Job:
    """The output, and in training the gradients of `x` and of every parameter."""
    inputs = [x.detach().requires_grad_(case.training), *model.parameters()]
    autocast = setting.autocast(case)

    def train() -> Sequence[Tensor]:
        with autocast(), route():
            y = model(inputs[0])
        return y.detach(), *torch.autograd.grad(y, inputs, dy)

    def infer() -> Sequence[Tensor]:
        with torch.no_grad(), autocast(), route():
            return (model(inputs[0]),)

    return train if case.training else infer


def layer(case: Case, setting: Setting) -> Builder:
    fused, x, dy = operands(case, setting)
    reference, exact = reference_of(fused, None), exact_results(fused, x, dy)
    job = partial(layer_job, case, setting)

    def build(rival: str) -> Entrant:
        if rival == "se":
            return Entrant(job(SqueezeExcite(fused.channels).to(fused.fc1.weight), x, dy))
        model: Any = reference if rival in ("eager", "compiled") else fused
        tensors, want, facts = [x, dy], exact if case.training else {"y": exact["y"]}, dict[str, Any]()
        route = setting.kernels(rival if rival in ("moments", "streamed") else None)  # type: ignore[arg-type]
        if rival == "algebra":
            route = partial(use_backend, "reference", "moments")
        elif rival == "fp32":
            model, tensors = copy.deepcopy(fused).float(), [x.float(), dy.float()]
        elif rival in ("batch10", "pixels10"):
            # Ten copies have a known answer: the output and `dx` repeat, and the other gradients add up.
            axis = 0 if rival == "batch10" else 2
            tensors = [laid_out(case, torch.cat([tensor] * 10, axis)) for tensor in tensors]
            want = {
                name: torch.cat([value.float()] * 10, axis) if name in ("y", "dx") else 10 * value
                for name, value in want.items()
            }
        if rival in ("compiled", "algebra"):
            model = setting.compile(model)
        else:
            with torch.set_grad_enabled(case.training), setting.autocast(case)(), route():
                facts["saved_bytes"] = saved_bytes(model, tensors[0])
                if rival != "eager":
                    facts["backend"], facts["form"], _ = explain(model, tensors[0])
                    with use_backend(facts["backend"]):
                        facts["planned"] = explain(model, tensors[0]).form
        plain = job(reference, x, dy) if tensors[0] is x else None
        check = checker(want, tensors[0].dtype, plain, rival)
        return Entrant(job(model, tensors[0], tensors[1], route), check, facts)

    return build


def route(case: Case, setting: Setting) -> Builder:
    fused, x, dy = operands(case, setting)
    make = ROUTES[case.subject]
    exact = make(reference_of(fused), x.double(), dy.double())()
    want = {f"result {index}": value.detach() for index, value in enumerate(exact)}
    jobs = {"eager": make(reference_of(fused, None), x.clone(), dy), "fused": make(fused, x.clone(), dy)}
    return lambda rival: Entrant(jobs[rival], checker(want, x.dtype, jobs["eager"], rival))


def build_network(case: Case, attention: bool) -> nn.Module:
    """With `attention`, one fused layer follows each stage."""
    torch.manual_seed(0)
    if case.subject != "resnet50":
        return (
            soag_net.MODELS[f"soag_{case.subject}"](width=case.width) if attention else soag_net.MODELS[case.subject]()
        )
    import timm

    model: Any = timm.create_model("resnet50", zero_init_last=False)
    for stage in model.feature_info[1:] if attention else ():
        model.get_submodule(stage["module"]).append(FusedSoAG(stage["num_chs"], case.width))
    return model


def network(case: Case, setting: Setting) -> Builder:
    """A training step with SGD and momentum. The rate is zero: the work is the same, and so is each step's result."""
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    fused, base = (build_network(case, on).to(setting.device, memory_format=layout) for on in (True, False))  # type: ignore[call-overload]
    images = laid_out(case, torch.randn(case.shape, device=setting.device))
    labels = torch.randint(10, case.shape[:1], device=setting.device)
    autocast, kernels = setting.autocast(case), setting.kernels()

    @cache
    def reference_logits(dtype: torch.dtype) -> Sequence[Tensor]:
        with torch.no_grad(), autocast():
            return [reference_of(fused, dtype)(images.to(dtype))]

    def build(rival: str) -> Entrant:
        model = base if rival == "base" else reference_of(fused, None) if rival == "eager" else copy.deepcopy(fused)
        call = setting.compile(model) if rival == "fused_compiled" else model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, weight_decay=1e-4)

        def job() -> Sequence[Tensor]:
            with autocast(), kernels():
                logits = call(images)
                loss = F.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return (logits.detach(),)

        want = {"logits": reference_logits(torch.float64)[0]}
        check = checker(want, setting.dtype(case), partial(reference_logits, torch.float32), rival)
        facts = {"parameters": sum(parameter.numel() for parameter in model.parameters())}
        return Entrant(job, None if rival == "base" else check, facts)

    return build


def passes(case: Case, setting: Setting) -> Builder:
    """Each pass of the moments form over `x`, alone. They are checked together, as the layer."""
    whole = layer(case, setting)("moments")
    assert whole.check is not None
    error = whole.check(whole.job())
    del whole
    fused, x, dy = operands(case, setting)
    fused.requires_grad_(False)
    backend = routing.kernels(setting.backend)
    weights = Weights(fused.proj_a.weight, fused.proj_b.weight, fused.proj_a.bias, fused.proj_b.bias)
    gate, stats = torch.rand(x.shape[:2], device=x.device), backend.moments(x)
    dstats, _ = backend.contract_backward(
        stats, weights, torch.randn_like(backend.contract(stats, weights)), True, False
    )
    assert dstats is not None
    jobs: dict[str, Job] = {
        "copy": lambda: [x.clone()],
        "statistics": lambda: [backend.moments(x)],
        "scale": lambda: backend.scale(x, gate),
        "scale_backward": lambda: [backend.scale_backward(x, dy, gate)],
        "input_gradient": lambda: [backend.moments_backward(x, stats, dstats, dy, gate)],
    }
    return lambda rival: Entrant(jobs[rival], facts={} if rival == "copy" else {"error": error})


def machine(case: Case, setting: Setting) -> Builder:
    x = laid_out(case, torch.randn(case.shape, dtype=setting.dtype(case), device=setting.device))
    out, weight = torch.empty_like(x), x.new_empty(case.width, x.shape[1], 1, 1).normal_()
    rows = x.movedim(1, -1).flatten(0, 2)
    jobs: dict[str, Job] = {
        "copy": lambda: [out.copy_(x)],
        "mm": lambda: [rows @ weight.flatten(1).T],
        "conv": lambda: [F.conv2d(x, weight)],
    }
    return lambda rival: Entrant(jobs[rival])


KINDS = {kind.__name__: kind for kind in (layer, route, network, passes, machine)}
