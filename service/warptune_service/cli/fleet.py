"""`warptune serve`, `worker`, `export` and `import`."""

from __future__ import annotations

import json as jsonlib
import signal
import sys
from contextlib import suppress
from typing import Annotated

from warptune_service.cli import options as o
from warptune_service.cli.output import notes, print_json
from warptune_service.logs import log_to_stderr


def serve(
    host: Annotated[
        str, o.option("host", "Any but a loopback address needs tokens.")
    ] = "127.0.0.1",
    port: Annotated[int, o.option("port", "0 takes a free one.", min=0, max=65535)] = 8000,
    db: o.Db = None,
    broker: Annotated[
        str | None,
        o.option(
            "broker", "Redis or RabbitMQ. Without one, this machine's devices are the workers."
        ),
    ] = None,
    json: o.Json = False,
) -> None:
    """Run the service, with its dashboard."""
    from warptune_service import server

    def announce(url: str) -> None:
        notes.print(f"warptune is at {url}")
        if json:
            print(jsonlib.dumps({"url": url}), flush=True)

    log_to_stderr()
    # uvicorn raises the signal again once it has shut down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt):
        server.serve(host, port, db, broker or None, announce)


def worker(
    server: Annotated[
        str, o.option("server", "The service's URL. WARPTUNE_TOKEN has the worker token.")
    ],
    broker: Annotated[str, o.option("broker", "The service's broker.")],
    target: Annotated[
        str | None, o.option("target", "What to offer. By default every GPU, else the CPU.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Offer this machine's devices to a service. SIGTERM finishes the batches in hand."""
    from warptune_workers.node.http_work_queue import HttpWorkQueue
    from warptune_workers.node.node import devices_for, run_node

    log_to_stderr()
    devices = devices_for(target)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until Celery takes over
    with suppress(KeyboardInterrupt):
        run_node(HttpWorkQueue(server), broker, devices)
    if json:
        print_json([{"devices": [each.key for each in devices]}])
