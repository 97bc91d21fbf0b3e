"""Options that several commands take. Each has a WARPTUNE_ variable."""

from __future__ import annotations

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from warptune.workloads import Workload, read_workloads
from warptune_service.importers.options import ModelOptions
from warptune_service.importers.reading import extract


def option(name: str, help: str, *aliases: str, **settings: Any) -> Any:
    variable = f"WARPTUNE_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", *aliases, help=help, envvar=variable, **settings)


class Format(StrEnum):
    WTK = "wtk"
    C = "c"


File = Annotated[
    Path, typer.Argument(help="Workloads as JSON, an ONNX model, or a checkpoint.", metavar="FILE")
]
Json = Annotated[bool, option("json", "Print only JSON on standard output.")]
Device = Annotated[
    str | None,
    option(
        "target", "cpu, cuda, a device's key, or emulator:sm_80. By default the GPU, else the CPU."
    ),
]
Architecture = Annotated[
    str, option("target", "cpu, an architecture such as sm_80, or a JSON description.")
]
Server = Annotated[
    str | None, option("server", "A service's URL. Without one, the embedded database is used.")
]
Db = Annotated[
    str | None, option("db", "A database's URL or file. By default, the one in WARPTUNE_HOME.")
]
# Text, since a Path would drop the slash that marks a folder.
OUTPUT = option(
    "output", "The bundle's file. A folder if it ends in /, or for several.", "-o", metavar="PATH"
)
Output = Annotated[str | None, OUTPUT]
AsFormat = Annotated[Format, option("format", "A bundle, or a C header and source.")]
Dtype = Annotated[str | None, option("dtype", "For a model: the type to run it in.")]
Batch = Annotated[
    str | None, option("batch", "For a model: a batch size, or a range such as 1..16.")
]
Dim = Annotated[
    list[str] | None,
    option("dim", "An ONNX model's axis, or a config's context, as NAME=128 or NAME=1..512."),
]
Fuse = Annotated[bool, option("fuse", "For a model: join q, k and v, and gate and up.")]
Epilogues = Annotated[
    bool, option("epilogues", "For a config: fuse the layers as warptune.torch.optimize does.")
]
Quantize = Annotated[
    str | None, option("quantize", "For a model: int8 or int4. It lowers the precision.")
]
TensorParallel = Annotated[
    int | None, option("tensor-parallel", "For a config: one of this many shards.", min=1)
]


def workloads_in(file: Path, options: ModelOptions) -> tuple[list[Workload], bool]:
    """Also says whether they are a model's, of which it notes what is left out."""
    model = extract(file, options)
    if model is None:
        return read_workloads(file), False
    print(*model.notes(), sep="\n", file=sys.stderr)
    return list(model.counts), True
