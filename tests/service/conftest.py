import json
import os
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.service.fleet import Fleet
from tests.service.servers import WARPTUNE, Certificate, Postgres, RabbitMq, Redis
from warptune_service.store.database import Database


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return Certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def redis(certificate):
    with closing(Redis(certificate)) as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq(tmp_path_factory, certificate):
    with closing(RabbitMq(tmp_path_factory.mktemp("rabbitmq"), certificate)) as server:
        yield server


@pytest.fixture
def broker(request):
    """The test's indirect parameter, else Redis. TEST_BROKER=rabbitmq changes that default."""
    default = os.environ.get("TEST_BROKER", "redis")
    return request.getfixturevalue(getattr(request, "param", default))


@pytest.fixture
def fleet(postgres, broker):
    with ExitStack() as exits:
        yield Fleet(postgres.new_database(), broker, exits)


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "warptune.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def database(location):
    with closing(Database(location)) as opened:
        yield opened


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command in a fresh folder and home. A dict or list stands for its file."""
    monkeypatch.setenv("WARPTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        for each in arguments:
            if isinstance(each, dict | list):
                (tmp_path / "task.json").write_text(json.dumps(each))
        words = ["task.json" if isinstance(each, dict | list) else str(each) for each in arguments]
        done = subprocess.run([*WARPTUNE, *words], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return json.loads(done.stdout) if "--json" in words else done

    return run
