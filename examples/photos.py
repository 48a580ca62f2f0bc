"""Fine-tunes a pretrained ResNet-18 on photos: as it is, with `insert`, with the head, and with timm's SE.

    python examples/photos.py dtd/images

The folder holds one folder for each class. A third of each class trains, a third validates and a third tests.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import SEModule
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from soag_kernels import FusedSoAG, SecondOrderPool, insert

VARIANTS, SPLITS = ("plain", "insert", "head", "se"), ("train", "validation", "test")
RATES = {"sgd": 0.02, "adamw": 1e-3}


class TwiceSigmoid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 2 * x.sigmoid()


def network(variant: str, classes: int, pretrained: bool) -> nn.Module:
    model: Any = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=classes)
    if variant == "insert":
        insert(model, torch.zeros(1, 3, 64, 64))
    elif variant == "head":
        model.global_pool = SecondOrderPool(model.num_features, width=model.fc.in_features)
    elif variant == "se":  # In the same places as `insert`, and also starting as the identity.
        for stage in model.feature_info[1:]:
            se: Any = SEModule(stage["num_chs"], gate_layer=TwiceSigmoid)
            nn.init.zeros_(se.fc2.weight)
            nn.init.zeros_(se.fc2.bias)
            model.get_submodule(stage["module"]).append(se)
    return model.to(memory_format=torch.channels_last)


def load(folder: Path, size: int) -> dict[str, tuple[Tensor, Tensor]]:
    """Decodes every photo once, a little larger than its crops."""
    side = size * 8 // 7
    photos = ImageFolder(folder, v2.Compose([v2.Resize(side), v2.CenterCrop(side), v2.PILToTensor()]))
    images, labels = torch.stack([image for image, _ in photos]), torch.tensor(photos.targets)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    order = order[labels[order].argsort(stable=True)]
    return {split: (images[order[start::3]], labels[order[start::3]]) for start, split in enumerate(SPLITS)}


def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    x = v2.functional.normalize(images / 255, timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    with torch.autocast("cpu", torch.bfloat16):
        return model(x.contiguous(memory_format=torch.channels_last)).float()


def train(model: nn.Module, images: Tensor, labels: Tensor, options: argparse.Namespace) -> None:
    rate, steps = options.rate or RATES[options.optimiser], max(1, len(labels) // options.batch)
    if options.optimiser == "sgd":
        optimiser: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), rate, 0.9, weight_decay=1e-4, fused=True)
    else:
        optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, options.epochs * steps, cycle_momentum=False)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and options.batch < 8:
            module.eval()  # As is usual with small batches, the backbone keeps its pretrained statistics.
    augment = v2.Compose([v2.RandomCrop(options.size), v2.RandomHorizontalFlip()])
    for _ in range(options.epochs):
        for batch in torch.randperm(len(labels)).tensor_split(steps):
            logits = logits_of(model, torch.stack([augment(image) for image in images[batch]]))
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()


@torch.no_grad()
def score(model: nn.Module, images: Tensor, labels: Tensor, size: int) -> dict[str, Any]:
    """The accuracy, how much each layer's factors vary between images, and how many predictions need the layers."""

    def predict() -> Tensor:
        return torch.cat([logits_of(model, batch).argmax(1) for batch in v2.CenterCrop(size)(images).split(50)])

    def changed(biases: list[Tensor]) -> float:
        for fc2, bias in zip(logits, biases, strict=True):
            fc2.weight.zero_()
            fc2.bias.copy_(bias.flatten())
        return (predict() != predicted).double().mean().item()

    layers = [layer for layer in model.eval().modules() if isinstance(layer, FusedSoAG | SEModule)]
    logits: dict[Any, list[Tensor]] = {layer.fc2: [] for layer in layers}
    for fc2 in logits:
        fc2.register_forward_hook(lambda fc2, _, output: logits[fc2].append(output.float()))
    predicted = predict()
    found: dict[str, Any] = {"accuracy": (predicted == labels).double().mean().item()}
    if gates := [torch.cat(each).sigmoid() for each in logits.values()]:
        found["spread"] = [round(2 * gate.std(0).mean().item(), 4) for gate in gates]
        found["changed_if_constant"] = changed([gate.mean(0).logit() for gate in gates])
        found["changed_if_removed"] = changed([torch.zeros_like(gate[0]) for gate in gates])
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--optimiser", choices=RATES, default="adamw")
    parser.add_argument("--rate", type=float, help=f"the peak learning rate, by default {RATES}")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=112)
    parser.add_argument("--split", choices=SPLITS[1:], default="test")
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(arguments)
    data = load(options.folder, options.size)
    settings = {key: value for key, value in vars(options).items() if key not in ("folder", "variants", "seeds")}
    for seed in options.seeds:
        for variant in options.variants:
            torch.manual_seed(seed)
            model = network(variant, int(data["train"][1].max()) + 1, options.pretrained)
            torch.manual_seed(seed)  # Every variant sees the same batches and crops.
            train(model, *data["train"], options)
            found = score(model, *data[options.split], options.size)
            print(json.dumps({"variant": variant, "seed": seed} | found | settings), flush=True)


if __name__ == "__main__":
    main()
