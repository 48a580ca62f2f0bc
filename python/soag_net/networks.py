"""The CIFAR ResNets of the SoAG paper: plain, with squeeze-and-excitation, with SORT, and with SoAG."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from soag_kernels import FusedSoAG, SoAG

from .heads import HEADS, build_head, product_of_means

DEPTHS = (20, 32, 44, 56, 110)
STAGE_CHANNELS = (16, 32, 64)


def _conv_bn(in_channels: int, channels: int, size: int, stride: int = 1) -> nn.Sequential:
    # Initialised here, not by a sweep over the network, which would also overwrite the SoAG projections.
    conv = nn.Conv2d(in_channels, channels, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return nn.Sequential(conv, nn.BatchNorm2d(channels))


class Block(nn.Module):
    """The basic residual block: relu(x + F(x)), with a 1×1 convolution on a shortcut that changes shape."""

    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _conv_bn(in_channels, channels, 3, stride), nn.ReLU(inplace=True), _conv_bn(channels, channels, 3)
        )
        same_shape = stride == 1 and in_channels == channels
        self.shortcut = nn.Identity() if same_shape else _conv_bn(in_channels, channels, 1, stride)

    def merge(self, x: Tensor, residual: Tensor) -> Tensor:
        return residual.add_(x)  # BatchNorm keeps its input for the backward pass, not its output.

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(self.shortcut(x), self.residual(x)).relu_()


class SEBlock(Block):
    """Gates the residual by its channel means (Hu et al., "Squeeze-and-Excitation Networks"), with reduction 16."""

    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__(in_channels, channels, stride)
        hidden = max(channels // 16, 1)
        self.gate = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def merge(self, x: Tensor, residual: Tensor) -> Tensor:
        return x + residual * self.gate(residual.mean((2, 3)))[:, :, None, None]


class SORTBlock(Block):
    """Adds a product term (Wang et al., "SORT: Second-Order Response Transform for Visual Recognition")."""

    def merge(self, x: Tensor, residual: Tensor) -> Tensor:
        return x + residual + (x.relu() * residual.relu() + 1e-4).sqrt()  # ε keeps the root's gradient finite at 0.


class FirstOrderSoAG(SoAG):
    """A control: SoAG without the covariance term, so z = (A μ + a) ⊙ (B μ + b). Its parameters are the same."""

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]  # It takes no mask.
        # The gate keeps its parameters' type under autocast, as FusedSoAG's does, so that only z differs.
        with torch.autocast(x.device.type, enabled=False):
            z = product_of_means(self.proj_a, self.proj_b, x)
            scale = 1 + self.fc2(self.act(self.fc1(self.norm(z)))).sigmoid()
        return x * scale.to(x.dtype)[:, :, None, None]


class ResNet(nn.Module):
    """Three stages of (depth − 2) / 6 blocks, each followed by `attention(channels)`, then a pooled classifier.

    `head` replaces the average over pixels: "second-order", or one of its controls, "first-order" and "conv".
    """

    def __init__(
        self,
        depth: int,
        num_classes: int = 10,
        *,
        block: type[Block] = Block,
        attention: Callable[[int], nn.Module] = nn.Identity,
        head: str | None = None,
        head_width: int = 1024,
        head_norm: type[nn.Module] | None = nn.BatchNorm1d,
        dropout: float = 0.0,
        last_channels: int = STAGE_CHANNELS[-1],
    ) -> None:
        super().__init__()
        if depth < 8 or (depth - 2) % 6:
            raise ValueError(f"depth is {depth}, expected 6n + 2, such as one of {DEPTHS}")
        if num_classes < 1:
            raise ValueError(f"num_classes is {num_classes}, expected at least 1")
        if head is not None and head not in HEADS:
            raise ValueError(f"head is {head!r}, expected None or one of {', '.join(map(repr, HEADS))}")
        stage_channels = (*STAGE_CHANNELS[:-1], last_channels)
        in_channels = stage_channels[0]
        self.stem = nn.Sequential(_conv_bn(3, in_channels, 3), nn.ReLU(inplace=True))
        self.stages = nn.ModuleList()
        for channels, stride in zip(stage_channels, (1, 2, 2), strict=True):
            first = block(in_channels, channels, stride)
            self.stages.append(nn.Sequential(first, *(block(channels, channels, 1) for _ in range((depth - 8) // 6))))
            in_channels = channels
        self.classifier = nn.Linear(head_width if head else in_channels, num_classes)
        # Built last, so that one seed gives the plain and the SoAG networks the same backbone.
        self.attention = nn.ModuleList(attention(channels) for channels in stage_channels)
        self.head = build_head(head, in_channels, head_width, head_norm) if head else None
        self.dropout = nn.Dropout(dropout)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "dropout"):  # Pickled in format 1.
            self.head, self.dropout = None, nn.Dropout(0.0)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for stage, attention in zip(self.stages, self.attention, strict=True):
            x = attention(stage(x))
        return self.classifier(self.dropout(x.mean((2, 3)) if self.head is None else self.head(x)))


def soag_resnet(
    depth: int,
    num_classes: int = 10,
    *,
    width: int = 256,
    norm_layer: type[nn.Module] | None = nn.BatchNorm1d,
    gate_bias: float | None = None,
    layer: Callable[..., nn.Module] = FusedSoAG,
    **options: Any,
) -> ResNet:
    """SoAG-Net: a ResNet with one `layer` after each stage. `width`, `norm_layer` and `gate_bias` go to that layer.
    Other options, such as `head`, go to `ResNet`.

    The defaults were chosen on held-out CIFAR-100 images. `width=512, norm_layer=None` is the poster's form.
    """

    def attention(channels: int) -> nn.Module:
        return layer(channels, width, norm_layer=norm_layer, gate_bias=gate_bias)

    return ResNet(depth, num_classes, attention=attention, **options)


_FAMILIES: dict[str, Callable[..., ResNet]] = {
    "resnet": ResNet,
    "se_resnet": partial(ResNet, block=SEBlock),
    "sort_resnet": partial(ResNet, block=SORTBlock),
    "soag_resnet": soag_resnet,
}
NETWORKS = {f"{family}{depth}": partial(build, depth) for family, build in _FAMILIES.items() for depth in DEPTHS}


def classifier_of(model: Any) -> nn.Module:
    """The last layer of one of our networks or timm's. A distilled transformer has two."""
    last = model.classifier if isinstance(model, ResNet) else model.get_classifier()
    return last if isinstance(last, nn.Module) else nn.ModuleList(last)
