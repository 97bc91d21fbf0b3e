"""The life of a record, on SQLite and on PostgreSQL."""

import io
import shutil
import sqlite3
import zipfile
from contextlib import closing

import pytest
import sqlalchemy as sa

import warptune
from tests.making import ROOT, gemv, matmul, span
from tests.service.filing import file_record
from tests.service.scripted import ScriptedWorker, kernel
from warptune import BundleError, InputError, ServiceError, api
from warptune.internal.zips import unpacked_bytes
from warptune_service.store import archive, progress, pruning, record_list, searching, tables, work
from warptune_service.store.database import Database
from warptune_service.store.paging import Paging
from warptune_service.store.states import TaskState
from warptune_service.tuning_service import TuningService
from warptune_workers.node.protocol import BatchResult

WORKLOAD = matmul(8, 8, 8)
BAD = api.Withdrawal(reason="it is slow in production")


@pytest.fixture
def worker(database):
    return ScriptedWorker(database)


@pytest.fixture
def elsewhere(tmp_path):
    with closing(Database(str(tmp_path / "elsewhere.db"))) as database:
        yield ScriptedWorker(database)


def answer(worker):
    """The time of the record that a lookup gives."""
    try:
        found = worker.service.lookup(api.LookupRequest(workload=WORKLOAD, target="cpu"))
    except ServiceError as error:
        assert error.status == 404
        return None
    assert found.record.preferred
    assert warptune.load(worker.service.record_bundle(found.record.id)).workload == WORKLOAD
    return found.record.latency_us


def withdraw_the_answer(worker):
    found = worker.service.lookup(api.LookupRequest(workload=WORKLOAD, target="cpu"))
    return worker.service.withdraw(found.record.id, BAD)


def move(source, destination):
    file = io.BytesIO()
    archive.export_records(source.database, file)
    imported = archive.import_records(destination.database, file, "archive")
    return imported.added, imported.present


def count(database, table):
    with database.reading() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def test_no_disturbed_time_displaces_a_quiet_one_in_a_task(worker):
    task = worker.submit(WORKLOAD)
    first = worker.trials(task, {1: 8000, 2: 70}, disturbed=True)
    assert (first.latency_us, first.disturbed, first.default_latency_us) == (70, True, None)
    quiet = worker.trials(task, {3: 90})
    assert (quiet.latency_us, quiet.disturbed, quiet.default_latency_us) == (90, False, None)
    assert worker.trials(task, {4: 60}, disturbed=True) == quiet
    assert worker.finalists(task, {3: 85, 4: 50, 1: 8000}, disturbed=True) == quiet


def test_quiet_finalists_mend_a_disturbed_search(worker):
    task = worker.submit(WORKLOAD)
    worker.trials(task, {1: 8000, 2: 70}, disturbed=True)
    assert worker.service.task(task.id).disturbed
    best = worker.finalists(task, {2: 75, 1: 80})
    assert (best.latency_us, best.default_latency_us, best.disturbed) == (75, 80, False)
    assert not worker.service.task(task.id).disturbed


def test_no_disturbed_record_displaces_a_quiet_one_even_after_a_move(worker, elsewhere):
    worker.trials(worker.submit(WORKLOAD), {1: 50}, disturbed=True)
    elsewhere.trials(elsewhere.submit(WORKLOAD), {1: 90})
    assert (answer(worker), move(worker, elsewhere), answer(elsewhere)) == (50, (1, 0), 90)
    assert (move(elsewhere, worker), answer(worker)) == ((1, 1), 90)
    moved = elsewhere.service.record(2)
    assert (moved.disturbed, moved.timed_from, moved.preferred) == (True, "cache", False)


