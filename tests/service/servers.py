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
LOOPBACKS = ("127.0.0.1", "127.0.0.2")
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


def signal_family(pid, how):
    """Signal a process and all of its descendants."""
    process = psutil.Process(pid)
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            each.send_signal(how)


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

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)
        print(self.log[-3000:])  # pytest shows it if the test has failed

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def family(self):
        """The process and its descendants, while it lives."""
        if self.popen.poll() is not None:
            return []
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def signal_all(self, how):
        if self.popen.poll() is None:
            signal_family(self.popen.pid, how)

    def stop(self, how=signal.SIGTERM):
        """Its exit status, once it and all of its children have gone."""
        family = self.family()
        self.popen.send_signal(how)
        status = self.popen.wait(60)
        until(lambda: not any(map(is_alive, family)))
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


class Certificate:
    """Self-signed, and good for 127.0.0.1 alone."""

    def __init__(self, folder):
        self.file, self.key = folder / "certificate.pem", folder / "key.pem"
        request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=warptune-test"
        names = "-addext subjectAltName=IP:127.0.0.1"
        program = require(shutil.which("openssl"), "openssl")
        command = [
            program,
            *request.split(),
            *names.split(),
            "-out",
            self.file,
            "-keyout",
            self.key,
        ]
        subprocess.run(command, check=True, capture_output=True)


class Redis:
    """With a certificate, it also speaks TLS at `tls_url`."""

    def __init__(self, certificate=None):
        self.port, tls_port = free_port(), free_port()
        self.url = f"redis://:secret@127.0.0.1:{self.port}/0"
        self._command = [require(shutil.which("redis-server"), "redis-server"), "--save", ""]
        self._command += ["--bind", *LOOPBACKS, "--port", self.port, "--requirepass", "secret"]
        if certificate:
            self.tls_url = f"rediss://:secret@127.0.0.1:{tls_port}/0"
            self._command += ["--tls-port", tls_port, "--tls-auth-clients", "no"]
            self._command += [
                "--tls-cert-file",
                certificate.file,
                "--tls-key-file",
                certificate.key,
            ]
        self.start()

    def start(self):
        self.process = Process(self._command)
        until(lambda: is_listening(self.port))

    def crash(self):
        self.process.stop(signal.SIGKILL)

    close = crash

    def signal_all(self, how):
        self.process.signal_all(how)


class RabbitMq:
    """Debian's server, with all of its files in `folder`. It also speaks TLS at `tls_url`."""

    def __init__(self, folder, certificate):
        script = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")  # the one on PATH changes its user
        self._program, self._folder = require(script.exists() and script, "RabbitMQ"), folder
        self.port, tls_port, self._epmd_port = free_port(), free_port(), free_port()
        self.url = f"amqp://warptune:secret@127.0.0.1:{self.port}//"
        self.tls_url = f"amqps://warptune:secret@127.0.0.1:{tls_port}//"
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            **{f"listeners.ssl.{i}": f"{host}:{tls_port}" for i, host in enumerate(LOOPBACKS)},
            "ssl_options.certfile": certificate.file,
            "ssl_options.keyfile": certificate.key,
            "distribution.listener.interface": "127.0.0.1",
            "default_user": "warptune",
            "default_pass": "secret",
        }
        lines = (f"{name} = {value}\n" for name, value in settings.items())
        (folder / "rabbitmq.conf").write_text("".join(lines))
        # Erlang would start its port mapper as a daemon, which nothing would end.
        self._epmd = Process(["epmd", "-address", "127.0.0.1", "-port", self._epmd_port])
        until(lambda: is_listening(self._epmd_port))
        self.start()

    def start(self):
        """With no queues, whatever it had before."""
        state = tempfile.mkdtemp(dir=self._folder)
        environment = {
            "HOME": state,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "RABBITMQ_NODENAME": "warptune@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": f"{self._folder}/rabbitmq.conf",
            "RABBITMQ_CONF_ENV_FILE": f"{state}/none",
            "RABBITMQ_ENABLED_PLUGINS_FILE": f"{state}/plugins",
            "RABBITMQ_MNESIA_BASE": state,
            "RABBITMQ_LOG_BASE": state,
            # One scheduler that does not spin, since tests share the cores.
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none",
        }
        self.process = Process([self._program], environment)
        until(lambda: is_listening(self.port))

    def crash(self):
        self.process.signal_all(signal.SIGKILL)
        self.process.stop(signal.SIGKILL)

    def close(self):
        self.crash()
        self._epmd.stop(signal.SIGKILL)


class PgBouncer(Process):
    """In transaction mode, with so few sessions that its clients must share them."""

    def __init__(self, postgres, folder):
        program = require(shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin"), "PgBouncer")
        self._postgres, self.port = postgres, free_port()
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=warptune\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        )
        user = ["--user", "nobody"] if os.geteuid() == 0 else []  # it refuses to run as root
        super().__init__([program, *user, folder / "pgbouncer.ini"])
        until(lambda: is_listening(self.port))

    def new_database(self):
        return self._postgres.new_database().replace(f":{self._postgres.port}/", f":{self.port}/")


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
        options = (
            f"-p {self.port} -h 127.0.0.1 -k {self._folder} -F"  # no fsync: only processes crash
        )
        self._run("pg_ctl", "-w", "-l", f"{self._folder}/log", "-o", options, "start")

    def crash(self):
        self._run("pg_ctl", "-w", "-m", "immediate", "stop")

    def signal_all(self, how):
        signal_family(int(Path(self._folder, "postmaster.pid").read_text().split()[0]), how)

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
