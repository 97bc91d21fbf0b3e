"""The `warptune` command. Each subcommand imports what it needs, so that the others start fast."""

from __future__ import annotations

import json
import sys
import warnings

import typer
from pydantic import ValidationError

from warptune import __version__
from warptune.errors import InputError, WarptuneError
from warptune.internal.normalize import first_problem
from warptune_compiler.space import ScheduleError
from warptune_service.cli import (
    compiling,
    doctor,
    extracting,
    fleet,
    lookup,
    optimizing,
    records,
    tuning,
)

app = typer.Typer(
    help="Find the fastest correct kernel for an operator, a shape and a device.",
    no_args_is_help=True,
    rich_markup_mode=None,  # its tables show a type for every flag, and wrap text into slivers
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    tuning.tune,
    optimizing.optimize,
    lookup.best,
    records.records,
    records.withdraw,
    records.restore,
    records.prune,
    compiling.build,
    compiling.check,
    extracting.extract,
    fleet.serve,
    fleet.worker,
    doctor.doctor,
):
    app.command()(command)
app.command("export")(records.export_records)
app.command("import")(records.import_records)


@app.callback(invoke_without_command=True)
def _options(version: bool = typer.Option(False, "--version", help="Print the version.")) -> None:
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    try:
        app(prog_name="warptune")
    except ValidationError as error:
        _fail(first_problem(error))
    except ScheduleError as error:
        _fail(InputError("schedule", str(error)))
    except (WarptuneError, OSError) as error:
        _fail(error)


def _fail(error: Exception) -> None:
    print(f"error: {error}", file=sys.stderr)
    if "--json" in sys.argv:
        print(json.dumps({"error": str(error), "field": getattr(error, "field", None)}))
    sys.exit(2 if isinstance(error, InputError) else 1)