@pytest.mark.parametrize("default_is_disturbed", [False, True])
def test_no_gain_is_worked_out_between_a_quiet_time_and_a_disturbed_one(
    worker, database, default_is_disturbed
):
    items = [api.JobItem(workload=gemv(span(1, 2), 8, 8))]
    job = worker.service.submit_job(api.JobRequest(items=items))
    flags = {"default_disturbed": default_is_disturbed, "best_disturbed": not default_is_disturbed}
    with database.writing() as connection:
        searching.update(connection, (1, 0), best_us=2.0, default_us=3.0)
        searching.update(connection, (1, 1), best_us=4.0, default_us=12000.0, **flags)
    job = worker.service.job(job.id)
    assert (job.tasks[0].latency_us, job.tasks[0].default_latency_us) == (3, None)
    assert (job.default_total_us, job.timed_default_us, job.timed_us) == (None, 3, 3)


def test_a_task_and_its_job_show_the_time_of_the_record_that_stands(worker):
    items = [api.JobItem(workload=WORKLOAD, weight=2)]
    job = worker.service.submit_job(api.JobRequest(items=items))
    worker.trials(job.tasks[0], {1: 14000, 2: 2.4})

    def shown():
        (task,) = (latest := worker.service.job(job.id)).tasks
        return task.latency_us, latest.total_us, task.winner_withdrawn, task.why_no_record

    assert shown() == (2.4, 4.8, False, None)
    winner = withdraw_the_answer(worker)
    assert shown() == (14000, 28000, True, None)
    withdraw_the_answer(worker)
    assert shown() == (None, None, True, "its record was withdrawn")
    worker.service.restore(winner.id)
    assert shown() == (2.4, 4.8, False, None)


def test_the_next_best_answers_for_a_withdrawn_record(worker):
    task, other = worker.submit(WORKLOAD), worker.submit(WORKLOAD)
    worker.trials(task, {1: 40, 2: 20, 3: 10})
    worker.finalists(task, {3: 11, 1: 40})
    worker.trials(other, {1: 30})
    withdrawn = [withdraw_the_answer(worker) for _ in range(4)]
    assert [each.latency_us for each in withdrawn] == [11, 20, 30, 40]  # 10 is the same as 11
    assert answer(worker) is None
    assert {(each.withdrawn, each.preferred) for each in withdrawn} == {(BAD.reason, False)}
    assert worker.service.task(task.id).best is None
    assert worker.service.restore(withdrawn[1].id).withdrawn is None
    assert answer(worker) == 20
    assert worker.service.restore(withdrawn[0].id) == worker.service.task(task.id).best
    assert (answer(worker), worker.service.record(withdrawn[1].id).superseded) == (11, True)


def test_a_withdrawn_kernel_stays_so_when_it_is_timed_or_imported_again(worker, elsewhere):
    task = worker.submit(WORKLOAD)
    worker.trials(task, {1: 40, 2: 20})
    move(worker, elsewhere)
    withdraw_the_answer(worker)
    assert worker.finalists(task, {2: 21, 1: 41}).schedule == kernel(1)
    assert (move(elsewhere, worker), answer(worker)) == ((0, 1), 40)
    withdraw_the_answer(worker)
    assert archive.export_records(worker.database, io.BytesIO()) == 0


def test_a_kernel_that_fails_its_second_check_never_answers(worker):
    task = worker.submit(WORKLOAD)
    worker.trials(task, {1: 40, 2: 20, 3: 10})
    worker.finalists(task, {3: None, 2: 21, 1: 41})
    withdraw_the_answer(worker)
    assert answer(worker) == 40
    withdraw_the_answer(worker)
    other = worker.submit(WORKLOAD)
    worker.trials(other, {1: 40, 2: 20})
    assert (worker.finalists(other, {2: None, 1: None}), answer(worker)) == (None, None)
    assert worker.service.task(other.id).state == "failed"


