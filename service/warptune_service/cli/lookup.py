"""`warptune best`."""

from __future__ import annotations

from typing import Annotated

import typer

from warptune.api import Lookup
from warptune_service.cli import options as o
from warptune_service.cli.output import Destination, notes, print_json, print_result, record_lines
from warptune_service.importers.options import ModelOptions


def best(
    file: o.File,
    target: o.Device = None,
    fallback: Annotated[
        bool,
        o.option("fallback", "With no record, build the nearest tuned schedule or the default."),
    ] = False,
    output: o.Output = None,
    format: o.AsFormat = o.Format.WTK,
    dtype: o.Dtype = None,
    batch: o.Batch = None,
    dim: o.Dim = None,
    fuse: o.Fuse = False,
    tensor_parallel: o.TensorParallel = None,
    epilogues: o.Epilogues = False,
    quantize: o.Quantize = None,
    server: o.Server = None,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Look up the best kernel for each workload, and write it."""
    from warptune_service.cli.embedded import connect

    model_options = ModelOptions.parse(
        dtype, batch, dim, fuse, tensor_parallel, epilogues, quantize
    )
    workloads, is_model = o.workloads_in(file, model_options)
    destination = (
        Destination.checked(output, is_model or len(workloads) > 1, format) if output else None
    )
    results = []
    with connect(server, db) as service:
        for workload in workloads:
            found = service.lookup(workload, target, fallback)
            files = (
                destination.write(workload, service.download(found))
                if destination and found
                else []
            )
            results.append(
                {
                    **(found.model_dump(mode="json") if found else {"match": None, "record": None}),
                    "files": files,
                }
            )
            if found is None:
                notes.print(f"{workload.describe()}: {_why_missing(fallback)}")
                continue
            if not json:
                print_result(workload.describe(), {**_lines(found), "wrote": ", ".join(files)})
            if found.note:
                notes.print(f"{workload.describe()}: {found.note}")
    if json:
        print_json(results)
    raise typer.Exit(0 if all(each["match"] for each in results) else 1)


def _lines(found: Lookup) -> dict[str, str | None]:
    if found.record:
        return {"match": f"{found.match}, record {found.record.id}", **record_lines(found.record)}
    origin = "the nearest tuned schedule" if found.match == "nearest" else "the default schedule"
    return {"match": f"no record, so {origin}, which no device has run"}


def _why_missing(fallback: bool) -> str:
    if fallback:
        return "there is no record, and a max_error under the default gets no fallback"
    return "there is no record on this target; run `warptune tune`, or pass --fallback"
