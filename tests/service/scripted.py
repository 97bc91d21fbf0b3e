"""A worker whose times the test dictates, beside the real scheduler and work queue."""

from tests.making import bundle_of
from warptune import __version__, api
from warptune_service.coordinator.job_scheduler import JobScheduler
from warptune_service.store import dispatch, searching
from warptune_service.store.work_queue import SqlWorkQueue
from warptune_service.tuning_service import TuningService
from warptune_workers.devices import cpu_device
from warptune_workers.node import protocol as p
from warptune_workers.outcome import Outcome


def kernel(number):
    return {"template": "cpu_matmul", "knobs": {"rows": number}}


class ScriptedWorker:
    """The kernels are numbered, and the first is the default."""

    def __init__(self, database):
        self.database, self.device = database, cpu_device()
        self.service = TuningService(database, [self.device])
        self.queue = SqlWorkQueue(database)
        registration = p.Registration(
            name="scripted",
            version=__version__,
            device=self.device.to_json(),
            slots=1,
            operators=["batch_matmul", "gemv"],
        )
        self.id = self.queue.register(registration).worker_id

    def submit(self, workload):
        task = self.service.submit_task(api.TaskRequest(workload=workload, target="cpu"))
        with self.database.writing() as connection:
            searching.update(connection, (task.id, 0), default_schedule=kernel(1))
        return task

    def scheduler(self, job):
        with self.database.reading() as connection:
            row = next(each for each in dispatch.unfinished_jobs(connection) if each.id == job.id)
        return JobScheduler(self.database, row, self.device, shares_the_cpu=False)

    def waiting(self):
        with self.database.reading() as connection:
            rows = dispatch.open_batches(connection, None)
        return [row.id for row in rows if row.state == "waiting"]

    def claim(self, batch_id):
        self.queue.heartbeat(p.Heartbeat(worker_id=self.id, state="on", leases=[], busy_s=0))
        return self.queue.claim(p.Claim(worker_id=self.id, batch_id=batch_id))

    def trials(self, task, times, disturbed=False):
        """Run a batch in which each kernel takes that time, and claims to be a winner."""
        batch = self._new_batch(task, "trials", times)
        winners = [self._winner(task, *each, disturbed) for each in times.items()]
        results = [
            p.TrialResult(position=position, outcome=winner.outcome, winner=winner)
            for position, winner in enumerate(winners)
        ]
        self.queue.report(p.Report(lease=batch.lease, results=results))
        self.queue.close(p.BatchResult(lease=batch.lease, verdict="done"))
        return self.service.task(task.id).best

    def finalists(self, task, times, disturbed=False):
        """A time of None fails the second check."""
        batch = self._new_batch(task, "finalists", times)
        passed = [each for each in times.items() if each[1] is not None]
        winner = passed and self._winner(task, *min(passed, key=lambda each: each[1]), disturbed)
        result = p.BatchResult(
            lease=batch.lease,
            verdict="done" if winner else "failed",
            winner=winner or None,
            latencies_us=list(times.values()),
        )
        self.queue.close(result)
        return self.service.task(task.id).best

    def _new_batch(self, task, kind, numbers):
        with self.database.writing() as connection:
            batch_id = searching.add_batch(
                connection,
                (task.id, 0),
                self.device.key,
                kind,
                task.workload,
                [kernel(each) for each in numbers],
                predictions=[None] * len(numbers),
            )
        return self.claim(batch_id)

    @staticmethod
    def _winner(task, number, latency_us, disturbed):
        """Every record gets a sound bundle of its own, for the price of one build."""
        outcome = Outcome(
            schedule=kernel(number),
            status="ok",
            latency_us=latency_us,
            disturbed=disturbed,
            timed_from="cache",
            error=1e-9 * latency_us,
        )
        bundle = bundle_of(task.workload).with_error(outcome.error).to_bytes()
        return p.Winner(outcome=outcome, algorithm=None, tf32=False, bundle=bundle)
