"""Builds each rival of a case: the call to time, and the check that this very call gives the right result."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import timm
import torch
from timm.layers import SEModule
from torch import Tensor, nn
from torch.nn import functional as F

import soag_net
from soag_kernels import FusedSoAG, SecondOrderPool, SoAG, children, explain, fuse, insert, use_backend
from soag_kernels.engine import route
from soag_kernels.measure import exact_results, problem, saved_bytes
from soag_kernels.operands import laid_out
from soag_kernels.testing import assert_accurate, errors

from .rivals import Algebra, PlainHead, plain
from .suites import COMPILED, FORMS, PLAIN, Case

Job = Callable[[], Sequence[Tensor]]
Check = Callable[[Sequence[Tensor]], float]  # Raises if a job's outputs are wrong, or else gives their largest error.


class Setting(NamedTuple):
    """Where cases run. A rehearsal has tiny shapes and no Inductor, so its figures mean nothing."""

    device: torch.device
    rehearsal: bool = False
    interpreted: bool = False

    def dtype(self, case: Case) -> torch.dtype:
        half = torch.float16 if self.interpreted else torch.bfloat16  # The interpreter multiplies bf16 wrongly.
        return torch.float32 if case.precision == "fp32" else half

    def context(self, case: Case, rival: str) -> ExitStack:
        """Enters what a rival's forward call runs under, and nothing needless: small cases would show its cost."""
        stack = ExitStack()
        if not case.training:
            stack.enter_context(torch.no_grad())
        if case.precision == "autocast":
            stack.enter_context(torch.autocast(self.device.type, self.dtype(case), cache_enabled=False))
        name = "aten" if rival == "aten" else "triton" if self.interpreted or self.device.type == "cuda" else "cpu"
        if rival in (*FORMS, "aten") or self.interpreted:
            stack.enter_context(use_backend(name, rival if rival in FORMS else None))  # type: ignore[arg-type]
        return stack

    def compile(self, model: nn.Module) -> Any:
        """With `fullgraph`, a graph break or Dynamo's recompile limit is an error, and not a quiet return to eager."""
        return torch.compile(model, fullgraph=True, dynamic=False, backend="eager" if self.rehearsal else "inductor")


class Entrant(NamedTuple):
    job: Job
    check: Check | None = None  # None if the job is not the layer's, as for a copy or SE.
    facts: Callable[[], Mapping[str, Any]] = dict  # Asked after the first call, which must find every cache cold.


Builder = Callable[[str], Entrant]


def checker(want: Mapping[str, Tensor], dtype: torch.dtype, eager: Job | None = None, rival: str = "") -> Check:
    """Our code is held to the accuracy contract. A rival need only compute the same function, so may use TF32."""
    if rival in (*PLAIN, "algebra") and dtype == torch.float32:
        dtype = torch.float16  # It has TF32's precision.

    def check(outputs: Sequence[Tensor]) -> float:
        got = dict(zip(want, outputs, strict=True))
        assert_accurate(got, want, dtype, (lambda: dict(zip(want, eager(), strict=True))) if eager else None)
        return max(errors(got, want).values())

    return check


def operands(case: Case, setting: Setting) -> tuple[Any, Tensor, Tensor, Tensor | None]:
    """A seeded fused layer or head, `x`, `dy`, and any mask: up to half of a sample's last axis is padding."""
    torch.manual_seed(0)
    sizes = list(case.shape)
    channels, mask = sizes.pop(case.channel_dim), None
    options: dict[str, Any] = {"channel_dim": case.channel_dim, "device": setting.device}
    if case.kind != "head":
        options["norm_layer"] = nn.BatchNorm1d if case.batch_norm else None
        options["act_layer"] = nn.GELU if case.gelu else nn.ReLU
    model = (SecondOrderPool if case.kind == "head" else SoAG)(channels, case.width, **options)
    x, dy = (tensor.to(setting.dtype(case)) for tensor in problem(model, case.shape))
    if case.channels_last:
        x, dy = laid_out(x, 1, True), laid_out(dy, 1, True)
    if case.masked:
        lengths = torch.linspace(sizes[-1] / 2, sizes[-1], len(x)).view(-1, *[1] * (len(sizes) - 1))
        mask = (torch.arange(sizes[-1]) < lengths).expand(sizes).contiguous().to(x.device)
    return fuse(model).to(torch.float32 if case.precision == "autocast" else x.dtype), x, dy, mask


