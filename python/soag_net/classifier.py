"""A trained run as a model that is ready to predict."""

import os
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from . import checkpoints
from .checkpoints import Checkpoint
from .errors import SoagError
from .preparation import Preparation, normalise
from .settings import Settings

File = str | os.PathLike[str]


class Classifier(nn.Module):
    """A network with its normalisation and its class names."""

    scale: Tensor
    shift: Tensor

    def __init__(self, network: nn.Module, classes: Sequence[str], preparation: Preparation) -> None:
        super().__init__()
        self.network, self.classes, self.preparation = network, list(classes), preparation
        for name, value in zip(("scale", "shift"), preparation.affine(), strict=True):
            self.register_buffer(name, value)

    def forward(self, images: Tensor) -> Tensor:
        """Probabilities, [batch, classes], of RGB images, [batch, 3, size, size], from 0 to 1 or as bytes."""
        if images.dtype == torch.uint8:
            x = normalise(images.permute(0, 2, 3, 1), self.scale, self.shift).to(self.scale.dtype)
        else:
            x = images * (255 * self.scale) - self.shift
        return self.network(x).softmax(1)

    def prepare(self, file: File) -> Tensor:
        """An image file as `soag predict` reads it: [3, size, size], from 0 to 1."""
        from .images import read_image  # The networks need only torch.

        return torch.from_numpy(read_image(os.fspath(file), self.preparation)).permute(2, 0, 1) / 255

    @torch.no_grad()
    def predict(self, files: File | Iterable[File]) -> list[str]:
        """The likeliest class of each image file."""
        files = [files] if isinstance(files, str | os.PathLike) else files
        return [self.classes[int(self(self.prepare(file)[None].to(self.scale)).argmax())] for file in files]


def restore(checkpoint: Checkpoint, device: torch.device | str = "cpu") -> Classifier:
    with torch.random.fork_rng(devices=[]):  # The caller's random numbers do not depend on what it loads.
        network = Settings(**checkpoint["settings"]).build(len(checkpoint["classes"]))
    try:
        network.load_state_dict(checkpoint["model"])
    except RuntimeError as error:  # As when another version of timm builds the model differently.
        misfit = str(error).splitlines()[1].strip()
        raise SoagError(f"the run's weights do not fit {checkpoint['settings']['model']} here: {misfit:.200}") from None
    model = Classifier(network, checkpoint["classes"], Preparation(**checkpoint["preparation"]))
    return model.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def load(run: File, device: torch.device | str = "cpu") -> Classifier:
    """The model of a folder that `soag train` or `soag export` wrote, in evaluation mode."""
    return restore(checkpoints.read(run), device)
