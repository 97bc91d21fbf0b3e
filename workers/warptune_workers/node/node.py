"""`warptune worker`: a machine's devices, fed from a Celery queue for each model and operator."""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence

from warptune_workers.devices import Device, find_device, local_devices
from warptune_workers.node import broker
from warptune_workers.node.pool import WorkerPool
from warptune_workers.node.protocol import Refused, WorkQueue

log = logging.getLogger(__name__)


def devices_for(target: str | None) -> list[Device]:
    """With no target: every GPU, or else the CPU."""
    gpus = [each for each in local_devices() if each.kind == "cuda"]
    if gpus and target in (None, "cuda"):
        return gpus
    chosen = find_device(target)
    return [each for each in gpus if each.key == chosen.key] or [chosen]


def run_node(work_queue: WorkQueue, broker_url: str, devices: Sequence[Device]) -> None:
    """Returns once SIGTERM or Ctrl-C has drained it."""
    app, pool, ended = broker.celery_app(broker_url), WorkerPool(work_queue), threading.Event()
    try:
        pool.add_devices(devices)
        log.info("offering %s", ", ".join(each.key for each in devices))
        threading.Thread(target=_leave_if_refused, args=(pool, ended), daemon=True).start()
        _consume(app, pool)
    finally:
        ended.set()
        pool.stop()
    if refusal := _refusal(pool):
        raise refusal


def _consume(app: object, pool: WorkerPool) -> None:
    from celery import Celery, signals

    assert isinstance(app, Celery)

    def run_batch(device: str, op: str, batch_id: int) -> None:
        pool.publish(device, op, batch_id).wait()

    app.task(name=broker.TASK)(run_batch)
    signals.worker_shutting_down.connect(lambda **_: pool.drain(), weak=False)
    queues = {broker.queue_of(r.device.key, op) for r in pool.runners for op in r.operators}
    # Threads, since prefork's children cannot start processes and solo sends no heartbeats.
    app.Worker(
        pool="threads",
        consumer_cls=broker.consumer_class(),
        concurrency=sum(runner.slots for runner in pool.runners),
        queues=sorted(queues),
        hostname=f"warptune-{os.getpid()}@{socket.gethostname()}",
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()


def _refusal(pool: WorkerPool) -> Refused | None:
    return next((runner.refusal for runner in pool.runners if runner.refusal), None)


def _leave_if_refused(pool: WorkerPool, ended: threading.Event) -> None:
    """The service may be upgraded, or its token changed, under a running worker."""
    while not ended.wait(1.0):
        if _refusal(pool):
            os.kill(os.getpid(), signal.SIGTERM)
            return
