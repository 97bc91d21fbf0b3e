"""The coordinator and the work queue, with the test as the worker. On SQLite and on PostgreSQL."""

from collections import Counter

import pytest

from tests.making import bundle_of, matmul, span
from tests.waiting import until
from warptune import __version__, api, parse_workload
from warptune_service.coordinator.loop import Coordinator
from warptune_service.errors import DatabaseAway
from warptune_service.store import leader, searching
from warptune_service.store.database import now
from warptune_service.store.leases import lease_s
from warptune_service.store.tables import batches, workers
from warptune_service.store.work_queue import SqlWorkQueue
from warptune_service.tuning_service import TuningService
from warptune_workers.devices import cpu_device
from warptune_workers.node import protocol as p
from warptune_workers.outcome import Outcome


class Scene:
    """Also the coordinator's channel to its workers."""

    def __init__(self, database, local=False):
        self.service, self.work_queue = TuningService(database, None), SqlWorkQueue(database)
        self.messages, self.heartbeats = [], {}
        self.coordinator = Coordinator(database, self, None, local)
        self.worker = self.attach()

    def publish(self, device, op, batch_id):
        self.messages.append(batch_id)

    def ping(self):
        pass

    def attach(self, operators=("batch_matmul",), slots=1, version=__version__):
        registration = p.Registration(
            name="test",
            version=version,
            device=cpu_device().to_json(),
            slots=slots,
            operators=operators,
        )
        worker = self.work_queue.register(registration).worker_id
        self.heartbeats[worker] = {"state": "on"}
        return worker

    def submit_gemv(self):
        workload = parse_workload({"op": "gemv", "n": 64, "k": 64, "dtype": "float32"})
        return self.service.submit_task(api.TaskRequest(workload=workload, trials=40)).id

    def until_reason(self, task):
        return until(lambda: self.step() is not None and self.service.task(task).reason)

    def submit(self, k=64, trials=40):
        return self.service.submit_task(
            api.TaskRequest(workload=matmul(64, 64, k), trials=trials)
        ).id

    def step(self):
        for worker, news in self.heartbeats.items():
            self.work_queue.heartbeat(p.Heartbeat(worker_id=worker, leases=[], busy_s=0, **news))
        self.coordinator.step()
        return self.messages

    def claim(self, batch=None):
        until(lambda: batch in self.step() if batch else self.step())
        batch = batch or self.messages[0]
        self.messages[:] = [each for each in self.messages if each != batch]
        return self.work_queue.claim(p.Claim(worker_id=self.worker, batch_id=batch))

    def report(self, batch, position, **fields):
        outcome = Outcome(
            **{
                "schedule": batch.schedules[position],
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
        result = p.TrialResult(position=position, outcome=outcome, winner=winner or None)
        return self.work_queue.report(p.Report(lease=batch.lease, results=[result])).proceed

    def close(self, batch, verdict="done", **fields):
        result = p.BatchResult(lease=batch.lease, verdict=verdict, message="because", **fields)
        self.work_queue.close(result)


@pytest.fixture
def scene(database, monkeypatch):
    monkeypatch.setenv("WARPTUNE_LEASE_S", "1")
    return Scene(database)


def test_a_silent_workers_batch_goes_on_without_it_and_nothing_counts_twice(scene):
    task, first = scene.submit(), scene.claim()
    assert (
        scene.work_queue.claim(p.Claim(worker_id=scene.worker, batch_id=first.lease.batch_id))
        is None
    )
    assert scene.report(first, 0)
    assert scene.report(first, 0, latency_us=0.5)
    second = scene.claim(first.lease.batch_id)
    assert (second.lease.attempt, list(second.schedules)) == (2, [1, 2, 3])
    assert not scene.report(first, 1)
    scene.close(first)
    assert scene.report(second, 1, latency_us=2.0)
    state = scene.service.task(task)
    assert (state.trials_done, state.latency_us, state.best.latency_us) == (2, 1.0, 1.0)


def test_silence_during_an_outage_does_not_cost_a_worker_its_batch(scene):
    _, batch = scene.submit(), scene.claim()
    with scene.service.database.writing() as connection:  # the coordinator did not run either
        connection.execute(batches.update().values(heartbeat_at=now() - 100))
    scene.step()
    assert scene.report(batch, 0)


def test_batches_that_will_be_taken_back_have_no_spare_ones_ahead_of_them(database):
    scene = Scene(database)
    silent = [scene.attach(), scene.attach()]
    scene.submit()
    until(lambda: len(scene.step()) == 5)  # one for each worker, and two spare
    for worker in silent:
        scene.work_queue.claim(p.Claim(worker_id=worker, batch_id=scene.messages.pop(0)))
        del scene.heartbeats[worker]
    with database.writing() as connection:
        late = workers.update().where(workers.c.id.in_(silent))
        connection.execute(late.values(seen_at=now() - 0.51 * lease_s()))
    scene.coordinator = Coordinator(database, scene, None, False)
    for _ in range(5):  # the worker that is left still gets work
        batch = scene.claim()
        for position in batch.schedules:
            scene.report(batch, position)
        scene.close(batch)
    assert len(scene.step()) == 1


def test_a_lost_message_is_published_again(scene):
    scene.submit(trials=2)
    (batch,) = until(scene.step)
    scene.messages.clear()
    assert scene.claim(batch).lease.attempt == 1


def test_messages_that_never_arrive_are_reported_and_fail_no_trial(scene):
    task = scene.submit(trials=2)
    assert "not receiving batches" in scene.until_reason(task)
    with scene.service.database.writing() as connection:
        connection.execute(batches.update().values(publications=1000))
    scene.step()
    batch = scene.claim()
    assert (batch.lease.attempt, scene.service.task(task).trials_done) == (1, 0)


def test_a_batch_is_tried_a_bounded_number_of_times(scene):
    task = scene.submit(trials=2)
    for verdict in ("released", "crashed", "released", "crashed", "crashed"):
        scene.close(scene.claim(), verdict)
    until(lambda: scene.step() is not None and scene.service.task(task).finished)
    ended = scene.service.task(task)
    assert (ended.state, ended.trials_by_status) == ("failed", {"fault": 2})
    assert "given up after 3 attempts; the last: because" in ended.reason


def test_cancelling_keeps_what_was_measured_and_stops_the_worker(scene):
    task, batch = scene.submit(), scene.claim()
    beat = p.Heartbeat(worker_id=scene.worker, state="on", leases=[batch.lease], busy_s=0)
    with scene.service.database.writing() as connection:
        searching.stop_batches(connection, [batch.lease.batch_id])  # as a time limit does
    assert scene.work_queue.heartbeat(beat).revoked == []
    assert scene.service.cancel_task(task).state == "cancelled"
    assert scene.work_queue.heartbeat(beat).revoked == [batch.lease]
    assert not scene.report(batch, 0)
    assert scene.service.task(task).best.latency_us == 1.0


def test_a_winner_that_fails_as_a_finalist_is_not_served(scene):
    task, batch = scene.submit(trials=1), scene.claim()
    scene.report(batch, 0)
    scene.close(batch)
    finalists = until(scene.claim)
    assert finalists.kind == "finalists"
    scene.close(finalists, "failed", latencies_us=[None])
    assert (scene.service.task(task).state, scene.service.task(task).best) == ("failed", None)


def test_tasks_share_the_workers_fairly(scene):
    tasks, served = [scene.submit(k, trials=400) for k in (32, 48, 64)], Counter()
    for _ in range(9):
        batch = until(scene.claim)
        served[batch.workload["k"]] += 1
        scene.report(batch, 0, status="invalid", latency_us=None)
        scene.close(batch)
    assert len(served) == len(tasks)
    assert max(served.values()) - min(served.values()) <= 2


def test_with_no_trial_count_a_search_ends_when_it_has_converged(scene):
    task = scene.submit(trials=None)
    while (batch := until(scene.claim)).kind == "trials":
        for position in batch.schedules:
            scene.report(batch, position)
        scene.close(batch)
    assert 64 <= scene.service.task(task).trials_done <= 80


def test_a_worker_of_another_release_is_refused(scene):
    with pytest.raises(
        p.Refused, match=f"the worker is warptune 9.9.0, and the service is {__version__}"
    ):
        scene.attach(version="9.9.0")


def test_a_task_waits_for_a_worker_that_serves_its_operator_and_no_other_can_claim_it(scene):
    task = scene.submit_gemv()
    assert scene.until_reason(task).endswith("has a template for the operator gemv")
    assert scene.messages == []
    able = scene.attach(["gemv"])
    batch = until(scene.step)[0]
    assert scene.work_queue.claim(p.Claim(worker_id=scene.worker, batch_id=batch)) is None
    assert scene.work_queue.claim(p.Claim(worker_id=able, batch_id=batch)).workload["op"] == "gemv"
    assert scene.service.task(task).reason is None


def test_an_operator_that_few_workers_serve_leaves_room_for_the_others(scene):
    scene.attach(slots=6)
    scene.attach(["gemv"])
    scene.submit_gemv()
    scene.submit(trials=400)
    until(lambda: len(set(scene.step())) >= 12)
    queued = Counter(batch.op for batch in scene.coordinator.delivery.open_batches())
    assert queued == {"gemv": 2, "batch_matmul": 10}  # half as many again as there are slots


@pytest.mark.parametrize(("local", "state"), [(True, "failed"), (False, "queued")])
def test_what_no_worker_can_do_fails_only_if_none_can_come(database, local, state):
    scene = Scene(database, local)
    scene.heartbeats[scene.worker] = {"state": "set_aside", "reason": "CUDA_ERROR_UNKNOWN"}
    causes = {scene.submit(): "is set aside: CUDA_ERROR_UNKNOWN", scene.submit_gemv(): "gemv"}
    for task, cause in causes.items():
        assert scene.until_reason(task).endswith(cause)
        assert scene.service.task(task).state == state


def test_a_range_is_not_left_assembling_on_the_only_device_when_that_breaks(database):
    scene = Scene(database, local=True)
    request = api.TaskRequest(workload=matmul(span(1, 64), 64, 64), trials=40)
    task = scene.service.submit_task(request).id
    batch = until(scene.claim)
    scene.report(batch, 0)
    scene.heartbeats[scene.worker] = {"state": "set_aside", "reason": "CUDA_ERROR_UNKNOWN"}
    scene.close(batch, "released")
    until(lambda: scene.step() is not None and scene.service.task(task).finished)
    assert "CUDA_ERROR_UNKNOWN" in scene.service.task(task).reason


def test_a_deposed_coordinator_cannot_write(database, monkeypatch):
    monkeypatch.setenv("WARPTUNE_LEASE_S", "600")
    first, second = leader.Leadership(database, "a"), leader.Leadership(database, "b")
    assert (first.acquire(), second.acquire(), first.renew()) == (True, False, True)
    first.fenced_database().try_writing()
    monkeypatch.setenv("WARPTUNE_LEASE_S", "1")
    until(second.acquire)
    assert not first.renew()
    with pytest.raises(DatabaseAway, match="another service took over"):
        first.fenced_database().try_writing()

    monkeypatch.setenv("WARPTUNE_LEASE_S", "600")
    with database.writing() as connection:
        leader.resign(connection, "b")
    assert leader.Leadership(database, "c").acquire()
