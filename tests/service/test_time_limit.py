"""How a job spends its time limit, on a clock that the test moves."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from tests.making import matmul
from tests.service.scripted import ScriptedWorker
from warptune import api
from warptune_service.coordinator import job_scheduler
from warptune_service.store.database import Database
from warptune_workers.node import protocol as p
from warptune_workers.outcome import Outcome

BUILD_S, CHECK_S, MEASURE_S = 0.7, 0.1, 0.2
FINALIST_S = 0.6  # each, where nothing cuts them short


def run(worker, batch, latency_us):
    """Report a batch as a worker would that keeps to its allowance. Gives the seconds taken."""
    outcomes = [
        Outcome(
            schedule=schedule,
            status="ok",
            latency_us=latency_us,
            error=0,
            build_s=BUILD_S,
            check_s=CHECK_S,
            measure_s=MEASURE_S,
        )
        for schedule in batch.schedules.values()
    ]
    winner = p.Winner(outcome=outcomes[0], algorithm=None, tf32=False, bundle=b"kernel")
    if batch.kind == "finalists":
        worker.queue.close(p.BatchResult(lease=batch.lease, verdict="done", winner=winner))
        return max(min(FINALIST_S * len(outcomes), batch.allowed_s), CHECK_S * len(outcomes))
    results = [
        p.TrialResult(position=i, outcome=each, winner=None if i else winner)
        for i, each in enumerate(outcomes)
    ]
    worker.queue.report(p.Report(lease=batch.lease, results=results))
    worker.queue.close(p.BatchResult(lease=batch.lease, verdict="done"))
    return (BUILD_S + CHECK_S + MEASURE_S) * len(outcomes)


@pytest.mark.parametrize(("layers", "limit_s"), [(1, 10), (24, 30)])
def test_finalists_fit_inside_the_limit_and_every_layer_has_a_record(
    tmp_path, monkeypatch, layers, limit_s
):
    now_s, kinds = 0.0, []
    monkeypatch.setattr(job_scheduler, "time", SimpleNamespace(monotonic=lambda: now_s))
    with closing(Database(str(tmp_path / "warptune.db"))) as database:
        worker = ScriptedWorker(database)
        items = [api.JobItem(workload=matmul(64, 64, 8 * (i + 1))) for i in range(layers)]
        request = api.JobRequest(items=items, target="cpu", time_limit_s=limit_s)
        job = worker.service.submit_job(request)
        scheduler = worker.scheduler(job)
        while not worker.service.job_summary(job.id).finished:
            scheduler.catch_up(set(), served=True)
            assert scheduler.advance(1)
            for batch in map(worker.claim, worker.waiting()):
                kinds.append(batch.kind)
                now_s += run(worker, batch, latency_us=100 - len(kinds) / 100)
        job = worker.service.job(job.id)
    assert (job.state, all(task.best for task in job.tasks)) == ("done", True)
    assert "finalists" in kinds
    assert now_s == pytest.approx(job.elapsed_s) == pytest.approx(limit_s, abs=1.5)
