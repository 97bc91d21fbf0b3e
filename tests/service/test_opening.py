"""Opening a database: what names one, a read-only one, and one that needs an upgrade."""

import json
import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

import warptune_migrations
from tests.making import ROOT, matmul
from tests.service.filing import file_record
from tests.service.servers import WARPTUNE
from tests.service.test_rekeying import connect
from warptune import InputError
from warptune_service.store.database import Database, now
from warptune_service.store.engines import parse_location

WORKLOAD = matmul(8, 8, 8)
# Root ignores permissions, unless it gives that right up.
AS_A_USER = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


@pytest.mark.parametrize(
    "location",
    [
        "host=h dbname=w password=hunter2",
        " password = hunter2/x host=h",
        "Server=h;Password=hunter2",
        "postgresql:/u:hunter2@h/w",
        "postgresql:u:hunter2@h/w",
        "postgresql//u:hunter2@h/w",
        "//u:hunter2@h/w",
        "u:hunter2@h/w",
        "h/w?password=hunter2",
        "'postgresql://u:hunter2@h/w'",
    ],
)
def test_a_connection_string_is_no_files_name_and_is_never_repeated(location):
    with pytest.raises(InputError, match="URL") as caught:
        parse_location(location)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["a.db", "runs/lr=0.1/a.db", "./a:b@c.db", "/a=b/12:00 #1?.db"])
def test_a_path_is_a_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    location = f"{tmp_path}{name}" if name.startswith("/") else name
    Database(location).close()
    assert Path(location).stat().st_size > 0


def test_doctor_makes_no_file_of_a_connection_string(cli, monkeypatch):
    monkeypatch.setenv("WARPTUNE_DB", "host=h dbname=w password=hunter2")
    done = cli("doctor", status=1)
    assert "FAILED database: db: looks like a connection string" in done.stdout
    assert "hunter2" not in done.stdout + done.stderr + str(list(Path().rglob("*")))


def in_read_only_home(home, *arguments):
    for path in (*home.iterdir(), home):
        path.chmod(0o555)
    return subprocess.run(
        [*AS_A_USER, *WARPTUNE, *map(str, arguments), "--json"],
        env=os.environ | {"WARPTUNE_HOME": str(home)},
        capture_output=True,
        text=True,
    ).stdout


@pytest.mark.parametrize("writer_is_open", [False, True])
def test_a_read_only_home_gives_its_records_and_fallbacks(tmp_path, writer_is_open):
    home, file = tmp_path / "home", tmp_path / "two.json"
    file.write_text(json.dumps([WORKLOAD.to_json(), matmul(8, 8, 16).to_json()]))
    with closing(Database(str(home / "warptune.db"))) as database:
        file_record(database, WORKLOAD)
        if not writer_is_open:
            database.close()
        assert (home / "warptune.db-wal").exists() == writer_is_open
        options = ["--target", "cpu", "--fallback", "-o", tmp_path / "kernels"]
        found = json.loads(in_read_only_home(home, "best", file, *options))["items"]
    assert [each["match"] for each in found] == ["exact", "nearest"]
    assert len(list((tmp_path / "kernels").iterdir())) == 2


@pytest.mark.parametrize("suffixes", [["-wal"], ["-wal", "-shm"]], ids="".join)
def test_a_read_only_copy_that_was_taken_in_use_has_the_records_in_its_log(tmp_path, suffixes):
    (tmp_path / "image").mkdir()
    with closing(Database(str(tmp_path / "warptune.db"))) as database:
        file_record(database, WORKLOAD)
        names = [f"warptune.db{suffix}" for suffix in ("", *suffixes)]
        subprocess.run(["cp", *names, "image"], cwd=tmp_path, check=True)
    assert len(json.loads(in_read_only_home(tmp_path / "image", "records"))["items"]) == 1


def test_a_read_only_database_of_an_earlier_release_is_read_and_never_written(tmp_path):
    original = ROOT / "tests" / "fixtures" / "revision_0001.db"
    shutil.copy(original, tmp_path / "warptune.db")
    (record,) = json.loads(in_read_only_home(tmp_path, "records"))["items"]
    refused = in_read_only_home(tmp_path, "withdraw", record["id"], "--reason", "slow")
    assert "is read-only" in json.loads(refused)["error"]
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [original.read_bytes()]


def test_a_read_only_home_with_no_database_says_so(tmp_path):
    assert "does not exist, and its folder is read-only" in in_read_only_home(tmp_path, "records")


def test_a_database_is_not_upgraded_under_a_service_that_holds_its_lease(location):
    lease = sa.table("leader", sa.column("id"), sa.column("holder"), sa.column("seen_at"))
    with connect(location) as connection:
        warptune_migrations.upgrade(connection, "0003")
        connection.execute(lease.insert().values(id=1, holder="old", seen_at=now() + 600))
    with pytest.raises(InputError, match="in use by a running service of an earlier release"):
        Database(location)
    with connect(location) as connection:
        assert connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == "0003"
        connection.execute(lease.update().values(seen_at=now() - 11))
    Database(location).close()


def test_a_database_is_not_upgraded_under_a_running_tune(tmp_path):
    path = shutil.copy(ROOT / "tests" / "fixtures" / "revision_0004.db", tmp_path)
    with connect(path) as connection:
        connection.exec_driver_sql("UPDATE jobs SET state = 'running', owner = 'a', seen_at = 1e11")
    with pytest.raises(InputError, match="in use by a running `warptune tune`"):
        Database(path)
