"""Fills a database with made-up trials and records, for benchmarks of the service itself."""

from random import Random

import sqlalchemy as sa

from warptune import api, parse_workload
from warptune_compiler.space import ESTIMATE
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space
from warptune_service.store import bundles, fleet, keys, tables, work
from warptune_service.store.states import BatchState, TaskState
from warptune_workers.devices import Device

DEVICE = Device("stand-in", "Stand-in", "cuda", False, parse_target("sm_90"), "none", 80 << 30)
TRIALS_EACH = 500


def workload(number):
    sizes = {"m": 512 + 8 * (number % 400), "n": 512 + 8 * (number // 400), "k": 1024}
    return parse_workload({"op": "batch_matmul", **sizes, "dtype": "float16"})


def made_up_time(space, schedule, rng):
    return space.family(schedule.template).features(schedule.knobs)[ESTIMATE] * rng.uniform(1, 1.3)


def add_trials(database, count):
    space, rng = search_space(workload(0), DEVICE.target), Random(0)
    schedules = dict.fromkeys(space.sample(rng) for _ in range(TRIALS_EACH * 2))
    texts = dict.fromkeys(("message", "source_hash", "toolchain", "driver"), "")
    seconds = dict.fromkeys(("build_s", "check_s", "measure_s"), 0.0)
    rows = [
        {
            "position": i,
            "schedule": each.to_json(),
            "latency_us": made_up_time(space, each, rng),
            "status": "ok",
            "created_at": 0,
            **texts,
            **seconds,
        }
        for i, each in zip(range(TRIALS_EACH), schedules, strict=False)
    ]
    for number in range(count // TRIALS_EACH):
        with database.writing() as connection:
            fleet.note_device(connection, fleet.device_row(DEVICE))
            job = work.create(
                connection,
                {"device": DEVICE.key, "seed": 0, "listed": False},
                [api.JobItem(workload=workload(number))],
            )
            task = connection.scalar(
                sa.select(tables.tasks.c.id).where(tables.tasks.c.job_id == job)
            )
            work.end_task(connection, task, TaskState.DONE)
            shared = {"task_id": task, "bucket": 0, "device": DEVICE.key}
            batch = tables.batches.insert().values(
                **shared,
                kind="trials",
                state=BatchState.CLOSED,
                workload={},
                schedules=[],
                predictions=[],
            )
            batch_id = connection.scalar(batch.returning(tables.batches.c.id))
            connection.execute(
                tables.trials.insert(), [{**row, **shared, "batch_id": batch_id} for row in rows]
            )
            connection.execute(
                tables.trial_counts.insert().values(
                    task_id=task, status="ok", trials=len(rows), **seconds
                )
            )


def add_records(database, numbers):
    schedule = search_space(workload(0), DEVICE.target).default.to_json()
    with database.writing(timeouts=False) as connection:
        bundle = bundles.keep_bundle(connection, b"stand-in")
        shared = {
            "device": DEVICE.key,
            "bundle": bundle,
            "schedule": schedule,
            "tf32": False,
            "latency_us": 1,
            "error": 0,
            "created_at": 0,
        }
        filed = [
            {
                "workload": w.to_json(),
                "lookup_key": keys.lookup_key(w),
                "family": w.family,
                **shared,
            }
            for w in map(workload, numbers)
        ]
        connection.execute(tables.records.insert(), filed)
        connection.exec_driver_sql("ANALYZE")