def test_failed_finalists_of_the_first_release_become_withdrawn(tmp_path):
    path = shutil.copy(ROOT / "tests" / "fixtures" / "revision_0001.db", tmp_path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE records SET superseded = 1")
    with closing(Database(path)) as database:
        assert "failed their second check" in TuningService(database, []).record(1).withdrawn


def range_with_one_winner(service):
    task = service.submit_task(api.TaskRequest(workload=gemv(span(1, 4), 8, 8), target="cpu"))
    with service.database.writing() as connection:
        searching.update(connection, (task.id, 1), best_us=5.0, best_schedule=kernel(2))
    return task


def test_a_service_assembles_the_range_that_a_command_has_left(worker, database):
    command = TuningService(database, [worker.device], owner="a tune that has exited")
    task = command.cancel_task(range_with_one_winner(command).id)
    assert (task.state, task.finished, worker.waiting()) == ("cancelled", True, [])
    work.adopt_assemblies(database)
    (batch,) = map(worker.claim, worker.waiting())
    assert (batch.kind, batch.schedules) == ("assembly", {0: {}, 1: kernel(2), 2: {}})
    assert not worker.service.task(task.id).finished
    worker.queue.close(BatchResult(lease=batch.lease, verdict="failed", message="it is wrong"))
    task = worker.service.task(task.id)
    assert (task.finished, task.reason) == (True, "no record was assembled: it is wrong")


def test_a_failed_range_is_assembled_unless_its_finalists_were_wrong(worker, database):
    worker.finalists(range_with_one_winner(worker.service), {1: None})
    assert worker.waiting() == []
    task = range_with_one_winner(worker.service)
    with database.writing() as connection:
        work.end_task(connection, task.id, TaskState.FAILED, "one bucket has no schedule")
    assert [worker.claim(each).kind for each in worker.waiting()] == ["assembly"]


def test_a_damaged_bundle_is_never_served_and_an_import_repairs_it(worker, elsewhere):
    job = worker.service.submit_job(api.JobRequest(items=[api.JobItem(workload=WORKLOAD)]))
    record = worker.trials(job.tasks[0], {1: 40})
    job = worker.service.job(job.id)
    move(worker, elsewhere)
    cut = worker.service.record_bundle(record.id)[:-1]
    with worker.database.writing() as connection:
        connection.execute(tables.bundles.update().values(data=cut))
    for read in (
        lambda: worker.service.record_bundle(record.id),
        lambda: archive.export_records(worker.database, io.BytesIO()),
        lambda: archive.write_bundles(worker.database, io.BytesIO(), job),
    ):
        with pytest.raises(BundleError, match=r"record 1: .* is damaged.*warptune withdraw 1"):
            read()
    assert (move(elsewhere, worker), answer(worker)) == ((0, 1), 40)


def test_the_bundles_of_an_archive_count_towards_its_limit(worker, elsewhere, monkeypatch):
    record = elsewhere.trials(elsewhere.submit(WORKLOAD), {1: 40})
    archive.export_records(elsewhere.database, file := io.BytesIO())
    bundle = zipfile.ZipFile(io.BytesIO(elsewhere.service.record_bundle(record.id)))
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", unpacked_bytes(bundle) - 1)
    with pytest.raises(InputError, match="nothing was imported: with its bundles, it unpacks to"):
        archive.import_records(worker.database, file, "archive")


def test_pruning_keeps_every_trial_and_the_answer_after_a_withdrawal(worker, database):
    task, running = worker.submit(WORKLOAD), worker.submit(WORKLOAD)
    worker.trials(running, {1: 300, 2: 200, 3: 100})
    worker.trials(task, {1: 50, 2: 40})
    worker.service.withdraw(worker.trials(task, {3: 30}).id, BAD)
    worker.trials(task, {4: 20, 5: 10})
    worker.finalists(task, {5: 11, 1: 50})
    worker.service.cancel_task(task.id)

    def counts():
        return [count(database, each) for each in (tables.batches, tables.records, tables.bundles)]

    foreseen = pruning.prune(database, dry_run=True)
    assert counts() == [5, 9, 9]
    assert pruning.prune(database) == foreseen
    assert (foreseen.batches, foreseen.records, foreseen.bundles) == (3, 3, 3)
    assert counts() == [2, 6, 6]
    assert pruning.prune(database) == pruning.Pruned(0, 0, 0, 0)
    assert (answer(worker), withdraw_the_answer(worker).latency_us, answer(worker)) == (11, 11, 20)
    worker.trials(running, {4: 90})
    assert count(database, tables.trials) == 9


def test_records_are_searched_sorted_and_counted(worker, database):
    for workload, latency_us, default_us in [
        (WORKLOAD, 3.0, 9.0),
        (matmul(8, 8, 9), 1.0, 2.0),
        (WORKLOAD, 2.0, None),
    ]:
        file_record(database, workload, latency_us, default_latency_us=default_us)

    def ids(newest_first=False, **selection):
        found, cursor = [], None
        while True:
            with database.reading() as connection:
                paging = Paging(2, cursor, newest_first)
                page = record_list.page(connection, paging, record_list.Selection(**selection))
            found, cursor = found + [each.id for each in page.items], page.next
            if cursor is None:
                assert page.total == len(found)
                return found

    assert (ids(), ids(sort="latency"), ids(True, sort="gain")) == ([1, 2, 3], [2, 3, 1], [1, 2, 3])
    assert (ids(sort="description"), ids(words="FLOAT32 8x8x8")) == ([1, 3, 2], [1, 3])
    matching = worker.service.answering(api.MatchRequest(workload=WORKLOAD))
    assert [(each.id, each.preferred) for each in matching] == [(3, True), (1, False)]
    worker.service.withdraw(3, BAD)
    assert (ids(), ids(everything=True)) == ([1, 2], [1, 2, 3])


def test_a_search_matches_whole_numbers_and_any_name_of_a_type(database):
    for workload in (WORKLOAD, matmul(128, 8, 80, "float16"), matmul(8, 8, 16, "bfloat16")):
        file_record(database, workload)
    expected = {
        "8x8x8": [1],
        "8x8": [1, 3],
        "8\N{MULTIPLICATION SIGN}80": [2],
        "16": [3],
        "float16": [2],
        "FP16": [2],
        "bf16": [3],
        "mat 128": [2],
        "(": [],
    }
    with database.reading() as connection:
        for words, ids in expected.items():
            page = record_list.page(connection, Paging(), record_list.Selection(words=words))
            assert [each.id for each in page.items] == ids, words


def test_a_jobs_summary_has_its_tasks_sums(worker, database):
    items = [api.JobItem(workload=matmul(8, 8, k), weight=k) for k in (8, 9)]
    job = worker.service.submit_job(api.JobRequest(items=items, target="cpu"))
    worker.trials(job.tasks[0], {1: 10, 2: 5})
    assert worker.service.job_summary(job.id).total_us is None
    worker.trials(job.tasks[1], {1: 100}, disturbed=True)
    worker.service.cancel_task(job.tasks[0].id)
    with database.reading() as connection:
        (summary,) = progress.job_summary_page(connection, Paging()).items
    assert (summary.trials_done, summary.total_us, summary.disturbed) == (3, 8 * 5 + 9 * 100, True)
    assert summary.tasks_by_state == {"cancelled": 1, "queued": 1}


def test_cancelling_takes_as_many_statements_for_a_large_job_as_for_a_small(worker, database):
    def statements_to_cancel(tasks):
        items = [api.JobItem(workload=matmul(8, 8, k + 1)) for k in range(tasks)]
        job = worker.service.submit_job(api.JobRequest(items=items, target="cpu"))
        before = len(statements)
        assert worker.service.cancel_job(job.id).tasks_by_state == {"cancelled": tasks}
        return len(statements) - before

    statements = []
    sa.event.listen(database.engine, "before_cursor_execute", lambda *_: statements.append(1))
    assert statements_to_cancel(100) == statements_to_cancel(2) > 0
