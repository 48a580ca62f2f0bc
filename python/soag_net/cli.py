"""The `soag` command: its arguments, and its errors as one message each."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .errors import SoagError, is_out_of_memory
from .experiments import EXPERIMENTS
from .options import SEED, add_options, bounded, given_options, location, path

EXTRA_MODULES = {
    "torchvision",
    "PIL",
    "matplotlib",
    "tqdm",
    "psutil",
    "filelock",
    "scipy",
    "timm",
    "onnx",
    "onnxscript",
}
DATA_HELP = "cifar10, cifar100, svhn, or a folder of class folders"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "soag", description="Train and use image classifiers with second-order attention (SoAG)."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train, evaluate, predict, export, reproduce = (
        commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in {
            "train": "train a network, or resume a run",
            "eval": "print a run's top-1 accuracy, overall and by class, and draw a confusion matrix",
            "predict": "print the likeliest classes of images, or write them to a table",
            "export": "write a run as an ONNX file, or copy it without its optimiser state",
            "reproduce": "run or resume a grid of experiments, then write its table and plots",
        }.items()
    )
    unset = argparse.SUPPRESS
    models = "resnet20, se_resnet20, sort_resnet20 or soag_resnet20; likewise for 32, 44, 56 and 110; or timm/NAME"
    train.add_argument("--model", default=unset, metavar="NAME", help=models)
    train.add_argument("--init", type=location, default=unset, metavar="DIR", help="start from this run's weights")
    train.add_argument("--data", type=location, default=unset, help=DATA_HELP)
    train.add_argument("--out", type=path, required=True, metavar="DIR", help="the run's folder")
    train.add_argument("--seed", type=SEED, default=unset, metavar="S", help="default: 0")
    train.add_argument("--resume", action="store_true", help="continue the run in DIR with its settings, if any")
    train.add_argument("--end-with-parent", action="store_true", help=unset)  # For `reproduce --jobs`.

    for command in (evaluate, predict, export):
        command.add_argument("run", type=path, metavar="DIR", help="a run's folder, or soag_resnet20-cifar100")
    evaluate.add_argument("--data", type=location, required=True, help=DATA_HELP)
    evaluate.add_argument("--confusion", type=path, metavar="PNG", help="default: DIR/confusion.png")
    predict.add_argument("images", type=location, nargs="+", metavar="IMAGE", help="a file, or a folder to search")
    predict.add_argument("--csv", type=path, metavar="FILE", help="write a row for each image, in place of printing")
    predict.add_argument("--top", type=bounded(int, 1, 10**6), default=3, metavar="N", help="classes to show (3)")
    export.add_argument("out", type=path, metavar="OUT", help="a file that ends in .onnx, or a folder")

    add = reproduce.add_argument
    add("experiment", choices=EXPERIMENTS, help="the paper's Table 1 or Figure 2, or one of our comparisons")
    add("--data", dest="sets", type=location, nargs="+", default=[], metavar="DATA", help=DATA_HELP)
    add("--models", nargs="+", default=[], metavar="ROW", help="rows to run, such as resnet20 soag_resnet20,width=64")
    add("--seeds", nargs="+", type=SEED, default=[0], metavar="S", help="default: 0")
    add("--out", type=path, metavar="DIR", help="default: runs/EXPERIMENT")
    add("--jobs", type=bounded(int, 1, 256), default=1, metavar="N", help="runs at a time, which share the threads")
    add("--skip", nargs="+", choices=["training", "timing"], default=[], help="skip both to rewrite only the report")

    for command in (train, reproduce):
        add_options(command)
    for command in (train, evaluate, predict, reproduce):
        add = command.add_argument_group("machine").add_argument
        add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        add("--threads", type=bounded(int, 1, 1024), metavar="N", help="CPU threads (default: PyTorch's choice)")
        if command is not predict:
            add("--data-dir", type=path, metavar="DIR", help="where named sets are kept (default: ~/.cache/soag)")
        if command in (train, reproduce):
            add("--compile", action="store_true", help="use torch.compile")
    parser.set_defaults(data_dir=None, compile=False)
    return parser


def run(args: argparse.Namespace) -> None:
    # Imported late, so that --help works without the [train] extra, and a missing one gets a message.
    from . import evaluation, export, images, jobs, prediction, reproduce, training
    from .machine import Machine, choose_device, reuse_memory

    if args.command == "export":
        export.export(args.run, args.out)
        return
    if args.command != "train" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SoagError(f"only `soag train` runs under torchrun, not `soag {args.command}`")
    if args.threads:
        torch.set_num_threads(args.threads)
    data_dir = args.data_dir or Path.home() / ".cache" / "soag"
    machine = Machine(choose_device(args.device), data_dir, args.compile, args.threads)
    if machine.device.type == "cpu":
        reuse_memory()
    images.configure_pillow()
    if args.command == "train":
        if args.end_with_parent:
            jobs.end_with_parent()
        training.train(given_options(args), args.out, args.resume, machine)
    elif args.command == "eval":
        evaluation.evaluate(args.run, args.data, args.confusion, machine)
    elif args.command == "predict":
        prediction.predict(args.run, args.images, args.top, args.csv, machine)
    else:
        name, shared, out = args.experiment, given_options(args), args.out or Path("runs", args.experiment)
        reproduce.reproduce(name, args.sets, args.models, args.seeds, shared, out, args.jobs, args.skip, machine)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Class names need not fit the terminal's encoding.
    try:
        run(args)
        return 0
    except KeyboardInterrupt:
        advice = {"train": " Add --resume to continue.", "reproduce": " The same command continues."}
        print(f"\nsoag: interrupted.{advice.get(args.command, '')}", file=sys.stderr)
        return 130
    except ModuleNotFoundError as error:
        if (module := (error.name or "").partition(".")[0]) not in EXTRA_MODULES:
            raise
        message = f'{module} is missing. Install soag-kernels[train]: in a checkout, pip install -e ".[train]"'
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        message = "ran out of memory" + "; lower --batch-size or --image-size" * (
            args.command in ("train", "reproduce")
        )
    except BrokenPipeError:  # As after `soag eval ... | head -1`. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except SoagError as error:
        message = str(error)
    print(f"soag: error: {message}", file=sys.stderr)
    return 1
