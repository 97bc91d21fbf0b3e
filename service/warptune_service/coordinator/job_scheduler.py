"""One job's budget, shared among its tasks' searches, and the steps that end them."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from warptune.api import MAX_TRIALS, UNFINISHED
from warptune.errors import InputError
from warptune.internal.integers import cdiv
from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule, ScheduleError
from warptune_service.coordinator.bucket_search import BucketSearch
from warptune_service.store import records, work
from warptune_service.store.database import Database, Row
from warptune_service.store.tables import batches, jobs, searches, tasks, trials
from warptune_tuner.budget import next_search
from warptune_workers.capacity import require_fits
from warptune_workers.devices import Device

_TRIES_FOR_A_TIME = 4  # past the budget, for a search of a job or a range that has none


class JobScheduler:
    def __init__(self, database: Database, job: Row, device: Device, shares_the_cpu: bool) -> None:
        self.id, self.device, self.elapsed_s = job.id, device, job.elapsed_s
        self.served_at = 0.0
        self._database, self._job, self._clock = database, job, time.monotonic()
        self._workloads: dict[int, Workload] = {}
        self._searches: list[BucketSearch] = []
        self._rows: dict[tuple[int, int], Row] = {}  # of the unfinished tasks' searches
        with database.reading() as connection:
            for task in connection.execute(
                sa.select(tasks).where(tasks.c.job_id == job.id).order_by(tasks.c.id)
            ).all():
                self._take_up(connection, task, shares_the_cpu)

    @property
    def open_batches(self) -> int:
        return sum(len(each.open_batches) for each in self._searches)

    def catch_up(self, still_open: set[int], served: bool) -> None:
        """Learn what has happened. Time counts only while a worker has, or can take, a batch."""
        latest, self._clock = self._clock, time.monotonic()
        self.elapsed_s += (self._clock - latest) * bool(served and self.open_batches)
        unfinished = (
            sa.select(searches)
            .join(tasks)
            .where(tasks.c.job_id == self.id, tasks.c.state.in_(UNFINISHED))
        )
        with self._database.reading() as connection:
            for search in self._searches:
                search.collect(connection, still_open)
            self._rows = {(row.task_id, row.bucket): row for row in connection.execute(unfinished)}
        if self._out_of_time:
            self._stop_trials()

    def advance(self, most_batches: int) -> bool:
        """Make the next batches, or end a task. Returns whether there was anything to do."""
        searching = [each for each in self._searches if self._state(each) == "open"]
        left = (self._job.trials or MAX_TRIALS) - sum(each.spent for each in self._searches)
        wanting = {each: count for each in searching if (count := self._allowance(each, left))}
        for search in searching:
            if search not in wanting and not search.open_batches:
                self._conclude(search)
                return True
        if self._assemble():
            return True
        if not wanting:
            return False
        chosen = list(wanting)[
            next_search([each.progress() for each in wanting]) if len(wanting) > 1 else 0
        ]
        with self._failing(chosen.task_id):
            if not chosen.spent:
                require_fits(chosen.workload, self.device)
            chosen.propose(wanting[chosen], cdiv(most_batches, len(wanting)))
        return True

    @property
    def _out_of_time(self) -> bool:
        return bool(self._job.time_limit_s and self.elapsed_s >= self._job.time_limit_s)

    def _state(self, search: BucketSearch) -> str | None:
        row = self._rows.get((search.task_id, search.bucket))
        return row.state if row else None

    def _allowance(self, search: BucketSearch, left: int) -> int:
        """How many trials it may ask for now. Every search gets its default, whatever is left."""
        if search.exhausted or search.concluding:
            return 0
        if left <= 0 or self._out_of_time:
            tries = _TRIES_FOR_A_TIME if len(self._searches) > 1 else 1
            return int(not search.has_time and not search.outstanding and search.spent < tries)
        if self._job.trials is None and search.converged:
            return 0
        untried = (
            sum(not each.spent and self._state(each) == "open" for each in self._searches)
            if not search.spent
            else 0
        )
        return max(1, left // max(untried, 1))

    def _stop_trials(self) -> None:
        running = [
            i
            for each in self._searches
            if self._can_stop(each)
            for i, held in each.open_batches.items()
            if held
        ]
        if running:
            with self._database.writing() as connection:
                work.stop_batches(connection, batches.c.id.in_(running) & ~batches.c.stopping)

    def _can_stop(self, search: BucketSearch) -> bool:
        row = self._rows.get((search.task_id, search.bucket))
        return row is not None and row.best_us is not None

    def _conclude(self, search: BucketSearch) -> None:
        with self._database.writing() as connection:
            own_job = jobs.update().where(jobs.c.id == self.id)
            connection.execute(own_job.values(elapsed_s=self.elapsed_s))
            if search.has_time:
                search.call_finalists(connection)
                return
            own = sa.select(trials).where(
                trials.c.task_id == search.task_id, trials.c.bucket == search.bucket
            )
            first = connection.execute(own.order_by(trials.c.id).limit(1)).first()
            cause = f"; the first: {first.status}: {first.message}" if first else ""
            self._end(connection, search.task_id, f"none of {search.spent} trials passed{cause}")

    def _assemble(self) -> bool:
        """End a task whose searches are done. A range's winners must first pass as one bundle."""
        for task_id in dict.fromkeys(
            task for (task, _), row in self._rows.items() if row.state == "done"
        ):
            own = [each for each in self._searches if each.task_id == task_id]
            if any(self._state(each) != "done" or each.open_batches for each in own):
                continue
            with self._database.writing() as connection:
                if len(own) == 1:
                    self._end(connection, task_id, None)
                else:
                    winners = [
                        Schedule.from_json(self._rows[task_id, each.bucket].best_schedule)
                        for each in own
                    ]
                    own[0].add_batch(
                        connection, "whole", winners, workload=self._workloads[task_id]
                    )
            return True
        return False

    def _end(self, connection: sa.Connection, task_id: int, failure: str | None) -> None:
        work.end_task(connection, task_id, "failed" if failure else "done", failure)
        self._rows = {key: row for key, row in self._rows.items() if key[0] != task_id}

    @contextmanager
    def _failing(self, task_id: int) -> Iterator[None]:
        try:
            yield
        except (InputError, ScheduleError) as error:
            with self._database.writing() as connection:
                self._end(connection, task_id, str(error))

    def _take_up(self, connection: sa.Connection, task: Row, shares_the_cpu: bool) -> None:
        workload = self._workloads[task.id] = records.workload_of(task)
        unclosed = sa.select(batches).where(
            batches.c.state.in_(("waiting", "running")), batches.c.task_id == task.id
        )
        still_open: Sequence[Row] = connection.execute(unclosed).all()
        parts = buckets(workload)
        for i, part in enumerate(parts):
            weight = task.weight / len(parts)
            search = BucketSearch(
                self._database,
                self.device,
                task.id,
                i,
                part.workload,
                weight,
                self._job.seed,
                shares_the_cpu,
            )
            search.resume(connection, [batch for batch in still_open if batch.bucket == i])
            self._searches.append(search)
