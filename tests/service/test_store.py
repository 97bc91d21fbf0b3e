"""On SQLite and on PostgreSQL."""

import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import get_args

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import warptune
from tests.making import ROOT, assert_close, conv, gemv, matmul, problem, span
from tests.service.filing import file_record
from tests.workers.harness import in_emulator
from warptune import InputError, ServiceError, api
from warptune.internal.bundle import Bundle
from warptune_service.store import archive, record_list, tables, work
from warptune_service.store.database import Database
from warptune_service.store.paging import Paging
from warptune_service.store.states import TaskState, transition
from warptune_service.tuning_service import TuningService, own_devices

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def service(database):
    with closing(TuningService(database, own_devices())) as made:
        yield made


def look_up(service, workload, target="cpu", fallback=False):
    try:
        found = service.lookup(
            api.LookupRequest(workload=workload, target=target, fallback=fallback)
        )
    except ServiceError as error:
        assert error.status == 404
        return None
    return found.match, found.record and found.record.latency_us


def test_the_revisions_equal_the_tables(database):
    with database.reading() as connection:
        assert (
            compare_metadata(
                MigrationContext.configure(connection, opts={"compare_type": True}), tables.metadata
            )
            == []
        )


def test_the_store_and_the_api_name_the_same_states():
    assert list(TaskState) == list(get_args(api.State))


def test_a_state_changes_only_along_a_transition(database, service):
    task = service.submit_task(api.TaskRequest(workload=matmul(8, 8, 8), target="cpu"))
    steps = [TaskState.RUNNING, TaskState.RUNNING, TaskState.DONE, TaskState.CANCELLED]
    with database.writing() as connection:
        changed = [connection.execute(transition(tables.tasks, each)).rowcount for each in steps]
    assert (changed, service.task(task.id).state) == ([1, 0, 1, 0], "done")
    with (
        pytest.raises(sa.exc.StatementError, match="not a valid TaskState"),
        database.writing() as connection,
    ):
        connection.execute(tables.tasks.update().values(state="closed"))


def test_several_processes_may_open_a_new_database_at_once(location):

    program = f"from warptune_service.store.database import Database; Database({location!r})"
    assert [
        each.wait()
        for each in [subprocess.Popen([sys.executable, "-c", program]) for _ in range(3)]
    ] == [0] * 3


def test_a_database_from_a_newer_release_is_refused_untouched(database, location):
    with database.writing() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        connection.exec_driver_sql("DROP TABLE fallbacks")
    with pytest.raises(InputError, match=r"from a newer release \(revision 9999\)"):
        Database(location)
    with database.reading() as connection:
        assert (
            connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() == "9999"
        )
        assert "fallbacks" not in sa.inspect(connection).get_table_names()


def test_a_record_answers_only_for_its_own_workload_and_device(database, service):
    file_record(database, matmul(8, 8, 8), 2.0)
    file_record(database, matmul(8, 8, 8), 1.0)
    file_record(database, matmul(8, 8, 9), 0.5, "emulator:sm_80")
    assert look_up(service, matmul(8, 8, 8)) == ("exact", 1.0)
    others = (
        matmul(8, 8, 9),
        matmul(8, 8, 8, "float16"),
        matmul(8, 8, 8, layout="nn"),
        matmul(8, 8, 8, bias=True),
    )
    assert [look_up(service, each) for each in others] == [None] * 4
    assert look_up(service, matmul(8, 8, 8), "emulator:sm_80") is None
    assert look_up(service, matmul(8, 8, 9), "nvidia-a100-80gb") is None
    assert look_up(service, matmul(8, 8, 9), "emulator:sm_80") == ("exact", 0.5)


def test_the_fastest_record_that_meets_the_constraints_answers(database, service):
    def asked(**constraints):
        return look_up(service, conv(4, 2, 2, "float32", **constraints))

    file_record(
        database,
        conv(4, 2, 2, "float32", allow_tf32=True),
        1.0,
        algorithm="winograd",
        tf32=True,
        error=5e-5,
    )
    file_record(database, conv(4, 2, 2, "float32"), 2.0, algorithm="winograd", error=1e-5)
    file_record(database, conv(4, 2, 2, "float32"), 3.0, algorithm="implicit_gemm", error=1e-7)
    assert [
        asked(allow_tf32=True),
        asked(),
        asked(algorithm="implicit_gemm"),
        asked(max_error=1e-6),
    ] == [("exact", x) for x in (1, 2, 3, 3)]
    assert asked(algorithm="winograd", max_error=1e-6) is None


