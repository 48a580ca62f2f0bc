"""`soag train`: starts or resumes a run, and takes it through its epochs."""

import math
import os
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch
from torch.optim.swa_utils import update_bn
from tqdm import tqdm

from . import runs
from .batches import Batches
from .data import NAMED_SETS, load_data
from .errors import SoagError
from .inference import count_correct
from .machine import Machine
from .plots import accuracy_name
from .settings import Options, Settings, require_same, resolve
from .trainer import Trainer, learning_rate, step_memory

CHECK_EVERY = 20  # Steps between looks at the loss, each of which waits for the device.
SETTLING_STEPS = 40  # BatchNorm's running statistics forget as 0.9 ** steps, so they lag a shorter epoch.


def train(options: Options, out: Path, resume: bool, machine: Machine) -> None:
    with machine.joined(), ExitStack() as cleanup:

        def open_folder() -> tuple[Settings, runs.Checkpoint | None]:
            resuming = resume and (out / runs.CHECKPOINT).exists()
            settings = None if resuming else resolve(options, machine.precision)
            cleanup.callback(runs.lock(out).release)
            if settings:
                can_resume = (out / runs.CHECKPOINT).exists()
                runs.require_no_run(out, "add --resume to continue it, or " * can_resume + "choose another --out")
                return settings, None
            checkpoint = runs.load(out)
            if "resume" not in checkpoint:
                raise SoagError(f"{out} is an export, which has no optimiser state to resume from")
            settings = Settings(**checkpoint["settings"])
            require_same(settings, options, out)
            return settings, checkpoint

        settings, checkpoint = machine.on_first(open_folder)
        source = options["data"] if "data" in options or not checkpoint else checkpoint["resume"]["data"]
        Run(settings, source, checkpoint, out, machine).finish()


