"""`warptune extract`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from warptune.errors import InputError
from warptune_service.cli import options as o
from warptune_service.cli.output import print_json, print_table
from warptune_service.importers import reading
from warptune_service.importers.options import ModelOptions


def extract(
    model: Annotated[
        Path, typer.Argument(help="An ONNX model, or a Hugging Face checkpoint's folder or config.")
    ],
    dtype: o.Dtype = None,
    batch: o.Batch = None,
    dim: o.Dim = None,
    fuse: o.Fuse = False,
    tensor_parallel: o.TensorParallel = None,
    epilogues: o.Epilogues = False,
    quantize: o.Quantize = None,
    json: o.Json = False,
) -> None:
    """Print a model's workloads, how often each occurs, and how much of the model they cover."""
    found = reading.extract(
        model, ModelOptions.parse(dtype, batch, dim, fuse, tensor_parallel, epilogues, quantize)
    )
    if found is None:
        raise InputError(str(model), "is not an ONNX model or a Hugging Face config")
    if json:
        print_json([found.to_json()])
        return
    rows = [[count, each.describe()] for each, count in found.counts.items()]
    print_table(["count", "workload"], rows)
    print(*found.notes(), sep="\n")
