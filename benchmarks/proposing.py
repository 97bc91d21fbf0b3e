"""What the coordinator spends on proposing a trial, with an empty and with a full database."""

import argparse
import tempfile
import time
from contextlib import closing
from random import Random

import filling

from warptune import __version__, api
from warptune_compiler.space import Schedule
from warptune_compiler.templates.registry import search_space
from warptune_service.coordinator.loop import Coordinator
from warptune_service.store.database import Database
from warptune_service.store.work_queue import SqlWorkQueue
from warptune_service.tuning_service import TuningService
from warptune_workers.node import protocol as p
from warptune_workers.outcome import Outcome

TRIALS = 256


class Channel:
    """Keeps the ids of the published batches."""

    def __init__(self):
        self.waiting = []

    def publish(self, device, op, batch_id):
        self.waiting.append(batch_id)

    def ping(self):
        pass


def milliseconds_a_trial(database, workload):
    """All of the coordinator's time, with its queries and the device model's training."""
    work_queue, service, channel = SqlWorkQueue(database), TuningService(database, None), Channel()
    coordinator = Coordinator(database, channel, None, local=True)
    worker = work_queue.register(
        p.Registration(
            name="stand-in",
            version=__version__,
            device=filling.DEVICE.to_json(),
            slots=1,
            operators=[workload.op],
        )
    ).worker_id
    task = service.submit_task(api.TaskRequest(workload=workload, trials=TRIALS))
    space, rng, spent = search_space(workload, filling.DEVICE.target), Random(0), 0.0
    while service.task(task.id).trials_done < TRIALS:
        work_queue.heartbeat(p.Heartbeat(worker_id=worker, state="on", leases=[], busy_s=0))
        start = time.perf_counter()
        coordinator.step()
        spent += time.perf_counter() - start
        batch = work_queue.claim(p.Claim(worker_id=worker, batch_id=channel.waiting.pop()))
        for position, schedule in batch.schedules.items():
            latency_us = filling.made_up_time(space, Schedule.from_json(schedule), rng)
            outcome = Outcome(schedule=schedule, status="ok", latency_us=latency_us, error=0)
            work_queue.report(
                p.Report(
                    lease=batch.lease, results=[p.TrialResult(position=position, outcome=outcome)]
                )
            )
        work_queue.close(p.BatchResult(lease=batch.lease, verdict="done"))
    return 1000 * spent / TRIALS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=int, default=100_000)
    for stored in (0, parser.parse_args().stored):
        with (
            tempfile.TemporaryDirectory() as folder,
            closing(Database(f"{folder}/full.db")) as database,
        ):
            filling.add_trials(database, stored)
            cost = milliseconds_a_trial(database, filling.workload(450))
            print(f"{stored:,} trials stored: {cost:.1f} ms a trial")


if __name__ == "__main__":
    main()
