"""One job's budget, shared among its tasks' searches, and the steps that end them."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import sqlalchemy as sa

from warptune.api import MAX_TRIALS
from warptune.errors import InputError
from warptune.internal.integers import cdiv
from warptune_compiler.buckets import buckets
from warptune_compiler.space import ScheduleError
from warptune_service.coordinator.bucket_search import BucketSearch
from warptune_service.coordinator.time_limit import TimeLimit
from warptune_service.store import searching, work
from warptune_service.store.database import Database
from warptune_service.store.rows import JobRow, SearchRow, TaskRow, stored_workload
from warptune_service.store.states import SearchState, TaskState
from warptune_tuner.budget import next_search
from warptune_workers.capacity import require_fits
from warptune_workers.devices import Device

_TRIES_FOR_A_TIME = 4  # past the budget, for a search of a job or a range that has none
_DEFAULTS_AT_ONCE = 2  # where each is a batch of its own, so that their builds overlap


class JobScheduler:
    def __init__(
        self, database: Database, job: JobRow, device: Device, shares_the_cpu: bool
    ) -> None:
        self.id, self.device, self.elapsed_s = job.id, device, job.elapsed_s
        self.served_at = 0.0
        self._database, self._job, self._clock = database, job, time.monotonic()
        self._limit = TimeLimit(job.time_limit_s)
        self._by_task: dict[int, list[BucketSearch]] = {}
        self._rows: dict[searching.Key, SearchRow] = {}  # of the unfinished tasks' searches
        with database.reading() as connection:
            still_open = defaultdict(list)
            for batch in searching.open_batches(connection, job.id):
                still_open[batch.task_id, batch.bucket].append(batch)
            listed = searching.tasks_of(connection, job.id)
            for task in listed:
                self._by_task[task.id] = self._searches_of(task, shares_the_cpu)
            self._searches = [each for own in self._by_task.values() for each in own]
            for search in self._searches:
                search.resume(connection, still_open[search.key])
        for task in listed:
            if task.state is TaskState.QUEUED:
                with self._failing(task.id):
                    require_fits(stored_workload(task.workload), device)

    @property
    def open_batches(self) -> int:
        return sum(len(each.open_batches) for each in self._searches)

    def catch_up(self, still_open: set[int], served: bool) -> None:
        """Learn what has happened. Time counts only while a worker has, or can take, a batch."""
        latest, self._clock = self._clock, time.monotonic()
        if served and self.open_batches:
            self.elapsed_s += self._clock - latest
        with self._database.reading() as connection:
            for search in self._searches:
                search.collect(connection, still_open)
            self._rows = searching.of_unfinished_tasks(connection, self.id)
        in_ranges = [
            each for each in self._searches if self._state(each) and not self._is_alone(each)
        ]
        self._limit.update(self.elapsed_s, self._open_searches(), in_ranges)
        if self._limit.searching_is_over:
            self._stop_trials()

    def advance(self, most_batches: int) -> bool:
        """Make the next batches, or end a task. Returns whether there was anything to do."""
        searches = self._open_searches()
        left = (self._job.trials or MAX_TRIALS) - sum(each.spent for each in self._searches)
        untried = sum(not each.spent for each in searches)
        wanting = {each: n for each in searches if (n := self._allowance(each, left, untried))}
        ready = [each for each in searches if each not in wanting and not each.open_batches]
        # What time is left goes first to the searches that have no result at all.
        if ready and not (wanting and self._limit.searching_is_over):
            self._conclude(ready)
        elif not self._end_a_task():
            if not wanting:
                return False
            self._propose(wanting, most_batches)
        return True

    def _state(self, search: BucketSearch) -> SearchState | None:
        row = self._rows.get(search.key)
        return row.state if row else None

    def _is_alone(self, search: BucketSearch) -> bool:
        return len(self._by_task[search.task_id]) == 1

    def _open_searches(self) -> list[BucketSearch]:
        return [each for each in self._searches if self._state(each) is SearchState.OPEN]

    def _allowance(self, search: BucketSearch, left: int, untried: int) -> int:
        """How many trials it may ask for now. Every search gets its default, whatever is left."""
        if search.exhausted or search.concluding:
            return 0
        several = len(self._searches) > 1
        if left <= 0 or self._limit.searching_is_over:
            tries = _TRIES_FOR_A_TIME if several else 1
            return int(not search.has_time and not search.outstanding and search.spent < tries)
        if self._job.trials is None and search.converged:
            return 0
        if search.spent:
            return self._limit.trials_that_fit(search, left)
        if several and self._job.time_limit_s:
            return 1  # the limit may allow no more, once every search has had its default
        return max(1, left // untried)

    def _propose(self, wanting: Mapping[BucketSearch, int], most_batches: int) -> None:
        for search in self._next_searches(list(wanting)):
            with self._failing(search.task_id):
                allowed_s = self._limit.for_trials_s
                search.propose(wanting[search], cdiv(most_batches, len(wanting)), allowed_s)

    def _next_searches(self, wanting: Sequence[BucketSearch]) -> list[BucketSearch]:
        """Each task's first bucket comes first, so that all soon have something to record."""
        if untried := [each for each in wanting if not each.spent]:
            untried.sort(key=lambda each: (each.bucket, -each.weight))
            return untried[: _DEFAULTS_AT_ONCE if self._job.time_limit_s else 1]
        return [wanting[next_search([each.progress() for each in wanting])]]

    def _stop_trials(self) -> None:
        running = [
            id
            for search in self._searches
            if (row := self._rows.get(search.key)) and row.best_us is not None
            for id, schedules in search.open_batches.items()
            if schedules
        ]
        if running:
            with self._database.writing() as connection:
                searching.stop_batches(connection, running)

    def _conclude(self, ready: Sequence[BucketSearch]) -> None:
        """Call one search's finalists. Where they no longer fit in, the best trial stands."""
        with self._database.writing() as connection:
            searching.note_elapsed(connection, self.id, self.elapsed_s)
            if failed := next((each for each in ready if not each.has_time), None):
                self._end(connection, failed.task_id, _why_none_passed(connection, failed))
            elif too_late := [each for each in ready if not self._limit.finalists_fit(each)]:
                for search in too_late:
                    searching.finish(connection, search.key)
                self._rows = searching.of_unfinished_tasks(connection, self.id)
            else:
                chosen = max(ready, key=_worth_of_finalists)
                chosen.call_finalists(connection, self._limit.for_finalists_s(chosen))

    def _end_a_task(self) -> bool:
        """One whose searches are done. A range's winners must first pass as one bundle."""
        for task_id, own in self._by_task.items():
            if any(self._state(each) is not SearchState.DONE or each.open_batches for each in own):
                continue
            with self._database.writing() as connection:
                searching.note_elapsed(connection, self.id, self.elapsed_s)
                if len(own) > 1 and (ids := work.assemble(connection, self.id, [task_id])):
                    own[0].open_batches[ids[0]] = []
                else:
                    self._end(connection, task_id, None)
            return True
        return False

    def _end(self, connection: sa.Connection, task_id: int, failure: str | None) -> None:
        work.end_task(connection, task_id, TaskState.FAILED if failure else TaskState.DONE, failure)
        for search in self._by_task[task_id]:
            self._rows.pop(search.key, None)

    @contextmanager
    def _failing(self, task_id: int) -> Iterator[None]:
        try:
            yield
        except (InputError, ScheduleError) as error:
            with self._database.writing() as connection:
                self._end(connection, task_id, str(error))

    def _searches_of(self, task: TaskRow, shares_the_cpu: bool) -> list[BucketSearch]:
        parts = buckets(stored_workload(task.workload))
        return [
            BucketSearch(
                self._database,
                self.device,
                task.id,
                bucket,
                part.workload,
                task.weight / len(parts),
                self._job.seed,
                shares_the_cpu,
            )
            for bucket, part in enumerate(parts)
        ]


def _worth_of_finalists(search: BucketSearch) -> tuple[bool, float]:
    """First the undecided searches, and then those that weigh most in the job's total."""
    return search.history.is_undecided, search.weight * search.history.best_us


def _why_none_passed(connection: sa.Connection, search: BucketSearch) -> str:
    first = searching.first_trial(connection, search.key)
    cause = f"; the first: {first.status}: {first.message}" if first else ""
    return f"none of {search.spent} trials passed{cause}"
