"""Routes that say how the service and its workers are doing."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from warptune import __version__, api
from warptune.errors import ServiceError
from warptune_service.api.parameters import Paged, TheHealth, TheService
from warptune_service.store import counts, fleet
from warptune_service.store.database import Database
from warptune_service.store.paging import Paging
from warptune_service.store.states import TaskState
from warptune_workers.outcome import Status

router = APIRouter()


@router.get("/v1/workers")
def list_workers(service: TheService, paging: Paged) -> api.Page[api.Worker]:
    with service.database.reading() as connection:
        return fleet.list_workers(connection, paging)


@router.get("/v1/devices")
def list_devices(service: TheService, paging: Paged) -> api.Page[api.Device]:
    with service.database.reading() as connection:
        return fleet.list_devices(connection, paging)


@router.get("/v1/access")
async def show_access(request: Request) -> api.Access:
    tokens = request.app.state.tokens
    roles = tokens.roles(request.headers) - {"worker"}
    return api.Access(roles=sorted(roles), tokens_required=tokens.required)


@router.get("/healthz")
async def check_health(health: TheHealth) -> dict[str, str]:
    """503 if the database fails. `degraded`, with a `reason`, if only tuning is held up."""
    # Not on the routes' own threads, all of which a hung database may be holding.
    verdict = await asyncio.to_thread(health.check)
    if verdict.database:
        raise ServiceError(verdict.database, 503)
    if reason := verdict.coordinator or verdict.broker:
        return {"status": "degraded", "reason": reason, "version": __version__}
    return {"status": "ok", "version": __version__}


@router.get("/metrics", response_class=PlainTextResponse)
def show_metrics(service: TheService) -> Response:
    collector: Any = _Metrics(service.database)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


@dataclass(frozen=True)
class _Metrics:
    """Read from the database, so that every service on it gives the same figures."""

    database: Database

    def collect(self) -> Iterator[Metric]:
        with self.database.reading() as connection:
            devices = [each.key for each in fleet.known_devices(connection)]
            waiting = counts.waiting_batches_by_device(connection)
            tasks, trials = counts.tasks_by_state(connection), counts.trials_by_status(connection)
            workers = fleet.list_workers(connection, Paging(limit=100_000)).items
        depth = GaugeMetricFamily(
            "warptune_queue_depth", "Batches waiting for a worker", labels=["device"]
        )
        yield _filled(depth, devices, waiting)
        states = GaugeMetricFamily("warptune_tasks", "Tasks by state", labels=["state"])
        yield _filled(states, list(TaskState), tasks)
        statuses = CounterMetricFamily("warptune_trials", "Trials by status", labels=["status"])
        yield _filled(statuses, get_args(Status), trials)
        busy = GaugeMetricFamily(
            "warptune_worker_utilisation",
            "Share of a worker's life spent on batches",
            labels=["worker", "device"],
        )
        for worker in workers:
            busy.add_metric([str(worker.id), worker.device], worker.utilisation)
        yield busy


def _filled(
    metric: GaugeMetricFamily | CounterMetricFamily, labels: Sequence[str], values: dict[str, int]
) -> Metric:
    for label, value in (dict.fromkeys(labels, 0) | values).items():
        metric.add_metric([label], value)
    return metric
