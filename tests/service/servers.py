"""Real servers, each on a loopback port of its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.needs import require
from tests.waiting import until
from warptune import Client

WARPTUNE = [sys.executable, "-m", "warptune_service"]
TOKENS = {
    f"WARPTUNE_{role.upper()}_TOKEN": f"{role}-secret" for role in ("read", "submit", "worker")
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Process:
    def __init__(self, command, environment=None):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **(environment or {})},
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            # A shell starts its background jobs with Ctrl-C ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.stop(signal.SIGKILL)
        if failure:
            print(self.log[-3000:])

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def stop(self, how=signal.SIGTERM):
        """Its exit status, once it and all of its children have gone."""
        family = (
            psutil.Process(self.popen.pid).children(recursive=True)
            if self.popen.poll() is None
            else []
        )
        self.popen.send_signal(how)
        status = self.popen.wait(60)
        until(lambda: not any(map(is_alive, family)), 15)
        return status


class Service(Process):
    def __init__(self, db, *arguments, port=0, environment=None):
        super().__init__(
            [*WARPTUNE, "serve", "--json", "--port", port, "--db", db, *arguments], environment
        )
        line = self.popen.stdout.readline()
        assert "url" in line, self.log
        self.url, token = json.loads(line)["url"], (environment or {}).get("WARPTUNE_SUBMIT_TOKEN")
        self.client = Client(self.url, token)
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=60,
        )

    def items(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()["items"]


class Redis:
    def __init__(self):
        self._program, self.port = (
            require(shutil.which("redis-server"), "redis-server"),
            free_port(),
        )
        self.url = f"redis://:secret@127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        self.process = Process(
            [
                self._program,
                "--bind",
                "127.0.0.1",
                "--port",
                self.port,
                "--save",
                "",
                "--requirepass",
                "secret",
            ]
        )
        until(lambda: is_listening(self.port))

    def close(self):
        self.process.stop(signal.SIGKILL)


class Postgres:
    def __init__(self):
        found = shutil.which("initdb") or max(
            Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
        )
        self._programs, self.port = Path(require(found, "PostgreSQL")).resolve().parent, free_port()
        self._folder = tempfile.mkdtemp(prefix="warptune-postgres-")
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-U", "warptune", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder}"
        self._run("pg_ctl", "-w", "-l", f"{self._folder}/log", "-o", options, "start")

    def crash(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)

    def new_database(self, name=None):
        import psycopg

        server, name = (
            f"postgresql://warptune@127.0.0.1:{self.port}",
            name or f"d{uuid.uuid4().hex}",
        )
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._folder, *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, user=self._user, cwd="/")
