"""Trains a small 1-D network on spoken digits in padded batches, with four ways to pool over time.

    python examples/audio.py free-spoken-digit-dataset/recordings

The files are mono WAV at 8 kHz, named digit_speaker_take.wav. Each of three folds holds out a third of the speakers.
"""

import argparse
import json
from pathlib import Path

import torch
from scipy.io import wavfile  # type: ignore[import-untyped]
from torch import Tensor, nn

from soag_kernels import SecondOrderPool

POOLS = ("mean", "mean_std", "head", "head_unmasked")
RATE, WINDOW, BANDS, CHANNELS, FOLDS = 8000, 256, 32, 64, 3


class Moments(nn.Module):
    """The masked mean, with or without the standard deviation, and the same norm as the head's."""

    def __init__(self, std: bool) -> None:
        super().__init__()
        self.std, self.width = std, CHANNELS * (1 + std)
        self.norm = nn.BatchNorm1d(self.width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        share = (mask / mask.sum(1, keepdim=True)).unsqueeze(2)
        z = (share * x).sum(1)
        if self.std:
            z = torch.cat([z, ((share * (x - z.unsqueeze(1)).square()).sum(1) + 1e-5).sqrt()], 1)
        return self.norm(z)


class Network(nn.Module):
    """Takes [batch, frames, bands]. Padding reaches no real frame, so only the pool can let it in."""

    def __init__(self, pool: str) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(each, CHANNELS, 5, padding=2) for each in (BANDS, CHANNELS, CHANNELS))
        self.norms = nn.ModuleList(nn.LayerNorm(CHANNELS) for _ in self.convs)
        self.masked = pool != "head_unmasked"
        self.pool = SecondOrderPool(CHANNELS, 128, channel_dim=-1) if "head" in pool else Moments(pool == "mean_std")
        self.classifier = nn.Linear(self.pool.width, 10)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv((x * mask.unsqueeze(2)).mT).mT).relu()
        return self.classifier(self.pool(x, mask if self.masked else None))


def mel_filters() -> Tensor:
    """Triangles that are evenly spaced in mels: [frequencies, bands]."""
    mels = torch.log1p(torch.linspace(0, RATE / 2, WINDOW // 2 + 1) / 700)
    return (1 - (mels[:, None] / mels[-1] * (BANDS + 1) - torch.arange(1, BANDS + 1)).abs()).relu()


def log_mels(path: Path, filters: Tensor) -> Tensor:
    """[frames, bands], with each band's mean removed."""
    rate, samples = wavfile.read(path)
    if rate != RATE or samples.ndim != 1:
        raise ValueError(f"{path} has shape {samples.shape} at {rate} Hz, expected mono at {RATE} Hz")
    wave = nn.functional.normalize(torch.tensor(samples).float(), dim=0)
    power = torch.stft(wave, WINDOW, WINDOW // 2, window=torch.hann_window(WINDOW), return_complex=True).abs().square()
    bands = (power.T @ filters + 1e-6).log()
    return bands - bands.mean(0)


def padded(clips: list[Tensor], batch: Tensor) -> tuple[Tensor, Tensor]:
    chosen = [clips[index] for index in batch.tolist()]
    x = nn.utils.rnn.pad_sequence(chosen, batch_first=True)
    return x, torch.arange(x.shape[1]) < torch.tensor([len(clip) for clip in chosen]).unsqueeze(1)


def accuracy(pool: str, clips: list[Tensor], digits: Tensor, held_out: Tensor, epochs: int) -> float:
    model, train, test = Network(pool), (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    optimiser, steps = torch.optim.AdamW(model.parameters(), fused=True), max(1, len(train) // 32)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, epochs * steps)
    for _ in range(epochs):
        for batch in train[torch.randperm(len(train))].tensor_split(steps):
            nn.functional.cross_entropy(model(*padded(clips, batch)), digits[batch]).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    with torch.no_grad():
        predicted = torch.cat([model.eval()(*padded(clips, batch)).argmax(1) for batch in test.split(32)])
    return (predicted == digits[test]).double().mean().item()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=POOLS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args(arguments)
    paths, filters = sorted(options.folder.glob("[0-9]_*_*.wav")), mel_filters()
    speakers = [path.stem.split("_")[1] for path in paths]
    names = sorted(set(speakers))
    if len(names) < FOLDS:
        parser.error(f"{options.folder} has digit_speaker_take.wav of {len(names)} speakers, expected {FOLDS} or more")
    clips, digits = [log_mels(path, filters) for path in paths], torch.tensor([int(path.stem[0]) for path in paths])
    folds = torch.tensor([names.index(speaker) % FOLDS for speaker in speakers])
    for seed in options.seeds:
        for pool in options.pools:
            found = []
            for fold in range(FOLDS):
                torch.manual_seed(seed)
                found.append(accuracy(pool, clips, digits, folds == fold, options.epochs))
            print(json.dumps({"pool": pool, "seed": seed, "accuracy": found, "epochs": options.epochs}), flush=True)


if __name__ == "__main__":
    main()
