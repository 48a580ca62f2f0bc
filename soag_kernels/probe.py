"""Learns what some modules return, from one forward pass that leaves the model as it was."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .operands import autocast_enabled

CHANNELS_FIRST = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
    *(nn.Upsample, nn.PixelShuffle),
)
SEQUENCES = (nn.MultiheadAttention, nn.RNNBase)
CHANNELS_LAST = (nn.Linear, nn.Embedding, *SEQUENCES)
TIME_FIRST = 0  # In place of a channel axis: [time, batch, channels].


class Output(NamedTuple):
    """What one call returned. The rest describes that tensor, or the `item` of that tuple or list."""

    kind: type
    item: int | None = None
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    autocast: bool = False


class Findings(NamedTuple):
    """Each watched module's calls, and for each shape, the channel axes of the torch layers that returned it."""

    outputs: dict[nn.Module, list[Output]]
    axes: dict[tuple[int, ...], set[int]]

    def axes_of(self, shape: tuple[int, ...]) -> set[int]:
        """If no layer returned `shape`, as after a concatenation, those that differ from it only in channels count."""
        return self.axes.get(shape) or {
            axis
            for other, axes in self.axes.items()
            for axis in axes - {TIME_FIRST}
            if len(other) == len(shape)
            and all(other[i] == shape[i] for i in range(len(shape)) if i != axis % len(shape))
        }


def describe(output: Any, channels: int | None = None) -> Output:
    """Of several items it takes the first, or the first that has `channels`."""
    x, item = output, None
    if isinstance(output, tuple | list) and output:
        item = next((index for index, each in enumerate(output) if channels in getattr(each, "shape", ())[1:]), 0)
        x = output[item]
    if not isinstance(x, Tensor) or x.is_nested:
        return Output(type(output))
    return Output(type(output), item, tuple(x.shape), x.dtype, x.device, autocast_enabled(x))


@contextmanager
def undone(model: nn.Module) -> Iterator[None]:
    """Runs on copies of every module's attributes, so that flags, buffers, hooks, children and caches all come back."""
    states = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, state in states:
            containers = (key for key, value in state.items() if type(value) in (dict, OrderedDict, list, set))
            vars(module).update({key: copy.copy(state[key]) for key in containers})
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, buffer.detach().clone())
        yield
    finally:
        for module, state in states:
            vars(module).clear()
            vars(module).update(state)


def probe(model: nn.Module, example: Any, watched: dict[nn.Module, int | None]) -> Findings:
    """Calls `model` in eval mode, within `undone`. Each watched module comes with its channels, if they are known."""
    found = Findings({module: [] for module in watched}, defaultdict(set))

    def note_output(module: nn.Module, _: Any, output: Any) -> None:
        found.outputs[module].append(describe(output, watched[module]))

    def note_axis(module: nn.Module, _: Any, output: Any) -> None:
        time_first = isinstance(module, SEQUENCES) and not module.batch_first
        axis = TIME_FIRST if time_first else 1 if isinstance(module, CHANNELS_FIRST) else -1
        found.axes[describe(output).shape].add(axis)

    for module in model.modules():
        module.training = False
        if "grad_checkpointing" in vars(module):  # timm then runs a stage's blocks without calling the stage.
            vars(module)["grad_checkpointing"] = False
        if module in found.outputs:
            module.register_forward_hook(note_output, prepend=True)
        # Subclasses of LayerNorm are often for channels first.
        if isinstance(module, CHANNELS_FIRST + CHANNELS_LAST) or type(module) is nn.LayerNorm:
            module.register_forward_hook(note_axis)
    with torch.no_grad():
        if isinstance(example, dict):
            model(**example)
        else:
            model(*example if isinstance(example, tuple) else (example,))
    return found
