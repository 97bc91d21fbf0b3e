"""What searches and fallbacks learn from a device's stored trials and records."""

from contextlib import closing

import sqlalchemy as sa

from tests.making import matmul, span
from tests.service.filing import file_record
from warptune import api
from warptune.internal.bundle import Bundle
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import search_space
from warptune_service import learning
from warptune_service.coordinator import neighbours
from warptune_service.fallback import nearest_records
from warptune_service.store import fleet, tables, work
from warptune_service.tuning_service import TuningService, own_devices
from warptune_tuner.prior import first_pick
from warptune_tuner.search import Search
from warptune_workers.devices import cpu_device

CPU = cpu_device()
NEW = matmul(40, 40, 40)


def with_rows(workload, rows):
    return search_space(workload, CPU.target).complete(Schedule("cpu_matmul", {"rows": rows}))


def file_trials(database, workload, times, bucket=0, disturbed=False):
    """`times` maps schedules to latencies, and to None for failures."""
    texts = dict.fromkeys(("message", "source_hash", "toolchain", "driver"), "")
    seconds = dict.fromkeys(("build_s", "check_s", "measure_s"), 0.0)
    with database.writing() as connection:
        fleet.note_device(connection, fleet.device_row(CPU))
        options = {"device": CPU.key, "seed": 0, "listed": False}
        job = work.create(connection, options, [api.JobItem(workload=workload)])
        task = connection.scalar(sa.select(tables.tasks.c.id).where(tables.tasks.c.job_id == job))
        shared = {"task_id": task, "batch_id": task, "bucket": bucket, "device": CPU.key}
        for position, (schedule, latency_us) in enumerate(times.items()):
            trial = {
                "position": position,
                "schedule": schedule.to_json(),
                "latency_us": latency_us,
                "status": "ok" if latency_us else "crashed",
                "disturbed": disturbed,
                "created_at": 0,
            }
            connection.execute(tables.trials.insert().values(**shared, **trial, **texts, **seconds))
        counts = {"task_id": task, "status": "ok", "trials": len(times), **seconds}
        connection.execute(tables.trial_counts.insert().values(counts))


def file_history(database, best_rows, sizes=range(48, 80, 4), **options):
    """Searches in which one value of `rows` was three times as fast as the others."""
    for size in sizes:
        workload = matmul(size, 40, 40)
        tried = {*range(1, 7), search_space(workload, CPU.target).default.knobs["rows"]}
        times = {with_rows(workload, rows): 1 if rows == best_rows else 3 for rows in tried}
        file_trials(database, workload, times, **options)


def related(database, workload=NEW):
    with database.reading() as connection:
        return neighbours.related(connection, workload, CPU.key, CPU.target)


def test_the_model_overrules_the_estimate_and_the_nearest_record(database):
    file_history(database, best_rows=1)
    file_record(database, matmul(41, 40, 40), template="cpu_matmul", knobs={"rows": 5})
    file_record(database, matmul(76, 40, 40), template="cpu_matmul", knobs={"rows": 1})
    space = search_space(NEW, CPU.target)
    asked = Search(space, 0, related=related(database)).ask(len(space.families) + 1)
    assert asked[:-1] == space.defaults
    assert asked[-1].knobs["rows"] == 1 != space.default.knobs["rows"]
    with closing(TuningService(database, own_devices())) as service:
        found = service.lookup(api.LookupRequest(workload=NEW, target="cpu", fallback=True))
        bundle = Bundle.read(service.bundle(found.bundle_url.rpartition("/")[2]))
    assert (found.match, bundle.manifest.schedules[0]["knobs"]["rows"]) == ("nearest", 1)


def test_disturbed_times_teach_nothing(database):
    file_history(database, best_rows=1, disturbed=True)
    file_record(database, NEW, template="cpu_matmul", knobs={"rows": 1}, disturbed=True)
    assert (related(database).model, related(database).winners) == (None, [])
    file_history(database, best_rows=2, sizes=(90, 94, 98))
    assert first_pick(search_space(NEW, CPU.target), related(database)).knobs["rows"] == 2


def test_a_fallback_takes_a_disturbed_record_only_if_there_is_no_other(database):
    def rows_on_offer():
        with database.reading() as connection:
            tuned = nearest_records(connection, NEW, CPU.key, or_disturbed=True)
        return [schedule["knobs"]["rows"] for _, schedule in tuned]

    file_record(database, NEW, template="cpu_matmul", knobs={"rows": 1}, disturbed=True)
    assert rows_on_offer() == [1]
    file_record(database, matmul(41, 40, 40), template="cpu_matmul", knobs={"rows": 5})
    assert rows_on_offer() == [5]


def test_the_model_is_kept_until_the_trials_have_grown(database):
    file_history(database, best_rows=1)
    model = related(database).model
    file_history(database, best_rows=1, sizes=[90])
    assert related(database).model is model is not None
    file_history(database, best_rows=1, sizes=[94])
    assert related(database).model not in (model, None)


def test_old_failed_and_foreign_trials_are_taken_for_what_they_are(database):
    ranged = matmul(span(1, 64), 40, 40)
    part = buckets(ranged)[1].workload
    older = {name: value for name, value in with_rows(part, 2).knobs.items() if name != "unroll"}
    times = {
        with_rows(part, 4): None,
        Schedule("cpu_matmul", older): 2.0,
        Schedule("cpu_matmul", {"rows": 999}): 5.0,
        Schedule("gone", {}): 6.0,
    }
    file_trials(database, ranged, times, bucket=1)
    with database.reading() as connection:
        learned = learning.of_device(connection, CPU.key, CPU.target)
        other_device = learning.of_device(connection, "another", CPU.target)
    assert learned.winners == [(part, Schedule("cpu_matmul", older))]
    assert learned.model.templates == {"cpu_matmul"}
    assert (other_device.model, other_device.winners) == (None, [])
