"""`warptune records`, `withdraw`, `restore`, `export`, `import` and `prune`."""

from __future__ import annotations

import json as jsonlib
from contextlib import AbstractContextManager, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warptune.api import Record
from warptune.errors import InputError
from warptune_service.cli import options as o
from warptune_service.cli.output import Destination, duration, gain, notes, print_json, print_table
from warptune_service.importers.options import ModelOptions
from warptune_service.targets import spelled

if TYPE_CHECKING:
    from warptune import Client
    from warptune_service.cli.embedded import Embedded

_Id = Annotated[
    int, typer.Argument(help="As `warptune records` shows it.", metavar="ID", min=0, max=2**53 - 1)
]
_PAGE = 50
_DeviceKey = Annotated[str | None, o.option("device", "Only the records of this device's key.")]


def records(
    context: typer.Context,
    file: Annotated[
        Path | None,
        typer.Argument(help="List only the records that answer these workloads.", metavar="FILE"),
    ] = None,
    target: Annotated[
        str | None, o.option("target", "Only for cpu, cuda, a device's key, or emulator:sm_80.")
    ] = None,
    everything: Annotated[bool, o.option("all", "Superseded and withdrawn records too.")] = False,
    limit: Annotated[
        int | None,
        o.option("limit", f"The newest so many; 0 for all. A table has {_PAGE} by default.", min=0),
    ] = None,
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
    """List records. A * marks each that a lookup of its workload gives."""
    options = ModelOptions.parse(dtype, batch, dim, fuse, tensor_parallel, epilogues, quantize)
    if limit is None:
        limit = 0 if json or file else _PAGE
    workloads = o.workloads_in(file, options)[0] if file else [None]
    newest = limit + 1 if limit else 0  # one more shows whether there are more
    with _connect(context, server, db) as service:
        find = partial(
            service.records, everything=everything, device=spelled(target), newest=newest
        )
        found = {record.id: record for workload in workloads for record in find(workload)}
    # A file's records stay in the order that a lookup prefers.
    listed = list(found.values()) if file else [found[id] for id in sorted(found)]
    has_more = 0 < limit < len(listed)
    if has_more:
        listed = [found[id] for id in sorted(found)[-limit:]]
    if json:
        print_json([{"items": [each.model_dump(mode="json") for each in listed]}])
    elif listed:
        headings = ["id", "workload", "device", "time", "gain", "date", "notes"]
        print_table(headings, [_row(each) for each in listed])
    else:
        notes.print(f"no record answers {file}" if file else "there are no records")
    if has_more:
        notes.print(f"These are the newest {limit} records. --limit 0 lists them all.")


def _row(record: Record) -> list[object]:
    flags = {
        "emulated": record.emulated,
        "disturbed": record.disturbed,
        "superseded": record.superseded and record.withdrawn is None,
        f"withdrawn: {record.withdrawn}": record.withdrawn is not None,
    }
    return [
        f"{record.id} *" if record.preferred else record.id,
        record.description,
        record.device,
        duration(record.latency_us),
        gain(record.latency_us, record.default_latency_us),
        record.created_at.date(),
        ", ".join(flag for flag, holds in flags.items() if holds),
    ]


def withdraw(
    context: typer.Context,
    id: _Id,
    reason: Annotated[str, o.option("reason", "Why, for whoever finds the record later.")],
    server: o.Server = None,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Take a record back. It answers no lookup and is not exported; the next best answers."""
    with _connect(context, server, db) as service:
        _report(service, "withdrew", service.withdraw(id, reason), json)


def restore(
    context: typer.Context, id: _Id, server: o.Server = None, db: o.Db = None, json: o.Json = False
) -> None:
    """Let a withdrawn record answer lookups again."""
    with _connect(context, server, db) as service:
        _report(service, "restored", service.restore(id), json)


def _report(service: Client | Embedded, verb: str, record: Record, json: bool) -> None:
    if json:
        print_json([record.model_dump(mode="json")])
        return
    print(f"{verb} record {record.id}: {record.description} on {record.device}")
    found = service.lookup(record.workload, record.device, False)
    if found and found.record:
        print(f"a lookup now gives record {found.record.id}, {duration(found.record.latency_us)}")
    else:
        print("a lookup now finds no record")


def export_records(
    context: typer.Context,
    archive: Annotated[str | None, typer.Argument(help="The zip file to write.")] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="The same, as an option.")
    ] = None,
    device: _DeviceKey = None,
    server: o.Server = None,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Write the records that lookups may give, with their bundles, to one file."""
    name = archive or output
    if not name or Destination.checked(name, several=False).is_folder:
        raise typer.BadParameter("name the file to write")
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _connect(context, server, db) as service:
        count = service.export_records(path, device)
    print(jsonlib.dumps({"exported": count}) if json else f"wrote {count} records to {path}")


def import_records(
    context: typer.Context,
    archive: Annotated[
        Path, typer.Argument(help="A file that `export` wrote. Bundles are code: trust its source.")
    ],
    server: o.Server = None,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Add an archive's records, all or none. Doing it twice adds nothing.

    A service takes the worker token for this, and an archive of up to 256 MiB.
    """
    with _connect(context, server, db) as service:
        imported = service.import_records(archive)
    if json:
        print(imported.model_dump_json())
    else:
        print(f"added {imported.added} records; {imported.present} were there already")


def _connect(
    context: typer.Context, server: str | None, db: str | None
) -> AbstractContextManager[Client | Embedded]:
    """--db on the command line outranks WARPTUNE_SERVER, so that no other database is changed."""
    from warptune_service.cli.embedded import connect

    sources = {name: context.get_parameter_source(name) for name in ("db", "server")}
    named = {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}
    if len(named) == len(sources):
        raise InputError("server", "cannot be given with --db")
    return connect(None if "db" in named else server, db)


def prune(
    dry_run: Annotated[bool, o.option("dry-run", "Only say what would be deleted.")] = False,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Delete finished batches, and superseded records with their bundles.

    Every trial stays, and so does whatever a lookup could give, even after a withdrawal.
    """
    from warptune_service.store import pruning
    from warptune_service.store.database import Database

    with closing(Database(db)) as database:
        pruned = pruning.prune(database, dry_run=dry_run)
    if json:
        print_json([{**asdict(pruned), "dry_run": dry_run}])
        return
    print(
        f"{'would delete' if dry_run else 'deleted'} {pruned.batches} finished batches, "
        f"{pruned.records} superseded records and {pruned.bundles} bundles "
        f"({pruned.bundle_bytes / 2**20:.1f} MiB) from {database}"
    )
