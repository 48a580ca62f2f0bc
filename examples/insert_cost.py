"""Measures what `insert` adds to a ResNet-50's parameters, and to its training step on a CPU.

python examples/insert_cost.py
"""

import argparse
import copy
import json
from collections.abc import Callable

import timm
import torch
from torch import Tensor, nn

from soag_kernels import insert, measure


def step_of(model: nn.Module, x: Tensor, bf16: bool) -> Callable[[], None]:
    optimiser, labels = torch.optim.SGD(model.parameters(), 1e-4, 0.9), torch.arange(len(x))

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(arguments)
    measure.keep_pages()
    plain, x = timm.create_model(options.model), torch.randn(options.batch, 3, options.size, options.size)
    models = {"plain": plain, "insert": insert(copy.deepcopy(plain), x[:1])}
    parameters = {name: sum(each.numel() for each in model.parameters()) for name, model in models.items()}
    for bf16, layout in ((False, torch.contiguous_format), (True, torch.channels_last)):
        x = x.contiguous(memory_format=layout)
        jobs = {name: step_of(model.to(memory_format=layout), x, bf16) for name, model in models.items()}
        rounds = zip(*measure.take_turns(jobs, options.rounds, x.device).values(), strict=True)
        seconds = dict(zip(jobs, measure.typical_times(list(rounds)), strict=True))
        found = {"bf16": bf16, "layout": str(layout), "seconds": seconds, "parameters": parameters}
        print(json.dumps(found | vars(options) | {"machine": measure.describe(x.device)}), flush=True)


if __name__ == "__main__":
    main()