def layer(case: Case, setting: Setting) -> Builder:
    """The output, and in training the gradients of `x` and of every parameter."""
    fused, x, dy, mask = operands(case, setting)
    reference, exact = plain(fused), cache(lambda: exact_results(plain(fused, torch.float64), x, dy, mask))

    def job(rival: str, model: Any) -> Job:
        inputs = [x.detach().requires_grad_(case.training), *model.parameters()]
        arguments = inputs[:1] if mask is None else [inputs[0], mask]

        def call() -> Sequence[Tensor]:
            with setting.context(case, rival):
                y = model(*arguments)
            return (y.detach(), *torch.autograd.grad(y, inputs, dy)) if case.training else (y,)

        return call

    def facts(rival: str, model: Any) -> dict[str, Any]:
        with setting.context(case, rival):
            found, kept = explain(model, x, mask), {"saved_bytes": saved_bytes(model, x, mask)}
            with use_backend(found.backend):
                taken = {"backend": found.backend, "form": found.form, "planned": explain(model, x, mask).form}
        return kept if rival == "eager" else kept | taken

    def build(rival: str) -> Entrant:
        if rival in ("unmasked", "relu"):
            return layer(replace(case, masked=False, gelu=False), setting)("fused")
        if rival == "se":
            return Entrant(job(rival, SEModule(fused.channels).to(fused.proj_a.weight)))
        model = plain(fused) if rival in (*PLAIN, "algebra") else fused
        if rival == "algebra":
            model.__class__ = Algebra
        want = exact() if case.training else {"y": exact()["y"]}
        check = checker(want, x.dtype, job("eager", reference), rival)
        if rival in COMPILED:
            return Entrant(job(rival, setting.compile(model)), check)
        return Entrant(job(rival, model), check, partial(facts, rival, model))

    return build


def passes(case: Case, setting: Setting) -> Builder:
    """Each pass of the moments form over `x`, alone, beside a copy."""
    fused, x, dy, _ = operands(case, setting)
    weights, gate = children.read(fused.requires_grad_(False), True)
    with setting.context(case, "moments"):
        planned: Any = route.choose(x, None, 1, weights, gate).passes
    factor, dz = torch.rand(x.shape[:2], device=x.device), torch.randn(len(x), case.width, device=x.device)
    head = PlainHead(fused.channels, case.width, norm_layer=None, device=x.device, dtype=torch.float64)
    head.load_state_dict(fused.state_dict(), strict=False)
    # The pool is a mean, so `dz` is made as large as a sum would be. Else `dy` would hide its share of `dx`.
    exact, wide = exact_results(head, x, dz.mul_(x[0, 0].numel())), factor.double()[:, :, None, None]
    saved = planned.pool(x, None, weights, True)[1]
    jobs: dict[str, tuple[Job, Tensor]] = {
        "copy": (lambda: [x.clone()], x),
        "pool": (lambda: planned.pool(x, None, weights, True)[:1], exact["y"]),
        "scale": (lambda: [planned.scale(x, None, factor)], x * wide),
        "scale_backward": (lambda: [planned.scale_backward(x, None, dy)], (x.double() * dy).sum((2, 3))),
        "pool_backward": (
            lambda: planned.pool_backward(x, None, weights, saved, dz, True, False, dy, factor)[:1],
            exact["dx"] + dy * wide,
        ),
    }
    return lambda rival: Entrant(jobs[rival][0], checker({rival: jobs[rival][1]}, x.dtype))


def build_networks(case: Case) -> tuple[nn.Module, nn.Module]:
    """Without attention, and with a fused layer after each stage."""
    torch.manual_seed(0)
    name, _, extra = case.subject.partition(" with ")
    if extra != "insert":
        head = {"head": "second-order"} if extra else {}
        return soag_net.MODELS[name](), soag_net.MODELS[f"soag_{name}"](width=case.width, **head)
    base = timm.create_model(name, zero_init_last=False)
    fused = insert(copy.deepcopy(base), torch.randn(case.shape))
    for module in fused.modules():
        if isinstance(module, FusedSoAG):
            module.fc2.reset_parameters()  # As the identity that it starts as, it would pass any check.
    return base, fused


def network(case: Case, setting: Setting) -> Builder:
    """A training step with SGD and momentum. The rate is zero: the work is the same, and so is each step's result."""
    layout: Any = {"memory_format": torch.channels_last if case.channels_last else torch.contiguous_format}
    base, fused = (model.to(setting.device, **layout) for model in build_networks(case))
    images = torch.randn(case.shape, device=setting.device).contiguous(**layout)
    labels = torch.randint(10, case.shape[:1], device=setting.device)

    @cache
    def reference_logits(dtype: torch.dtype) -> Sequence[Tensor]:
        with torch.no_grad(), setting.context(case, "eager"):
            return [plain(fused, dtype)(images.to(dtype))]

    def build(rival: str) -> Entrant:
        model = base if rival == "base" else plain(fused) if rival == "eager" else copy.deepcopy(fused)
        call = setting.compile(model) if rival in COMPILED else model
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, weight_decay=1e-4)

        def job() -> Sequence[Tensor]:
            with setting.context(case, rival):
                logits = call(images)
                loss = F.cross_entropy(logits, labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return (logits.detach(),)

        want = {"logits": reference_logits(torch.float64)[0]}
        check = checker(want, setting.dtype(case), partial(reference_logits, torch.float32), rival)
        facts = {"parameters": sum(map(torch.numel, model.parameters()))}
        return Entrant(job, None if rival == "base" else check, lambda: facts)

    return build


KINDS = {"layer": layer, "head": layer, "passes": passes, "network": network}