class Run:
    """A run in progress. Only the first process scores it, writes its files and speaks."""

    def __init__(
        self, settings: Settings, source: str, checkpoint: runs.Checkpoint | None, out: Path, machine: Machine
    ) -> None:
        self.settings, self.out, self.machine = settings, out, machine
        self.source = source if source in NAMED_SETS else str(Path(source).absolute())
        if checkpoint and not machine.threads:  # Sums round differently on another number of threads.
            torch.set_num_threads(min(checkpoint["resume"]["threads"], os.cpu_count() or 1))
        self.data = load_data(source, settings, machine)
        expected = checkpoint["data_fingerprint"] if checkpoint else machine.on_first(lambda: self.data.fingerprint)
        if self.data.fingerprint != expected:
            raise SoagError(f"--data {source} holds other images or classes than the run in {out} began with")
        self.batches = Batches(self.data.train.to(machine.device), settings, machine.rank, machine.processes)
        self.test = self.data.test.to(machine.device)
        batch = self.batches.size // machine.processes
        machine.require_memory(
            step_memory(settings, batch),
            f"steps on {batch} images of {settings.image_size} × {settings.image_size}",
            "lower --batch-size or --image-size",
            on_host=False,
        )
        self.trainer = Trainer(settings, len(self.data.classes), machine)
        self.parameters = sum(p.numel() for p in self.trainer.model.parameters())
        self.metrics: list[dict[str, float]] = []
        if checkpoint:
            self.metrics = checkpoint["metrics"]
            self.trainer.model.load_state_dict(checkpoint["model"])
            self.trainer.optimizer.load_state_dict(checkpoint["resume"]["optimizer"])
            if self.trainer.muon:
                self.trainer.muon.load_state_dict(checkpoint["resume"]["muon"])
            machine.on_first(runs.write_readable, out, checkpoint)  # A kill may have come between the files.

    def say(self, line: str) -> None:
        if self.machine.rank == 0:
            tqdm.write(line)
            sys.stdout.flush()

    def finish(self) -> None:
        settings, data, machine, done = self.settings, self.data, self.machine, len(self.metrics)
        score, epoch_images = accuracy_name(data.held_out), self.batches.steps * self.batches.size
        self.say(
            f"{settings.model} ({self.parameters:,} parameters) on {settings.data}: {len(data.classes)} classes, "
            f"{len(data.train):,} training and {len(data.test):,} {score.split()[0]} images"
        )
        self.say(
            f"{settings.recipe} recipe, batch {self.batches.size}, {settings.precision} on {machine.describe()}"
            + f", in each of {machine.processes} processes" * (machine.processes > 1)
            + f"; resuming after epoch {done}" * (done > 0)
        )
        with tqdm(
            total=settings.epochs * epoch_images,
            initial=done * epoch_images,
            unit=" images",
            bar_format="{desc}{percentage:3.0f}%|{bar}| {rate_noinv_fmt}, {remaining} left",
            smoothing=0.02,
            leave=False,
            disable=True if machine.rank else None,
        ) as bar:
            for epoch in range(done + 1, settings.epochs + 1):
                bar.set_description(f"epoch {epoch}/{settings.epochs}")
                start = time.perf_counter()
                loss = self.train_epoch(epoch, bar)
                speed = epoch_images / (time.perf_counter() - start)
                accuracy = machine.on_first(self.score_and_save, epoch, loss)
                self.say(
                    f"epoch {epoch}/{settings.epochs}  loss {loss:.4f}  {score} {accuracy:.2f}%  {speed:,.0f} images/s"
                )
        self.say(f"Finished: the checkpoint, metrics and curves are in {self.out}")

    def train_epoch(self, epoch: int, bar: tqdm) -> float:
        batches, settings = self.batches, self.settings
        first, steps = (epoch - 1) * batches.steps, settings.epochs * batches.steps
        total = torch.zeros((), device=self.machine.device)
        self.trainer.model.train()
        torch.manual_seed(hash((settings.seed, epoch, self.machine.rank)))  # So that a resume repeats dropout's draws.
        for step, (x, labels) in enumerate(batches.epoch(epoch)):
            total += self.trainer.step(x, labels, learning_rate(settings, first + step, steps, batches.size))
            bar.update(batches.size)
            if step % CHECK_EVERY == 0 and not math.isfinite(self.machine.mean(total)):
                raise self.diverged(epoch)
        return self.machine.mean(total) / batches.steps

    def diverged(self, epoch: int) -> SoagError:
        kept = f"{self.out / runs.CHECKPOINT} still holds epoch {epoch - 1}" if epoch > 1 else "Nothing was saved"
        return SoagError(
            f"the loss or the weights became non-finite in epoch {epoch}. {kept}. "
            f"Start a new run with --lr below {self.settings.lr:g}"
        )

    def score_and_save(self, epoch: int, loss: float) -> float:
        model = self.trainer.model
        if self.batches.steps < SETTLING_STEPS:
            update_bn(self.batches.epoch(epoch), model)
        weights = {name: value.cpu() for name, value in model.state_dict().items()}
        if not (math.isfinite(loss) and all(value.isfinite().all() for value in weights.values())):
            raise self.diverged(epoch)
        accuracy = 100 * count_correct(model, self.test) / len(self.test)
        self.metrics.append({"epoch": epoch, "train_loss": loss, "test_accuracy": accuracy})
        checkpoint = {
            "format_version": runs.FORMAT_VERSION,
            "settings": asdict(self.settings),
            "classes": self.data.classes,
            "parameters": self.parameters,
            "held_out": self.data.held_out,
            "data_fingerprint": self.data.fingerprint,
            "trained_on": self.data.trained_on,
            "metrics": self.metrics,
            "model": weights,
            "resume": {
                "optimizer": self.trainer.optimizer.state_dict(),
                "muon": self.trainer.muon and self.trainer.muon.state_dict(),
                "data": self.source,
                "threads": torch.get_num_threads(),
            },
        }
        runs.save(self.out, checkpoint)
        return accuracy
