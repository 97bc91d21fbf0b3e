"""The coordinator and the desk, with the test as the worker. On SQLite and on PostgreSQL."""

from collections import Counter

import pytest

from tests.making import bundle_of, matmul
from tests.waiting import until
from warptune import __version__, api
from warptune_service.coordinator.loop import Coordinator
from warptune_service.front import Front
from warptune_service.store.desk import SqlDesk
from warptune_workers.devices import cpu_device
from warptune_workers.node import protocol as p
from warptune_workers.outcome import Outcome


class Scene:
    def __init__(self, database, lanes=1):
        self.front, self.desk, self.messages = Front(database, None), SqlDesk(database), []
        self.coordinator = Coordinator(
            database, lambda _, batch: self.messages.append(batch), None, local=False
        )
        self.worker = self.attach(lanes)

    def attach(self, lanes=1, version=__version__):
        return self.desk.register(
            p.Registration(name="test", version=version, device=cpu_device().to_json(), lanes=lanes)
        ).worker_id

    def submit(self, k=64, trials=40):
        return self.front.submit_task(api.TaskRequest(workload=matmul(64, 64, k), trials=trials)).id

    def turn(self):
        self.desk.heartbeat(p.Heartbeat(worker_id=self.worker, duty="on", leases=[], busy_s=0))
        self.coordinator.turn()
        return self.messages

    def claim(self, batch=None):
        until(lambda: batch in self.turn() if batch else self.turn())
        batch = batch or self.messages[0]
        self.messages[:] = [each for each in self.messages if each != batch]
        return self.desk.claim(p.Claim(worker_id=self.worker, batch_id=batch))

    def report(self, order, position, **fields):
        outcome = Outcome(
            **{
                "schedule": order.schedules[position],
                "status": "ok",
                "latency_us": 1.0,
                "error": 0.0,
                **fields,
            }
        )
        winner = outcome.ok and p.Winner(
            outcome=outcome,
            algorithm=None,
            tf32=False,
            bundle=bundle_of(matmul(64, 64, 64)).to_bytes(),
        )
        finding = p.Finding(position=position, outcome=outcome, winner=winner or None)
        return self.desk.report(p.Report(lease=order.lease, findings=[finding])).proceed

    def close(self, order, verdict="done"):
        self.desk.close(p.Closing(lease=order.lease, verdict=verdict, message="because"))


@pytest.fixture
def scene(database, monkeypatch):
    monkeypatch.setenv("WARPTUNE_LEASE_S", "1")
    return Scene(database)


def test_a_silent_workers_batch_goes_on_without_it_and_nothing_counts_twice(scene):
    task, first = scene.submit(), scene.claim()
    assert scene.desk.claim(p.Claim(worker_id=scene.worker, batch_id=first.lease.batch_id)) is None
    assert scene.report(first, 0)
    assert scene.report(first, 0, latency_us=0.5)
    second = scene.claim(first.lease.batch_id)
    assert (second.lease.attempt, list(second.schedules)) == (2, [1, 2, 3])
    assert not scene.report(first, 1)
    scene.close(first)
    assert scene.report(second, 1, latency_us=2.0)
    state = scene.front.task(task)
    assert (state.trials_done, state.latency_us, state.best.latency_us) == (2, 1.0, 1.0)


def test_a_lost_message_is_published_again(scene):
    scene.submit(trials=2)
    (batch,) = until(scene.turn)
    scene.messages.clear()
    assert scene.claim(batch).lease.attempt == 1


def test_a_batch_is_tried_a_bounded_number_of_times(scene):
    task = scene.submit(trials=2)
    for verdict in ("released", "crashed", "released", "crashed", "crashed"):
        scene.close(scene.claim(), verdict)
    until(lambda: scene.turn() is not None and scene.front.task(task).finished)
    ended = scene.front.task(task)
    assert (ended.state, ended.trials_by_status) == ("failed", {"fault": 2})
    assert "given up after 3 attempts; the last: because" in ended.reason


def test_cancelling_keeps_what_was_measured_and_stops_the_worker(scene):
    task, order = scene.submit(), scene.claim()
    assert scene.front.cancel_task(task).state == "cancelled"
    assert not scene.report(order, 0)
    assert scene.front.task(task).best.latency_us == 1.0


def test_a_winner_that_fails_as_a_finalist_is_not_served(scene):
    task, order = scene.submit(trials=1), scene.claim()
    scene.report(order, 0)
    scene.close(order)
    finalists = until(scene.claim)
    assert finalists.kind == "finalists"
    scene.close(finalists, "failed")
    assert (scene.front.task(task).state, scene.front.task(task).best) == ("failed", None)


def test_tasks_share_the_workers_fairly(scene):
    tasks, served = [scene.submit(k, trials=400) for k in (32, 48, 64)], Counter()
    for _ in range(9):
        order = until(scene.claim)
        served[order.workload["k"]] += 1
        scene.report(order, 0, status="invalid", latency_us=None)
        scene.close(order)
    assert len(served) == len(tasks)
    assert max(served.values()) - min(served.values()) <= 2


def test_with_no_trial_count_a_search_ends_when_it_has_converged(scene):
    task = scene.submit(trials=None)
    while (order := until(scene.claim)).kind == "trials":
        for position in order.schedules:
            scene.report(order, position)
        scene.close(order)
    assert 64 <= scene.front.task(task).trials_done <= 80


def test_a_worker_of_another_release_is_refused(scene):
    with pytest.raises(
        p.Refused, match=f"the worker is warptune 9.9.0, and the service is {__version__}"
    ):
        scene.attach(version="9.9.0")
