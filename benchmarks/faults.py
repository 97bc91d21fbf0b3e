"""Crashes and freezes a running fleet at random moments, and checks that no work suffers.

It starts PostgreSQL, Redis, two services and three Celery workers of its own, with the default
lease. The workers are real but for their trials, which take a fixed time and get made-up results.

A worker or a service stays down until the rest have recovered, and the time counts from the fault.
PostgreSQL and Redis come back after 1 to 12 s, and the time counts from then. Work is going again
once every batch that was open has closed or is held by a live worker, and a batch that the
coordinator made afterwards has been claimed.
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from random import Random

import sqlalchemy as sa

from tests.making import bundle_of, matmul
from tests.service.servers import Postgres, Process, Redis, Service, free_port
from tests.waiting import until
from warptune import api
from warptune_service.cli.output import print_table
from warptune_service.errors import DatabaseAway
from warptune_service.store import fleet, leader
from warptune_service.store.database import Database, now
from warptune_service.store.tables import batches, tasks, trials
from warptune_service.tuning_service import TuningService
from warptune_workers.devices import cpu_device
from warptune_workers.node import protocol as p
from warptune_workers.node import runner
from warptune_workers.node.http_work_queue import HttpWorkQueue
from warptune_workers.node.node import run_node
from warptune_workers.outcome import Outcome

WORKLOAD = matmul(256, 256, 256)
TRIALS, TRIAL_S = 300, 0.15  # of each task
WORKERS, SERVICES = 3, 2
LIMIT_S = 15
GIVE_UP_S = 180


def made_up_batch(journal, batch, _evaluator, deliver):
    """Stands in for `run_batch`. The journal gets each trial that the service has accepted."""
    for position, schedule in batch.schedules.items():
        time.sleep(TRIAL_S)
        outcome = Outcome(
            schedule=schedule, status="ok", latency_us=Random().uniform(10, 20), error=0
        )
        if batch.kind == "trials":
            result = p.TrialResult(position=position, outcome=outcome)
            if not deliver(p.Report(lease=batch.lease, results=[result])).proceed:
                break
            print(json.dumps([batch.lease.batch_id, position, outcome.latency_us]), file=journal)
    if batch.kind == "trials":
        return p.BatchResult(lease=batch.lease, verdict="done")
    bundle = bundle_of(WORKLOAD).to_bytes()
    winner = p.Winner(outcome=outcome, algorithm=None, tf32=False, bundle=bundle)
    return p.BatchResult(lease=batch.lease, verdict="done", winner=winner)


def work(server, broker, journal_path):
    with Path(journal_path).open("a", buffering=1) as journal:
        runner.run_batch = partial(made_up_batch, journal)
        run_node(HttpWorkQueue(server), broker, [cpu_device()])


class Cluster:
    def __init__(self, exits, rng):
        self._exits, self._rng = exits, rng
        self.journal = Path(exits.enter_context(tempfile.TemporaryDirectory())) / "accepted"
        self.postgres = exits.enter_context(closing(Postgres()))
        self.redis = exits.enter_context(closing(Redis()))
        self._db, self._ports = self.postgres.new_database(), [free_port() for _ in range(SERVICES)]
        self.database = exits.enter_context(closing(Database(self._db)))
        self.tuning = exits.enter_context(closing(TuningService(self.database, None)))
        self.services = [self._start_service(i) for i in range(SERVICES)]
        self.workers = [self._start_worker(i) for i in range(WORKERS)]

    def rows(self, query):
        with self.database.reading() as connection:
            return connection.execute(query).all()

    def is_whole(self):
        """Whether every worker is attached, and some service coordinates."""
        with self.database.reading() as connection:
            names, lease = (
                [w.name for w in fleet.live_workers(connection, None)],
                leader.current(connection),
            )
        attached = all(any(f":{w.popen.pid}:" in name for name in names) for w in self.workers)
        return attached and lease is not None and lease.silent_s < leader.term_s()

    def top_up(self):
        """Keep more work waiting than one fault and its recovery can use up."""
        while len(self.rows(sa.select(tasks.c.id).where(tasks.c.state.in_(api.UNFINISHED)))) < 4:
            seed = self._rng.randrange(1 << 30)
            request = api.TaskRequest(workload=WORKLOAD, target="cpu", trials=TRIALS, seed=seed)
            self.tuning.submit_task(request)

    @contextmanager
    def fault(self, part, how):
        """Inside the block, the fleet has all that it needs to recover."""
        if part in ("PostgreSQL", "Redis"):
            self._interrupt(self.postgres if part == "PostgreSQL" else self.redis, how)
            yield
            return
        group = self.workers if part == "worker" else self.services
        i = self._rng.randrange(len(group))
        group[i].signal_all(signal.SIGKILL if how == "crash" else signal.SIGSTOP)
        yield
        if how == "crash":
            group[i].stop(signal.SIGKILL)
            group[i] = self._start_worker(i) if part == "worker" else self._start_service(i)
        else:
            group[i].signal_all(signal.SIGCONT)

    def _interrupt(self, server, how):
        if how == "crash":
            server.crash()
        else:
            server.signal_all(signal.SIGSTOP)
        try:
            time.sleep(self._rng.uniform(1, 12))
        finally:
            if how == "crash":
                server.start()
            else:
                server.signal_all(signal.SIGCONT)

    def _start_service(self, i):
        return self._kept(Service(self._db, "--broker", self.redis.url, port=self._ports[i]))

    def _start_worker(self, i):
        server = f"http://127.0.0.1:{self._ports[i % SERVICES]}"
        return self._kept(
            Process([sys.executable, __file__, "--work", server, self.redis.url, self.journal])
        )

    def _kept(self, process):
        def stop():
            process.stop(signal.SIGKILL)
            if "Traceback" in process.log:
                print(process.log, file=sys.stderr)

        self._exits.callback(stop)
        return process


def time_recovery(cluster):
    start = time.monotonic()
    ((since, newest),) = cluster.rows(sa.select(now(), sa.func.max(batches.c.id)))
    held = (batches.c.state == "running") & (batches.c.heartbeat_at > since + 0.5)
    stuck = sa.select(batches.c.id).where(
        batches.c.id <= newest, batches.c.state != "closed", ~held
    )
    claimed = sa.select(batches.c.id).where(batches.c.id > newest, batches.c.attempt > 0)
    while time.monotonic() - start < GIVE_UP_S:
        with suppress(DatabaseAway):
            if cluster.rows(claimed.limit(1)) and not cluster.rows(stuck):
                break
        time.sleep(0.25)
    return time.monotonic() - start


def audit(cluster):
    """Counts of what should not have happened, once every task has ended."""
    unfinished = sa.select(tasks.c.id).where(tasks.c.state.in_(api.UNFINISHED))
    until(lambda: not cluster.rows(unfinished), 2 * GIVE_UP_S)
    stored, states = cluster.rows(sa.select(trials)), cluster.rows(sa.select(tasks.c.state))
    accepted = {tuple(json.loads(line)) for line in cluster.journal.read_text().splitlines()}
    distinct = {(row.task_id, json.dumps(row.schedule, sort_keys=True)) for row in stored}
    print(f"{len(states)} tasks of {TRIALS} trials each; {len(stored)} trials stored")
    return {
        "trials lost": len(accepted - {(r.batch_id, r.position, r.latency_us) for r in stored}),
        "trials doubled": len(stored) - len(distinct),
        "trials over or under the budgets": abs(len(stored) - TRIALS * len(states)),
        "trials failed": sum(row.status != "ok" for row in stored),
        "tasks failed": sum(row.state != "done" for row in states),
    }


def inject(cluster, rng, count):
    """Each kind of fault equally often, in random order. Returns the recovery times by kind."""
    parts = ("worker", "service", "Redis", "PostgreSQL")
    kinds = [(part, how) for part in parts for how in ("crash", "freeze")]
    plan = [kinds[i % len(kinds)] for i in range(count)]
    rng.shuffle(plan)
    times = defaultdict(list)
    for number, (part, how) in enumerate(plan, 1):
        until(cluster.is_whole, GIVE_UP_S)
        cluster.top_up()
        until(
            lambda: cluster.rows(sa.select(batches.c.id).where(batches.c.state == "running")),
            GIVE_UP_S,
        )
        time.sleep(rng.uniform(0, 2))
        with cluster.fault(part, how):
            seconds = time_recovery(cluster)
        times[f"{part} {how}"].append(seconds)
        print(f"{number}: {part} {how}: {seconds:.1f} s", file=sys.stderr, flush=True)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--work", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(*options.work)
    rng = Random(options.seed)
    with ExitStack() as exits:
        cluster = Cluster(exits, rng)
        times = inject(cluster, rng, options.faults)
        problems = audit(cluster)
    rows = [
        [kind, len(each), f"{statistics.median(each):.1f}", f"{max(each):.1f}"]
        for kind, each in sorted(times.items())
    ]
    print_table(["fault", "count", "median s", "longest s"], rows)
    slow = sum(seconds > LIMIT_S for each in times.values() for seconds in each)
    problems[f"recoveries over {LIMIT_S} s"] = slow
    for what, count in problems.items():
        print(f"{what}: {count}")
    return int(any(problems.values()))


if __name__ == "__main__":
    sys.exit(main())
