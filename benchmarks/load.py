"""The service under load: lookups while a search runs, results from many workers, and its memory.

It starts a PostgreSQL server and a Redis of its own. The workers are stand-ins that speak the real
protocol, take their batches from the broker, and make their times up. Each of the 32 takes 50 ms
for a trial, so together they could deliver 640 results a second.
"""

import argparse
import os
import re
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import get_context
from random import Random
from tempfile import TemporaryDirectory

import filling
import numpy as np

from tests.service.servers import Postgres, Redis, Service
from warptune import Client, __version__
from warptune_service.store.database import Database
from warptune_workers.node import broker
from warptune_workers.node import protocol as p
from warptune_workers.node.http_work_queue import HttpWorkQueue
from warptune_workers.node.outbox import Outbox
from warptune_workers.outcome import Outcome

OPERATOR = filling.workload(0).op


def stand_in(url, broker_url, trial_s):
    work_queue, rng, leases = HttpWorkQueue(url), Random(), []
    registered = work_queue.register(
        p.Registration(
            name="stand-in",
            version=__version__,
            device=filling.DEVICE.to_json(),
            slots=1,
            operators=[OPERATOR],
        )
    )

    def beat():
        while True:
            work_queue.heartbeat(
                p.Heartbeat(
                    worker_id=registered.worker_id, state="on", leases=leases[-1:], busy_s=0
                )
            )
            time.sleep(registered.heartbeat_s)

    threading.Thread(target=beat, daemon=True).start()
    app = broker.celery_app(broker_url)
    queue = app.connection_for_read().SimpleQueue(
        app.amqp.queues[broker.queue_of(filling.DEVICE.key, OPERATOR)], no_ack=True
    )
    while True:
        (_, _, batch_id), *_ = queue.get().payload
        if batch := work_queue.claim(p.Claim(worker_id=registered.worker_id, batch_id=batch_id)):
            leases[:] = [batch.lease]
            with Outbox(batch.lease, work_queue.report) as outbox:
                for position, schedule in batch.schedules.items():
                    time.sleep(trial_s)
                    outcome = Outcome(
                        schedule=schedule, status="ok", latency_us=rng.uniform(10, 20), error=0
                    )
                    outbox.put(p.TrialResult(position=position, outcome=outcome))
            work_queue.close(p.BatchResult(lease=batch.lease, verdict="done"))


def stand_ins(count, *arguments):
    for _ in range(count - 1):
        threading.Thread(target=stand_in, args=arguments).start()
    stand_in(*arguments)


@contextmanager
def searching(url, broker_url, workers, trial_s):
    process = get_context("spawn").Process(
        target=stand_ins, args=(workers, url, broker_url, trial_s)
    )
    process.start()
    with Client(url) as client:
        task = client.submit(filling.workload(7), filling.DEVICE.key, trials=100_000)
        try:
            while client.refresh(task).trials_done < 4 * workers:
                time.sleep(0.5)
            yield lambda: client.refresh(task).trials_done
        finally:
            client.cancel(task)
            process.kill()


def time_lookups(url, stored, count):
    times, rng = [], Random(0)
    with Client(url) as client:
        for workload in [filling.workload(rng.randrange(stored)) for _ in range(count)]:
            start = time.perf_counter()
            found = client.lookup(workload, filling.DEVICE.key)
            times.append(1000 * (time.perf_counter() - start))
            assert found.match == "exact"
    median, p99 = np.percentile(times, [50, 99])
    print(f"lookups among {stored:,} records: median {median:.1f} ms, p99 {p99:.1f} ms")


def time_results(trials_done, family, seconds):
    start, before, memory = time.monotonic(), trials_done(), []
    for _ in range(6):
        time.sleep(seconds / 6)
        memory.append(" + ".join(str(each.memory_info().rss >> 20) for each in family))
    print(
        f"32 workers: {(trials_done() - before) / (time.monotonic() - start):.0f} results a second"
    )
    print(f"memory in MiB over that time, API + coordinator: {', '.join(memory)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="an empty database; by default, a new PostgreSQL server's")
    parser.add_argument("--broker", help="by default, a new Redis")
    parser.add_argument("--trials", type=int, default=1_000_000)
    parser.add_argument("--records", type=int, default=2000)
    parser.add_argument("--lookups", type=int, default=3000)
    parser.add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    with ExitStack() as exits:
        # With no tokens, the service and the stand-ins share the secret in this home.
        for name in [name for name in os.environ if re.fullmatch("WARPTUNE.*_TOKEN", name)]:
            del os.environ[name]
        os.environ["WARPTUNE_HOME"] = exits.enter_context(TemporaryDirectory())
        db = options.db or exits.enter_context(closing(Postgres())).new_database()
        broker_url = options.broker or exits.enter_context(closing(Redis())).url
        database = exits.enter_context(closing(Database(db)))
        filling.add_trials(database, options.trials)
        service = exits.enter_context(Service(db, "--broker", broker_url))
        for first, last in ((0, options.records), (options.records, 10 * options.records)):
            filling.add_records(database, range(first, last))
            with searching(service.url, broker_url, workers=1, trial_s=0.1):
                time_lookups(service.url, last, options.lookups)
        with searching(service.url, broker_url, workers=32, trial_s=0.05) as trials_done:
            time_results(trials_done, service.family(), options.seconds)


if __name__ == "__main__":
    main()
