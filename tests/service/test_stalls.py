"""Database faults that are slower than a crash. Each ends in recovery, or names its cause."""

import resource
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.making import matmul
from tests.service.filing import file_record
from tests.service.fleet import Fleet
from tests.service.servers import WARPTUNE, PgBouncer, Process, Service, free_port
from tests.waiting import until
from warptune import ServiceError, api
from warptune_service.errors import DatabaseDamaged
from warptune_service.health import Health
from warptune_service.store.database import Database
from warptune_service.store.tables import records

CANNOT_GROW = "cannot grow, or its disk is failing"


def is_inside_a_submit(connection):
    query = """
        SELECT count(*) FROM pg_locks JOIN pg_database ON pg_database.oid = pg_locks.database
        WHERE datname = current_database() AND relation = 'searches'::regclass
          AND mode = 'RowExclusiveLock'
    """
    return connection.execute(query).fetchone()[0]


def test_a_service_frozen_in_a_submit_gives_way_to_the_other(fleet):
    frozen = fleet.service
    until(lambda: "coordinating" in frozen.log)
    fleet.service = fleet.serve(free_port())
    items = [(matmul(8, 8, k), 1) for k in range(1, api.MAX_JOB_ITEMS + 1)]
    with psycopg.connect(fleet.db, autocommit=True) as connection, ThreadPoolExecutor() as threads:
        large = threads.submit(frozen.client.submit_job, items, "absent")
        until(lambda: is_inside_a_submit(connection))
        frozen.signal_all(signal.SIGSTOP)
        try:
            small = threads.submit(fleet.submit, trials=2)
            until(lambda: "locked by another process" in fleet.health().get("detail", ""))
            assert small.result().state == "queued"
            until(lambda: "coordinating" in fleet.service.log)
            until(lambda: fleet.health()["status"] == "ok")
        finally:
            frozen.signal_all(signal.SIGCONT)
        assert len(large.result().tasks) == len(items)  # the client sent it again
    assert len(fleet.service.items("/v1/jobs")) == 1
    until(lambda: "another service has taken over" in frozen.log)


def test_a_writer_that_stops_inside_a_statement_is_ended(postgres):
    """PostgreSQL's own timeouts do not apply while it waits for the rest of a pipeline."""
    url = postgres.new_database()
    with (
        closing(Database(url)) as database,
        closing(psycopg.connect(url, application_name="warptune")) as stalled,
    ):
        stalled.execute("LOCK jobs")
        stalled.pgconn.enter_pipeline_mode()
        stalled.pgconn.send_query_params(b"SELECT txid_current()", None)
        stalled.pgconn.send_flush_request()
        stalled.pgconn.flush()

        def is_alive():
            database.end_stalled_writers()
            with database.reading() as connection:
                query = f"SELECT 1 FROM pg_stat_activity WHERE pid = {stalled.info.backend_pid}"
                return connection.exec_driver_sql(query).scalar()

        assert is_alive()
        until(lambda: not is_alive())


def test_two_services_work_through_pgbouncer_and_one_coordinates(postgres, redis, tmp_path):
    with ExitStack() as exits, ThreadPoolExecutor(10) as threads:
        fleet = Fleet(
            exits.enter_context(PgBouncer(postgres, tmp_path)).new_database(),
            redis,
            exits,
            WARPTUNE_LEASE_S="20",  # so that a slow machine causes no change of coordinator
        )
        services, _ = [fleet.service, fleet.serve(free_port())], fleet.attach()
        task = fleet.submit(trials=2)
        answers = threads.map(lambda each: each.http.get(f"/v1/tasks/{task.id}"), services * 15)
        assert [each.status_code for each in answers] == [200] * 30
        fleet.assert_ends_whole(task)
        assert sum("INFO coordinating" in each.log for each in services) == 1
        assert not any("Traceback" in each.log for each in services)


def test_the_first_requests_after_postgresql_restarts_succeed(fleet, postgres):
    paths = ["/v1/tasks"] * 8 + ["/healthz"]
    with ThreadPoolExecutor(len(paths)) as threads:
        list(threads.map(fleet.service.http.get, paths))  # so that the pool has connections
        postgres.crash()
        try:
            until(lambda: fleet.health().get("detail") == "the database is not available")
        finally:
            postgres.start()
        assert {each.status_code for each in threads.map(fleet.service.http.get, paths)} == {200}


def limit_files(process, size):
    """SQLite's log only grows until it has thousands of pages, so a low limit fails each write."""
    process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_tune_ends_when_sqlite_cannot_grow(tmp_path):
    (tmp_path / "task.json").write_text(matmul(32, 32, 24).model_dump_json())
    options = ["--target", "cpu", "--trials", 500, "--db", tmp_path / "full.db"]
    with Process([*WARPTUNE, "tune", tmp_path / "task.json", *options]) as tune:
        until(lambda: "500 trials" in tune.log)
        limit_files(psutil.Process(tune.popen.pid), 1 << 16)
        assert tune.popen.wait() == 1
        assert CANNOT_GROW in tune.log.splitlines()[-1]
        assert "Traceback" not in tune.log


def test_a_service_says_that_sqlite_cannot_grow_and_goes_on_when_it_can(tmp_path):
    with Service(tmp_path / "full.db") as service:
        task = service.client.submit(matmul(32, 32, 24), "cpu", trials=8)
        until(lambda: service.client.refresh(task).state == "running")
        writers = [psutil.Process(service.popen.pid), *service.family()[0].children()]
        for each in writers:
            limit_files(each, 1 << 16)
        until(lambda: CANNOT_GROW in (service.client.refresh(task).reason or ""))
        health = service.http.get("/healthz")
        assert (health.status_code, CANNOT_GROW in health.json()["detail"]) == (503, True)
        with pytest.raises(ServiceError, match=CANNOT_GROW):
            service.client.submit(matmul(8, 8, 8))

        for each in writers:
            limit_files(each, resource.RLIM_INFINITY)
        ended = service.client.wait(task, timeout=120)
        assert (ended.state, ended.trials_by_status) == ("done", {"ok": 8})
        until(lambda: service.http.get("/healthz").is_success)


@pytest.fixture
def sound(tmp_path):
    """An SQLite file with a record."""
    with closing(Database(str(tmp_path / "records.db"))) as database:
        file_record(database, matmul(8, 8, 8), 1.0)
    return tmp_path / "records.db"


def test_commands_say_that_a_page_is_damaged(sound, cli):
    with closing(sqlite3.connect(sound)) as raw:
        (page,) = raw.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'records'"
        ).fetchone()
        (size,) = raw.execute("PRAGMA page_size").fetchone()
    with sound.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    for command in (["best", matmul(8, 8, 8).to_json()], ["export", "out.zip"], ["doctor"]):
        done = cli(*command, "--db", sound, status=1)
        assert f"{sound} is damaged" in done.stderr + done.stdout
    assert not Path("out.zip").exists()


@pytest.mark.parametrize("garbage", [b"}}}}", b"\xff\xfe\xff\xfe"])
def test_a_damaged_value_is_reported_and_fails_the_health_check(sound, garbage):
    sound.write_bytes(sound.read_bytes().replace(b'"op"', garbage))
    with closing(Database(str(sound))) as database:
        with pytest.raises(DatabaseDamaged), database.reading() as connection:
            connection.execute(records.select()).all()
        assert "is damaged" in Health(database).check().database


def test_health_notices_that_nobody_coordinates(database, monkeypatch):
    monkeypatch.setenv("WARPTUNE_LEASE_S", "1")
    health = Health(database)
    assert "no service is coordinating" in until(lambda: health.check().coordinator)
