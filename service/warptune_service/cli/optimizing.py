"""`warptune optimize`."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warptune import api
from warptune.errors import InputError, WarptuneError
from warptune.internal.bundle import Bundle
from warptune.internal.host import lacking
from warptune.quantization.quantizing import checked_precision
from warptune.workloads import Workload
from warptune_service.cli import options as o
from warptune_service.cli.output import duration, gain, notes, print_json, print_table
from warptune_service.cli.tuning import run_to_end
from warptune_service.importers.options import ModelOptions
from warptune_service.targets import spelled

if TYPE_CHECKING:
    from warptune import Client
    from warptune_service.cli.embedded import Embedded
    from warptune_service.optimizer.optimizing import Report

_NOT_FOR_CUDA = "`optimize` is for the CPU. On a GPU, use warptune.torch.optimize in PyTorch"


def optimize(
    model: Annotated[Path, typer.Argument(help="An ONNX model, or an ONNX Runtime GenAI folder.")],
    output: Annotated[Path, o.option("output", "The folder to write.", "-o", metavar="FOLDER")],
    batch: o.Batch = None,
    dim: o.Dim = None,
    quantize: o.Quantize = None,
    example: Annotated[
        Path | None, o.option("example", "An .npz file of inputs to compare the two models on.")
    ] = None,
    time_limit: Annotated[
        float,
        o.option("time-limit", "Seconds of tuning for the layers that have no record.", min=0),
    ] = 120,
    fallback: Annotated[
        bool, o.option("fallback", "With no record, use the nearest tuned schedule or the default.")
    ] = False,
    replace_all: Annotated[
        bool, o.option("replace-all", "Replace a layer even where ONNX Runtime's is faster.")
    ] = False,
    target: Annotated[str, o.option("target", "cpu, or the key of a CPU of the service.")] = "cpu",
    server: o.Server = None,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Tune an ONNX model, and write a faster one that needs only ONNX Runtime."""
    if not (spelled(target) or "").startswith("cpu"):
        raise InputError("target", _NOT_FOR_CUDA)
    try:
        from warptune_service.optimizer.optimizing import Optimizer
        from warptune_service.optimizer.source import read_source
    except ImportError as error:
        raise WarptuneError(
            f"`optimize` needs {error.name}: pip install 'warptune[onnx]'"
        ) from None
    from warptune_service.cli.embedded import connect

    precision = checked_precision(quantize)
    source = read_source(model, ModelOptions.parse(batch=batch, dim=dim), example)
    _check_output(output, source.path.parent)
    source.check_that_it_runs()
    optimizer = Optimizer(source, precision)
    if not optimizer.workloads:
        raise InputError(str(model), "; ".join(["has no layer to replace", *optimizer.notes]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with connect(server, db) as service:
        if time_limit:
            _tune(service, optimizer.workloads, target, time_limit, model.absolute().name)
        found = {each: service.lookup(each, target, fallback) for each in optimizer.workloads}
        bundles = {each: _bundle(service, lookup) for each, lookup in found.items() if lookup}
    report = optimizer.write(bundles, output, replace_all, notes.print)
    if json:
        layers = [
            {"layer": x, "count": count, **asdict(choice)} for x, count, choice in report.layers
        ]
        print_json([asdict(report) | {"layers": layers}])
    else:
        _print_report(report, output)


def _check_output(output: Path, models_folder: Path) -> None:
    nearest = next(each for each in (output, *output.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError("output", f"{nearest} is not a folder that can be written")
    if output.resolve() == models_folder.resolve():
        raise InputError("output", "is the original model's own folder: name another")


def _tune(
    service: Client | Embedded,
    counts: Mapping[Workload, int],
    target: str,
    limit_s: float,
    name: str,
) -> None:
    missing = [each for each in counts.items() if not service.lookup(each[0], target, False)]
    if missing:
        job = service.submit_job(missing, target=target, time_limit_s=limit_s, name=name[:200])
        run_to_end(service, [job.summary])


def _bundle(service: Client | Embedded, found: api.Lookup) -> Bundle:
    from warptune_service.optimizer.library.binding import for_host_threads

    bundle = Bundle.read(service.download(found))
    if isa := lacking(bundle.manifest.target):
        cause = f"its kernels need {isa}, which this CPU lacks, so they cannot be compared here"
        raise InputError("target", cause)
    if found.note:
        notes.print(f"{bundle.manifest.signature.description}: {found.note}")
    return for_host_threads(bundle)


def _print_report(report: Report, output: Path) -> None:
    layers = [
        [
            count,
            name,
            duration(x.theirs_us),
            duration(x.ours_us),
            f"no: {x.why_not}" if x.why_not else "yes",
        ]
        for name, count, x in report.layers
    ]
    print_table(["count", "layer", "ONNX Runtime", "warptune", "replaced"], layers)
    print()
    models = [
        [
            x.example,
            duration(x.original_us),
            duration(x.optimized_us),
            gain(x.optimized_us, x.original_us),
            f"{x.difference:.1e}",
        ]
        for x in report.comparisons
    ]
    print_table(["inputs", "original", "optimized", "gain", "outputs differ by"], models)
    print(*report.notes, f"wrote {output}", sep="\n")
