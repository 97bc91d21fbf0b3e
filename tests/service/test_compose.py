"""CI has no Docker engine, so the file is validated and its commands run as plain processes."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

from tests.making import ROOT, matmul
from tests.needs import require
from tests.service.servers import TOKENS, WARPTUNE, Process, free_port, is_listening
from tests.waiting import until
from warptune import Client

SECRETS = {**TOKENS, "REDIS_PASSWORD": "redis-secret", "POSTGRES_PASSWORD": "postgres-secret"}


def configuration(secrets):
    program = require(shutil.which("docker-compose"), "docker-compose")
    command = [program, "--env-file", os.devnull, "--profile", "gpu", "config", "--format", "json"]
    return subprocess.run(
        command,
        env={"PATH": os.environ["PATH"], **secrets},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def test_it_is_valid_and_no_secret_has_a_default():
    services = json.loads(configuration(SECRETS).stdout)["services"]
    assert set(services) == {"postgres", "redis", "service", "cpu-worker", "gpu-worker"}
    assert all("healthcheck" in each for each in services.values())
    assert services["gpu-worker"]["profiles"] == ["gpu"]
    ours = {name: each for name, each in services.items() if each["image"] == "warptune"}
    assert {name: ("build" in each, each["pull_policy"]) for name, each in ours.items()} == {
        "service": (True, "build"),
        "cpu-worker": (False, "never"),
        "gpu-worker": (False, "never"),
    }
    assert "postgres-secret" not in json.dumps(services["cpu-worker"])
    for name in SECRETS:
        assert f"set {name}" in configuration({**SECRETS, name: ""}).stderr


def test_its_commands_and_health_checks_work(postgres, tmp_path):
    redis_port, port = free_port(), free_port()
    postgres.new_database("warptune")
    text = configuration(SECRETS).stdout.replace("$$", "$")
    here = {
        "@postgres:5432": f"@127.0.0.1:{postgres.port}",
        "@redis:6379": f"@127.0.0.1:{redis_port}",
        "service:8000": f"127.0.0.1:{port}",
        "127.0.0.1:8000": f"127.0.0.1:{port}",
        '"8000"': f'"{port}"',
        "0.0.0.0": "127.0.0.1",
        "/tmp/heartbeat": str(tmp_path / "heartbeat"),
    }
    for there, local in here.items():
        text = text.replace(there, local)
    services = json.loads(text)["services"]

    def is_healthy(name):
        kind, *words = services[name]["healthcheck"]["test"]
        command = ["sh", "-c", *words] if kind == "CMD-SHELL" else [sys.executable, *words[1:]]
        return not subprocess.run(
            command, env={**os.environ, **services[name]["environment"]}, capture_output=True
        ).returncode

    with ExitStack() as exits:
        exits.enter_context(
            Process([*services["redis"]["command"], "--bind", "127.0.0.1", "--port", redis_port])
        )
        until(lambda: is_listening(redis_port))
        for name in ("service", "cpu-worker"):
            assert not is_healthy(name)
            exits.enter_context(
                Process([*WARPTUNE, *services[name]["command"]], services[name]["environment"])
            )
            until(lambda name=name: is_healthy(name))
        client = Client(f"http://127.0.0.1:{port}", "submit-secret")
        assert client.wait(client.submit(matmul(8, 8, 8), trials=2), timeout=60).state == "done"