def test_a_tuned_range_covers_the_sizes_in_it(database, service):
    file_record(database, gemv(span(2, 8), 8, 8), 1.0)
    file_record(database, gemv(4, 8, 8), 5.0)
    answers = [
        look_up(service, gemv(m, 8, 8)) for m in (1, 2, 4, 8, 9, span(3, 5), span(2, 8), span(2, 9))
    ]
    assert answers == [
        None,
        ("range", 1),
        ("exact", 5),
        ("range", 1),
        None,
        ("range", 1),
        ("exact", 1),
        None,
    ]


def test_a_fallback_is_the_nearest_schedule_or_the_default_and_says_which(database, service):
    def fallback(workload, target="cpu"):
        found = service.lookup(api.LookupRequest(workload=workload, target=target, fallback=True))
        assert (found.verified, found.record) == (False, None)
        return found.match, service.bundle(found.bundle_url.rpartition("/")[2])

    workload = matmul(40, 40, 40)
    assert fallback(workload)[0] == fallback(workload, "sm_80")[0] == "default"
    file_record(database, matmul(32, 32, 32), template="cpu_matmul", knobs={"rows": 5})
    file_record(database, matmul(512, 512, 64), template="cpu_matmul", knobs={"rows": 3})
    (match, data), (inputs, expected) = fallback(workload), problem(workload)
    assert (match, Bundle.read(data).manifest.schedules[0]["knobs"]["rows"]) == ("nearest", 5)
    assert_close(warptune.load(data)(**inputs), expected, workload)
    assert look_up(service, matmul(40, 40, 40, max_error=1e-6), fallback=True) is None
    service.close()  # with no builder left, only the cache can answer
    assert fallback(workload) == (match, data)


def test_an_idempotency_key_makes_one_task_of_many_requests(service):
    request = api.TaskRequest(workload=matmul(8, 8, 8), target="cpu")
    with ThreadPoolExecutor(4) as pool:
        assert (
            len({task.id for task in pool.map(service.submit_task, [request] * 8, ["key"] * 8)})
            == 1
        )
    with pytest.raises(InputError, match="Idempotency-Key: was already used"):
        service.submit_task(api.TaskRequest(workload=matmul(8, 8, 9), target="cpu"), "key")


def test_a_full_queue_refuses_and_stores_nothing(service, monkeypatch):
    monkeypatch.setattr(work, "MAX_QUEUED_TASKS", 2)
    items = [api.JobItem(workload=matmul(8, 8, k)) for k in (1, 2, 2, 3)]
    with pytest.raises(ServiceError, match="the limit is 2") as caught:
        service.submit_job(api.JobRequest(items=items, target="cpu"))
    assert caught.value.status == 429
    job = service.submit_job(api.JobRequest(items=items[:3], target="cpu"))
    assert [task.weight for task in job.tasks] == [1, 2]
    assert service.cancel_job(job.id).state == "cancelled"


def listed(database):
    with database.reading() as connection:
        return record_list.page(connection, Paging(), record_list.Selection()).items


def export(database, path):
    with path.open("wb") as file:
        return archive.export_records(database, file)


def take_in(database, path):
    with path.open("rb") as file:
        imported = archive.import_records(database, file, path.name)
    return imported.added, imported.present


@pytest.fixture
def exported(tmp_path):
    with closing(Database(str(tmp_path / "source.db"))) as source:
        file_record(source, matmul(8, 8, 8), 1.5)
        file_record(source, matmul(8, 8, 9), 0.5, "emulator:sm_80")
        assert export(source, tmp_path / "records.zip") == 2
        return tmp_path / "records.zip", listed(source)


def test_importing_is_whole_and_idempotent(database, service, exported):
    path, originals = exported
    assert [take_in(database, path) for _ in range(2)] == [(2, 0), (0, 2)]
    assert listed(database) == originals
    assert warptune.load(service.record_bundle(1)).workload == matmul(8, 8, 8)


