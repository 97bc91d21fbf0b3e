"""One bucket's search, as the coordinator holds it. All of it can be rebuilt from the database."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import sqlalchemy as sa

from warptune.workloads import Workload
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import search_space
from warptune_service.coordinator import neighbours
from warptune_service.store.database import Database, Query, Row
from warptune_service.store.tables import batches, searches, tasks, trials
from warptune_tuner.budget import Progress
from warptune_tuner.search import Observation, Search, batch_size
from warptune_workers.devices import Device
from warptune_workers.locks import cpu_work
from warptune_workers.node.protocol import Kind

_FINALISTS = 5
_CLOSE_ENOUGH = 1.15


@dataclass(eq=False)
class BucketSearch:
    database: Database
    device: Device
    task_id: int
    bucket: int
    workload: Workload
    weight: float
    seed: int
    shares_the_cpu: bool  # with a worker that times kernels on it
    latencies_us: list[float | None] = field(default_factory=list)  # of closed batches
    open_batches: dict[int, list[Schedule]] = field(default_factory=dict)
    exhausted: bool = False
    _search: Search | None = None

    @property
    def outstanding(self) -> int:
        return sum(map(len, self.open_batches.values()))

    @property
    def spent(self) -> int:
        return len(self.latencies_us) + self.outstanding

    @property
    def has_time(self) -> bool:
        return any(each is not None for each in self.latencies_us)

    @property
    def concluding(self) -> bool:
        """Whether its finalists are out, which is the one kind of batch with no trials."""
        return not all(self.open_batches.values())

    @property
    def converged(self) -> bool:
        return self._search is not None and self._search.converged

    def progress(self) -> Progress:
        return Progress(self.weight, self.latencies_us, self.outstanding)

    def resume(self, connection: sa.Connection, still_open: Sequence[Row]) -> None:
        for batch in still_open:
            listed = batch.schedules if batch.kind == "trials" else []
            self.open_batches[batch.id] = [Schedule.from_json(each) for each in listed]
        self._learn(connection, trials.c.batch_id.not_in(self.open_batches))

    def collect(self, connection: sa.Connection, still_open: set[int]) -> None:
        """Learn from the batches that have closed."""
        if closed := self.open_batches.keys() - still_open:
            self._learn(connection, trials.c.batch_id.in_(closed))
            self.open_batches = {
                id: each for id, each in self.open_batches.items() if id in still_open
            }

    def propose(self, most_trials: int, most_batches: int) -> None:
        """Several batches at once cost little more than one."""
        start, size = time.perf_counter(), batch_size(self.spent)
        with cpu_work() if self.shares_the_cpu else nullcontext():
            search = self._search = self._search or self._new_search()
            asked = search.ask(min(most_trials, size * most_batches))
            predictions = search.predict(asked)
        self.exhausted = not asked
        with self.database.writing() as connection:
            if not self.spent:
                default = search_space(self.workload, self.device.target).default.to_json()
                own = (searches.c.task_id == self.task_id) & (searches.c.bucket == self.bucket)
                connection.execute(searches.update().where(own).values(default_schedule=default))
            for i in range(0, len(asked), size):
                self.add_batch(connection, "trials", asked[i : i + size], predictions[i : i + size])
            spent_s = tasks.c.search_s + (time.perf_counter() - start)
            started = sa.case((tasks.c.state == "queued", "running"), else_=tasks.c.state)
            connection.execute(
                tasks.update()
                .where(tasks.c.id == self.task_id)
                .values(search_s=spent_s, state=started)
            )

    def call_finalists(self, connection: sa.Connection) -> None:
        """The first trial, the default, runs with them: the gain then comes from one run."""
        passed = self._trials().where(trials.c.latency_us.is_not(None))
        fastest = connection.execute(passed.order_by(trials.c.latency_us).limit(_FINALISTS)).all()
        close = [row for row in fastest if row.latency_us <= _CLOSE_ENOUGH * fastest[0].latency_us]
        first = connection.execute(passed.order_by(trials.c.batch_id, trials.c.position).limit(1))
        entered = (each.schedule for each in neighbours.observations([*close, *first]))
        self.add_batch(connection, "finalists", list(dict.fromkeys(entered)))
        self._search = None

    def add_batch(
        self,
        connection: sa.Connection,
        kind: Kind,
        schedules: Sequence[Schedule],
        predictions: Sequence[float | None] = (),
        workload: Workload | None = None,
    ) -> None:
        values = {
            "task_id": self.task_id,
            "bucket": self.bucket,
            "device": self.device.key,
            "kind": kind,
            "state": "waiting",
            "workload": (workload or self.workload).to_json(),
            "schedules": [each.to_json() for each in schedules],
            "predictions": list(predictions),
        }
        id = connection.execute(batches.insert().returning(batches.c.id), values).scalar_one()
        self.open_batches[id] = list(schedules) if kind == "trials" else []

    def _trials(self) -> Query:
        own = trials.c.task_id == self.task_id, trials.c.bucket == self.bucket
        return sa.select(trials.c.schedule, trials.c.latency_us).where(*own)

    def _read(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> list[Observation]:
        query = self._trials().where(which).order_by(trials.c.batch_id, trials.c.position)
        return neighbours.observations(connection.execute(query))

    def _learn(self, connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
        news = self._read(connection, which)
        self.latencies_us += [each.latency_us for each in news]
        if self._search is not None:
            self._search.tell(news)

    def _new_search(self) -> Search:
        own, target = (self.task_id, self.bucket), self.device.target
        with self.database.reading() as connection:
            related = neighbours.related(connection, self.workload, own, self.device.key, target)
            history = self._read(connection, trials.c.batch_id.not_in(self.open_batches))
        pending = [schedule for each in self.open_batches.values() for schedule in each]
        return Search(
            search_space(self.workload, target),
            self.seed,
            history=history,
            related=related,
            pending=pending,
        )
