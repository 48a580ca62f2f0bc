"""`soag train`: starts or resumes a run, and takes it through its epochs."""

import math
import os
import shlex
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch.optim.swa_utils import update_bn
from tqdm import tqdm

from . import checkpoints, runs
from .backbones import is_timm
from .batches import Batches
from .checkpoints import CHECKPOINT, Checkpoint
from .data import load_data
from .errors import SoagError, note, some
from .evaluation import guess
from .folders import require_no_data_in
from .machine import Machine
from .memory import require_room
from .named_sets import NAMED_SETS
from .plots import accuracy_name
from .settings import Options, Settings, require_same, resolve
from .trainer import Trainer, learning_rate
from .weights import inherit, transfer

CHECK_EVERY = 20  # Steps between looks at the loss, each of which waits for the device.
CLASSES_SHOWN = 20
SETTLING_STEPS = 40  # BatchNorm's running statistics forget as 0.9 ** steps, so they lag a shorter epoch.


def train(options: Options, out: Path, resume: bool, machine: Machine) -> None:
    with machine.joined(), ExitStack() as cleanup:

        def start() -> tuple[Settings, None, Checkpoint | None]:
            init = checkpoints.read(options["init"]) if "init" in options else None
            settings = resolve(inherit(options, init) if init else options, machine.precision)
            require_no_data_in(out, options["data"])
            cleanup.callback(runs.lock(out).release)
            can_resume = (out / CHECKPOINT).exists()
            runs.require_no_run(out, "add --resume to continue it, or " * can_resume + "choose another --out")
            return settings, None, init

        def reopen() -> tuple[Settings, Checkpoint, None]:
            cleanup.callback(runs.lock(out).release)
            checkpoint = checkpoints.read(out)
            if "resume" not in checkpoint:
                raise SoagError(f"{out} is an export, which has no optimiser state to resume from; give it to --init")
            settings = Settings(**checkpoint["settings"])
            # The weights and the optimiser's state are fp32 in either precision, so it can change with the machine.
            settings = replace(settings, precision=options.get("precision", settings.precision))
            require_same(settings, options, out)
            if "precision" not in options and (settings.precision, machine.precision) == ("bf16", "fp32"):
                command = f"soag train --resume --precision fp32 --out {shlex.quote(str(out))}"
                note(f"This run is in bf16, which is slow here. `{command}` goes on in fp32.")
            return settings, checkpoint, None

        settings, resumed, init = machine.on_first(
            lambda: reopen() if resume and (out / CHECKPOINT).exists() else start()
        )
        source = options["data"] if "data" in options or not resumed else resumed["resume"]["data"]
        Run(settings, source, resumed, init, out, machine).finish()


class Run:
    """A run in progress. Only the first process scores it, writes its files and speaks."""

    def __init__(
        self,
        settings: Settings,
        source: str,
        resumed: Checkpoint | None,
        init: Checkpoint | None,
        out: Path,
        machine: Machine,
    ) -> None:
        self.settings, self.out, self.machine = settings, out, machine
        self.source = source if source in NAMED_SETS else str(Path(source).absolute())
        if resumed and not machine.threads:  # Sums round differently on another number of threads.
            torch.set_num_threads(min(resumed["resume"]["threads"], os.cpu_count() or 1))
        self.data = data = load_data(source, settings, machine, resumed=resumed, init=init)
        expected = resumed["data_fingerprint"] if resumed else machine.on_first(lambda: data.fingerprint)
        if data.fingerprint != expected:
            raise SoagError(f"--data {source} holds other images or classes than the run in {out} began with")
        self.batches = Batches(
            data.train.to(machine.device), data.preparation, settings, machine.rank, machine.processes
        )
        self.test = data.test.to(machine.device)
        self.trainer = Trainer(settings, len(data.classes), machine, pretrained=not (resumed or init))
        require_room(self.trainer.model, settings, self.batches.size // machine.processes, machine)
        self.parameters = sum(p.numel() for p in self.trainer.model.parameters())
        self.metrics: list[dict[str, float]] = resumed["metrics"] if resumed else []
        self.began_in_format = resumed["resume"]["began_in_format"] if resumed else checkpoints.FORMAT_VERSION
        if init:
            transfer(init, self.trainer.model, data.classes)
        if resumed:
            self.trainer.model.load_state_dict(resumed["model"])
            self.trainer.optimizer.load_state_dict(resumed["resume"]["optimizer"])
            if self.trainer.muon:
                self.trainer.muon.load_state_dict(resumed["resume"]["muon"])
            machine.on_first(runs.write_readable, out, resumed)  # A kill may have come between the files.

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
        self.say(f"classes: {some(data.classes, CLASSES_SHOWN)}")
        if grey := data.preparation.grey_range if self.began_in_format > 1 else None:
            self.say(f"16-bit grey is read from {grey[0]} (black) to {grey[1] - 1} (white)")
        self.say(
            f"{settings.recipe} recipe, batch {self.batches.size}, {settings.precision} on {machine.describe()}"
            + f", in each of {machine.processes} processes" * (machine.processes > 1)
            + f"; from the weights of {settings.init}" * bool(settings.init)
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
        kept = f"{self.out / CHECKPOINT} still holds epoch {epoch - 1}" if epoch > 1 else "Nothing was saved"
        return SoagError(
            f"the loss or the weights became non-finite in epoch {epoch}. {kept}. "
            f"Start a new run with --lr below {self.settings.lr:g}"
        )

    def score_and_save(self, epoch: int, loss: float) -> float:
        model, data = self.trainer.model, self.data
        # A pretrained model's statistics start close, and its passes are dear.
        if self.batches.steps < SETTLING_STEPS and (epoch == self.settings.epochs or not is_timm(self.settings.model)):
            update_bn(self.batches.epoch(epoch), model)
        weights = {name: value.cpu() for name, value in model.state_dict().items()}
        if not (math.isfinite(loss) and checkpoints.is_finite(weights)):
            raise self.diverged(epoch)
        accuracy = 100 * int((guess(model, data.preparation, self.test) == data.test.labels).sum()) / len(self.test)
        self.metrics.append({"epoch": epoch, "train_loss": loss, "test_accuracy": accuracy})
        checkpoint = {
            "format_version": checkpoints.FORMAT_VERSION,
            "settings": asdict(self.settings),
            "preparation": asdict(data.preparation),
            "classes": data.classes,
            "parameters": self.parameters,
            "has_test": data.has_test,
            "held_out": data.held_out,
            "data_fingerprint": data.fingerprint,
            "trained_on": torch.from_numpy(data.trained_on),
            "metrics": self.metrics,
            "model": weights,
            "resume": {
                "optimizer": self.trainer.optimizer.state_dict(),
                "muon": self.trainer.muon and self.trainer.muon.state_dict(),
                "data": self.source,
                "threads": torch.get_num_threads(),
                "seen_before": torch.from_numpy(data.seen_before),
                "began_in_format": self.began_in_format,
            },
        }
        runs.save(self.out, checkpoint)
        return accuracy
