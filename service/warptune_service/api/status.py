"""Routes that say how the service and its workers are doing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from warptune import __version__, api
from warptune_service.api.parameters import Paged, TheService
from warptune_service.store import fleet
from warptune_service.store.database import Query
from warptune_service.store.paging import Paging
from warptune_service.store.tables import batches, tasks, trial_counts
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
def check_health(service: TheService) -> dict[str, str]:
    with service.database.reading() as connection:
        connection.execute(sa.select(1))
    return {"status": "ok", "version": __version__}


@router.get("/metrics", response_class=PlainTextResponse)
def show_metrics(service: TheService) -> Response:
    with service.database.reading() as connection:
        collector: Any = _Metrics(connection)
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


@dataclass(frozen=True)
class _Metrics:
    """Read from the database, so that every service on it gives the same figures."""

    connection: sa.Connection

    def collect(self) -> Iterator[Metric]:
        count = sa.func.count()
        waiting = sa.select(batches.c.device, count).where(batches.c.state == "waiting")
        devices = [each.key for each in fleet.known_devices(self.connection)]
        depth = GaugeMetricFamily(
            "warptune_queue_depth", "Batches waiting for a worker", labels=["device"]
        )
        yield self._filled(depth, waiting, devices)
        states = GaugeMetricFamily("warptune_tasks", "Tasks by state", labels=["state"])
        yield self._filled(states, sa.select(tasks.c.state, count), list(get_args(api.State)))
        trials = CounterMetricFamily("warptune_trials", "Trials by status", labels=["status"])
        yield self._filled(
            trials,
            sa.select(trial_counts.c.status, sa.func.sum(trial_counts.c.trials)),
            list(get_args(Status)),
        )
        busy = GaugeMetricFamily(
            "warptune_worker_utilisation",
            "Share of a worker's life spent on batches",
            labels=["worker", "device"],
        )
        for worker in fleet.list_workers(self.connection, Paging(limit=100_000)).items:
            busy.add_metric([str(worker.id), worker.device], worker.utilisation)
        yield busy

    def _filled(
        self,
        metric: GaugeMetricFamily | CounterMetricFamily,
        query: Query,
        labels: list[str],
    ) -> Metric:
        rows = self.connection.execute(query.group_by(query.selected_columns[0]))
        for label, value in (dict.fromkeys(labels, 0) | {row[0]: row[1] for row in rows}).items():
            metric.add_metric([label], value)
        return metric
