"""One bucket's search, as the coordinator holds it. All of it can be rebuilt from the database."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import sqlalchemy as sa

from warptune.workloads import Workload
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import search_space
from warptune_service.coordinator import neighbours
from warptune_service.coordinator.history import History
from warptune_service.store import searching
from warptune_service.store.database import Database
from warptune_service.store.rows import BatchRow, TrialRow
from warptune_tuner.budget import Progress
from warptune_tuner.search import Search, batch_size
from warptune_workers.devices import Device
from warptune_workers.locks import cpu_work
from warptune_workers.node.protocol import Kind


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
    history: History = field(default_factory=History)  # of closed batches
    open_batches: dict[int, list[Schedule]] = field(default_factory=dict)
    exhausted: bool = False
    _search: Search | None = None

    @property
    def key(self) -> searching.Key:
        return self.task_id, self.bucket

    @property
    def outstanding(self) -> int:
        return sum(map(len, self.open_batches.values()))

    @property
    def spent(self) -> int:
        return len(self.history.trials) + self.outstanding

    @property
    def has_time(self) -> bool:
        return bool(self.history.passed)

    @property
    def concluding(self) -> bool:
        """Whether its finalists, or its task's assembly, are out. Those have no trials."""
        return not all(self.open_batches.values())

    @property
    def converged(self) -> bool:
        return self._search is not None and self._search.converged

    def progress(self) -> Progress:
        latencies_us = [each.latency_us for each in self.history.trials]
        return Progress(self.weight, latencies_us, self.outstanding)

    def resume(self, connection: sa.Connection, still_open: Iterable[BatchRow]) -> None:
        for batch in still_open:
            listed = batch.schedules if batch.kind == "trials" else []
            self.open_batches[batch.id] = [Schedule.from_json(each) for each in listed]
        self._learn(searching.trials_outside(connection, self.key, self.open_batches))

    def collect(self, connection: sa.Connection, still_open: set[int]) -> None:
        """Learn from the batches that have closed."""
        if closed := self.open_batches.keys() - still_open:
            self._learn(searching.trials_in(connection, closed))
            self.open_batches = {
                id: each for id, each in self.open_batches.items() if id in still_open
            }

    def propose(self, most_trials: int, most_batches: int, allowed_s: float | None) -> None:
        """Several batches at once cost little more than one."""
        start, size, first = time.perf_counter(), batch_size(self.spent), not self.spent
        with cpu_work() if self.shares_the_cpu else nullcontext():
            default = search_space(self.workload, self.device.target).default if first else None
            if default is not None and most_trials == 1:
                asked, predictions = [default], list[float | None]([None])  # that needs no search
            else:
                search = self._search = self._search or self._new_search()
                asked = search.ask(min(most_trials, size * most_batches))
                predictions = search.predict(asked)
        self.exhausted = not asked
        with self.database.writing() as connection:
            if default is not None:
                searching.update(connection, self.key, default_schedule=default.to_json())
            for i in range(0, len(asked), size):
                part = slice(i, i + size)
                self._add_batch(connection, "trials", asked[part], predictions[part], allowed_s)
            searching.note_proposal(connection, self.task_id, time.perf_counter() - start)

    def call_finalists(self, connection: sa.Connection, allowed_s: float | None) -> None:
        self._add_batch(connection, "finalists", self.history.finalists(), [], allowed_s)
        self._search = None

    def _add_batch(
        self,
        connection: sa.Connection,
        kind: Kind,
        schedules: Sequence[Schedule],
        predictions: Sequence[float | None],
        allowed_s: float | None,
    ) -> None:
        id = searching.add_batch(
            connection,
            self.key,
            self.device.key,
            kind,
            self.workload,
            [each.to_json() for each in schedules],
            predictions=predictions,
            allowed_s=allowed_s,
        )
        self.open_batches[id] = list(schedules) if kind == "trials" else []

    def _learn(self, rows: Iterable[TrialRow]) -> None:
        before = self.history.mostly_disturbed
        added = self.history.add(rows)
        if self.history.mostly_disturbed != before:
            self._search = None  # it has learned from the wrong trials
        elif self._search is not None:
            self._search.tell(self.history.observations(added))

    def _new_search(self) -> Search:
        target = self.device.target
        with self.database.reading() as connection:
            related = neighbours.related(connection, self.workload, self.device.key, target)
        history = self.history.observations(self.history.trials)
        taken = [each.schedule for each in self.history.trials]
        taken += [schedule for each in self.open_batches.values() for schedule in each]
        told = {each.schedule for each in history}
        return Search(
            search_space(self.workload, target),
            self.seed,
            history=history,
            related=related,
            pending=[each for each in taken if each not in told],
        )
