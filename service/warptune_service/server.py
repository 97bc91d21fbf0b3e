"""`warptune serve`: the process that answers requests, and its coordinating child."""

from __future__ import annotations

import ipaddress
import logging
import socket
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

import uvicorn

from warptune.errors import InputError, WarptuneError
from warptune_service.api.access import Tokens
from warptune_service.api.app import create_app
from warptune_service.errors import DatabaseAway
from warptune_service.store import leader
from warptune_service.store.database import Database
from warptune_service.store.leases import lease_s
from warptune_service.tuning_service import TuningService, own_devices
from warptune_workers.child import Child, ChildError, Interrupted

_RESTART_S, _SHUTDOWN_S = 2.0, 3.0

log = logging.getLogger(__name__)


def serve(
    host: str, port: int, location: str | None, broker: str | None, announce: Callable[[str], None]
) -> None:
    tokens = Tokens.from_environment()
    lease_s()
    # FastAPI hides this for the validators that it builds at once, but ours wait for a request.
    warnings.filterwarnings("ignore", "The 'alias' attribute")
    if broker is not None:
        from warptune_workers.node.broker import celery_app

        celery_app(broker)  # checks the URL, and connects to nothing
    with (
        closing(_listen(host, port, tokens)) as listener,
        closing(Database(location)) as database,
        closing(TuningService(database, None if broker else own_devices())) as service,
        _coordinator(database, broker),
    ):
        sys.setswitchinterval(0.001)  # a handler asks for the interpreter again after each query
        announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        options = {
            "log_config": None,
            "access_log": False,
            "timeout_graceful_shutdown": 2,
            "timeout_keep_alive": 30,
        }
        uvicorn.Server(uvicorn.Config(create_app(service, tokens), **options)).run([listener])  # type: ignore[arg-type]


def _listen(host: str, port: int, tokens: Tokens) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
    except (OSError, UnicodeError) as error:
        raise InputError("host", f"{host!r} is not an address of this machine: {error}") from None
    if not tokens.required and not ipaddress.ip_address(address[0]).is_loopback:
        names = "WARPTUNE_READ_TOKEN, WARPTUNE_SUBMIT_TOKEN or WARPTUNE_WORKER_TOKEN"
        raise InputError("host", f"{host} is not a loopback address; to listen there, set {names}")
    try:
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise WarptuneError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


@contextmanager
def _coordinator(database: Database, broker: str | None) -> Iterator[None]:
    """Keep a coordinating child running. When it ends, its lease is freed for the next."""
    location, service = database.url.render_as_string(hide_password=False), uuid.uuid4().hex
    child, stopped = Child({"OPENBLAS_NUM_THREADS": "1"}, shares_log=True), threading.Event()

    def supervise() -> None:
        while not stopped.is_set():
            try:
                child.call(coordinate_in_child, location, broker, service)
            except Interrupted:
                pass
            except ChildError as error:
                log.error("the coordinator stopped, and will be restarted: %s", error)
            child.close()
            with suppress(DatabaseAway), database.writing() as connection:
                leader.resign(connection, service)
            stopped.wait(_RESTART_S)

    thread = threading.Thread(target=supervise, name="coordinator", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        child.interrupt()
        thread.join(_SHUTDOWN_S)  # a database that hangs must not keep the service from ending


def coordinate_in_child(location: str, broker: str | None, service: str) -> None:
    # Imported here, since XGBoost and the templates come with it.
    from warptune_service.coordinator.running import coordinate

    coordinate(location, broker, service)