@pytest.mark.parametrize("damage", ["cut", "bundle", "missing"])
def test_a_damaged_archive_changes_nothing(database, exported, damage):
    path, originals = exported
    with zipfile.ZipFile(path) as sound:
        files = {name: sound.read(name) for name in sound.namelist()}
    last = next(
        name for name, data in files.items() if b"kernel.ptx" in data and name.endswith(".wtk")
    )
    files[last] += b"!"
    with zipfile.ZipFile(path, "w") as broken:
        for name in files.keys() - {last if damage == "missing" else None}:
            broken.writestr(name, files[name])
    path.write_bytes(path.read_bytes()[: -40 if damage == "cut" else None])
    with pytest.raises(InputError, match="nothing was imported"):
        take_in(database, path)
    assert listed(database) == [] != originals


def run_bundle(data, **sizes):
    kernel = warptune.load(data)
    inputs, expected = problem(kernel.workload, **sizes)
    assert_close(kernel(**inputs), expected, kernel.workload)


def test_the_first_releases_database_opens_whole(tmp_path):
    with closing(Database(str(shutil.copy(FIXTURES / "revision_0001.db", tmp_path)))) as database:
        service = TuningService(database, own_devices())
        task = service.task(1)
        assert (task.state, task.trials_done, task.description) == (
            "done",
            6,
            "batch_matmul 1x32x32x64 nt float16",
        )
        assert look_up(service, task.workload, "emulator:sm_80") == ("exact", task.best.latency_us)
        in_emulator("sm_80", run_bundle, service.record_bundle(task.best.id))


def run_three_rows(data):
    run_bundle(data, m=3)


def test_the_first_releases_bundle_and_archive_still_load(database):
    in_emulator("sm_90", run_three_rows, (FIXTURES / "format_1.wtk").read_bytes())
    assert take_in(database, FIXTURES / "archive_1.zip") == (1, 0)


@pytest.mark.parametrize(
    ("archive", "stored"),
    [("archive_2.zip", "revision_0004.db"), ("archive_3.zip", "revision_0005.db")],
)
def test_later_releases_files_still_open(database, tmp_path, archive, stored):
    in_emulator("sm_80", run_bundle, (FIXTURES / "format_2.wtk").read_bytes())
    assert take_in(database, FIXTURES / archive) == (1, 0)
    with closing(Database(str(shutil.copy(FIXTURES / stored, tmp_path)))) as old:
        service = TuningService(old, own_devices())
        task = service.task(1)
        assert look_up(service, task.workload, "emulator:sm_80") == ("exact", task.best.latency_us)


def file_activations(database):
    """Each workload and target, and whether releases before 0.4 computed its activation rightly."""
    kinds = [(each, "cpu", each == "relu") for each in ("relu", "silu", "gelu", "gelu_erf")]
    kinds.append(("silu", "emulator:sm_80", True))
    cases = [(gemv(1, 8, 8, activation=name), target, is_right) for name, target, is_right in kinds]
    for workload, target, _ in cases:
        file_record(database, workload, target=target)
    return cases


def assert_only_right_ones_answer(database, cases):
    with closing(TuningService(database, own_devices())) as service:
        for id, (workload, target, is_right) in enumerate(cases, 1):
            assert (look_up(service, workload, target) == ("exact", 1.0)) == is_right
            assert ("tune it again" in (service.record(id).withdrawn or "")) != is_right
            assert Bundle.read(service.record_bundle(id)).manifest.workload == workload


def test_an_upgrade_withdraws_the_cpu_kernels_whose_activation_was_wrong(location):
    with closing(Database(location)) as database:
        cases = file_activations(database)
        with database.writing() as connection:  # the two revisions have one schema
            connection.execute(sa.text("UPDATE alembic_version SET version_num = '0004'"))
    with closing(Database(location)) as database:
        assert_only_right_ones_answer(database, cases)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_so_does_the_import_of_an_earlier_archive(database, tmp_path, monkeypatch, version):
    path = tmp_path / "records.zip"
    with closing(Database(str(tmp_path / "old.db"))) as old, monkeypatch.context() as patch:
        cases = file_activations(old)
        patch.setattr(archive, "FORMAT_VERSION", version)
        export(old, path)
    assert [take_in(database, path) for _ in range(2)] == [(5, 0), (0, 5)]
    assert_only_right_ones_answer(database, [(*x[:2], x[2] or version == 3) for x in cases])
