"""`warptune tune`."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warptune import api, read_workloads
from warptune_service.cli import options as o
from warptune_service.cli.output import (
    Destination,
    duration,
    gain,
    notes,
    print_json,
    print_result,
    print_table,
    record_lines,
    share_of_limit,
)
from warptune_service.cli.watching import Work, watch
from warptune_service.importers import reading
from warptune_service.importers.options import ModelOptions

if TYPE_CHECKING:
    from warptune import Client
    from warptune_service.cli.embedded import Embedded


def tune(
    file: o.File,
    target: o.Device = None,
    trials: Annotated[
        int | None,
        o.option(
            "trials", "For each workload, or for a whole model. By default, until it converges."
        ),
    ] = None,
    time_limit: Annotated[
        float | None, o.option("time-limit", "Seconds, finalists included, shared in the same way.")
    ] = None,
    seed: Annotated[int | None, o.option("seed", "For the search.")] = None,
    output: o.Output = None,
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
    """Search for the fastest correct kernels, and keep them. Ctrl-C keeps the best so far."""
    started_at = time.monotonic()  # reading a model can take seconds of its time limit
    from warptune_service.cli.embedded import connect

    model = reading.extract(
        file, ModelOptions.parse(dtype, batch, dim, fuse, tensor_parallel, epilogues, quantize)
    )
    listed = list(model.counts) if model else read_workloads(file)
    workloads = list(dict.fromkeys(listed))
    budget: dict[str, Any] = {
        "target": target,
        "trials": trials,
        "time_limit_s": time_limit,
        "seed": seed,
    }
    api.TaskRequest(workload=workloads[0], **budget)
    destination = (
        Destination.checked(output, several=bool(model) or len(listed) > 1) if output else None
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with connect(server, db, started_at) as service:
        if model:
            notes.print("\n".join(model.notes()))
            job = service.submit_job(model.counts.items(), name=file.name[:200], **budget)
            run_to_end(service, [job.summary])
            job = service.refresh(job)
            tasks = job.tasks
        else:
            tasks = run_to_end(
                service, [partial(service.submit, each, **budget) for each in workloads]
            )
        files = [
            destination.write(t.workload, service.download(t.best))
            if destination and t.best
            else []
            for t in tasks
        ]
    if json:
        shown = [
            {**task.model_dump(mode="json"), "files": own}
            for task, own in zip(tasks, files, strict=True)
        ]
        print_json(
            [{**job.model_dump(mode="json"), "tasks": shown, **model.notes_json()}]
            if model
            else shown
        )
    elif model:
        _print_job(job, output)
    else:
        _print_tasks(tasks, files)
    _warn_if_disturbed(tasks)
    unfinished = [task for task in tasks if task.state != "done"]
    for task in unfinished:
        notes.print(f"{task.description}: {task.state}{f': {task.reason}' if task.reason else ''}")
    raise typer.Exit(1 if unfinished else 0)


def run_to_end(service: Client | Embedded, submissions: list[Callable[[], Work]]) -> list[Work]:
    works: list[Work] = []
    try:
        for submit in submissions:
            works.append(submit())
        notes.print(f"tuning on {works[0].device or 'the first worker that attaches'}")
        watch(works, service.refresh)
    except KeyboardInterrupt:
        if len(works) < len(submissions):
            raise
        notes.print("stopping; the best so far is kept")
    finally:
        works[:] = [each if each.finished else service.cancel(each) for each in works]
    if not all(each.finished for each in works):
        notes.print("assembling the records of ranges; Ctrl-C again leaves without them")
        with suppress(KeyboardInterrupt):
            watch(works, service.refresh)
    return works


def _warn_if_disturbed(tasks: list[api.Task]) -> None:
    if disturbed := [task for task in tasks if task.best and task.best.disturbed]:
        which = disturbed[0].description if len(disturbed) == 1 else f"{len(disturbed)} workloads"
        notes.print(
            f"warning: the timing of {which} was disturbed: something else was using the device. "
            "The kernels are correct, but may not be the fastest. Tune again when it is quiet."
        )


def _print_tasks(tasks: list[api.Task], files: list[list[str]]) -> None:
    for task, own in zip(tasks, files, strict=True):
        failed = task.trials_done - task.trials_by_status.get("ok", 0)
        found = record_lines(task.best) if task.best else {"device": task.device}
        trials = (
            f"{task.trials_done}, of which {failed or 'none'} failed" if task.trials_done else None
        )
        print_result(task.description, {**found, "trials": trials, "wrote": ", ".join(own)})


def _print_job(job: api.Job, output: str | None) -> None:
    stages = [name.replace("_", " ") for name in api.TimeSpent.model_fields]
    times = _times(job.total_us, job.default_total_us, job.disturbed)
    total = ["whole model", "", job.trials_done, *times, "", *_seconds(job.time_spent)]
    print_table(
        ["workload", "count", "trials", "best", "gain", "of limit", *stages],
        [*map(_task_row, job.tasks), total],
    )
    note = " (emulated, so these are not real times)" if job.emulated else ""
    print(f"on {job.device}{note}")
    if output:
        print(f"wrote {sum(task.best is not None for task in job.tasks)} bundles to {output}")


def _task_row(task: api.Task) -> list[object]:
    return [
        task.description,
        f"{task.weight:g}",
        task.trials_done,
        *_times(task.latency_us, task.default_latency_us, task.disturbed),
        share_of_limit(task.best),
        *_seconds(task.time_spent),
    ]


def _times(best_us: float | None, default_us: float | None, disturbed: bool) -> list[str]:
    return [duration(best_us), "disturbed" if disturbed else gain(best_us, default_us)]


def _seconds(spent: api.TimeSpent) -> list[str]:
    return [f"{value:.1f}" for _, value in spent]
