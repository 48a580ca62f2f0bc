"""`soag export`: a run as a folder to share, or as one ONNX file to deploy."""

import json
import logging
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch

from . import checkpoints, runs
from .classifier import Classifier, restore
from .errors import SoagError


def to_onnx(model: Classifier) -> bytes:
    size = model.preparation.size
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # About torch's own internals.
        program = torch.onnx.export(
            model.to(memory_format=torch.contiguous_format),  # type: ignore[call-overload]
            (torch.zeros(2, 3, size, size),),  # An example of one image would fix the batch at one.
            input_names=["images"],
            output_names=["probabilities"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    program.model.metadata_props["preparation"] = json.dumps(asdict(model.preparation))
    return program.model_proto.SerializeToString()


def export(run: Path, out: Path) -> None:
    """A folder gets the run without what only a resume needs: the optimiser's state and the data's path."""
    checkpoint = checkpoints.read(run)
    checkpoint.pop("resume", None)
    with ExitStack() as cleanup:
        if out.suffix.lower() == ".onnx":
            content = b"" if out.exists() else to_onnx(restore(checkpoint))
            if out.exists():  # Perhaps only now, as exporting takes a while.
                raise SoagError(f"{out} exists; remove it, or export to another file")
            out.parent.mkdir(parents=True, exist_ok=True)
            runs.write_atomically(out, content)
        else:
            cleanup.callback(runs.lock(out).release)
            runs.require_no_run(out, "export to another folder")
            runs.save(out, checkpoint)
    print(f"Wrote {out}")
