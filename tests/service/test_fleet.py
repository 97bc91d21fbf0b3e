"""Faults, with real PostgreSQL, Redis, a service and Celery workers."""

import json
import signal
import time
from contextlib import ExitStack, closing

import pytest

from tests.making import matmul
from tests.service.servers import TOKENS, WARPTUNE, Process, Service, free_port
from tests.waiting import until
from tests.workers.sabotage import Saboteur
from warptune import ServiceError
from warptune_workers.node.broker import Publisher

TRIALS = 20


class Fleet:
    def __init__(self, db, redis, exits):
        self.db, self.redis, self._exits, self._port = db, redis, exits, free_port()
        self.service, self._acknowledged = self.serve(), {}

    def serve(self, port=None):
        environment = {**TOKENS, "WARPTUNE_LEASE_S": "3"}
        started = Service(
            self.db, "--broker", self.redis.url, port=port or self._port, environment=environment
        )
        return self._exits.enter_context(started)

    def attach(self, **environment):
        command = [
            *WARPTUNE,
            "worker",
            "--server",
            self.service.url,
            "--broker",
            self.redis.url,
            "--target",
            "cpu",
        ]
        return self._exits.enter_context(
            Process(command, {"WARPTUNE_TOKEN": "worker-secret", **environment})
        )

    def entry(self, worker):
        return next(
            (
                each
                for each in self.service.items("/v1/workers")
                if f":{worker.popen.pid}:" in each["name"]
            ),
            {},
        )

    def submit(self, k=24, trials=TRIALS):
        return self.service.client.submit(matmul(32, 32, k), "cpu", trials)

    def trials(self, task):
        """Whatever has been seen once must stay as it is."""
        listed = list(self.service.client.trials(task))
        known = self._acknowledged.setdefault(task.id, {})
        assert all(each in listed for each in known.values())
        known.update((each.id, each) for each in listed)
        return listed

    def mid_batch(self, task, worker):
        """Returns once the worker has reported a trial of this task, and is still busy."""
        until(
            lambda: (
                (me := self.entry(worker)).get("state") == "busy"
                and any(t.worker_id == me["id"] for t in self.trials(task))
            )
        )

    def assert_ends_whole(self, task):
        ended = self.service.client.wait(task, timeout=150)
        listed = self.trials(task)
        assert (ended.state, ended.trials_by_status, len(listed)) == (
            "done",
            {"ok": task.trials},
            task.trials,
        )
        assert len({json.dumps(each.schedule, sort_keys=True) for each in listed}) == task.trials
        assert self.service.client.load(ended.best).workload == task.workload
        return listed


@pytest.fixture
def fleet(postgres, redis):
    with ExitStack() as exits:
        yield Fleet(postgres.new_database(), redis, exits)


def test_a_task_waits_for_workers_spreads_over_them_and_outlives_one(fleet):
    task = fleet.submit(trials=32)
    assert (task.state, task.reason) == (
        "queued",
        "waiting for a worker: there is no CPU worker; on offer: nothing yet",
    )
    doomed, survivor = fleet.attach(), fleet.attach()
    fleet.mid_batch(task, survivor)
    fleet.mid_batch(task, doomed)
    doomed.stop(signal.SIGKILL)
    until(lambda: "is taken back: its worker fell silent" in fleet.service.log, 30)
    assert len({each.worker_id for each in fleet.assert_ends_whole(task)}) == 2
    assert fleet.entry(doomed) == {}


def test_a_frozen_worker_is_ignored_when_it_thaws(fleet):
    task, frozen = fleet.submit(), fleet.attach()
    fleet.mid_batch(task, frozen)
    frozen.popen.send_signal(signal.SIGSTOP)
    until(lambda: "is taken back" in fleet.service.log, 30)
    before, _ = len(fleet.trials(task)), fleet.attach()
    until(lambda: len(fleet.trials(task)) > before + 2)
    frozen.popen.send_signal(signal.SIGCONT)
    fleet.assert_ends_whole(task)
    assert until(lambda: fleet.entry(frozen))


def test_a_wiped_broker_and_then_batches_delivered_twice(fleet):
    task, worker = fleet.submit(), fleet.attach()
    fleet.mid_batch(task, worker)
    fleet.redis.close()
    until(lambda: "broker cannot be reached" in (fleet.service.client.refresh(task).reason or ""))
    fleet.redis.start()
    with closing(Publisher(fleet.redis.url)) as publisher:
        for batch in [*range(1, 9)] * 2:
            publisher.publish(fleet.entry(worker)["device"], batch)
    fleet.assert_ends_whole(task)


def test_postgresql_crashes_and_then_the_service_is_killed(fleet, postgres):
    task, worker = fleet.submit(trials=28), fleet.attach()
    fleet.mid_batch(task, worker)
    postgres.crash()
    try:
        with pytest.raises(ServiceError, match="is not available"):
            fleet.service.client.refresh(task)
        time.sleep(2)
    finally:
        postgres.start()
    until(lambda: fleet.service.http.get("/healthz").is_success)
    before = len(fleet.trials(task))
    until(lambda: len(fleet.trials(task)) > before)
    fleet.service.stop(signal.SIGKILL)
    fleet.service = fleet.serve()
    fleet.assert_ends_whole(task)


def test_a_second_service_answers_and_coordinates_only_once_the_first_is_gone(fleet):
    first = fleet.service
    until(lambda: "coordinating" in first.log)
    fleet.service = fleet.serve(free_port())
    task, worker = fleet.submit(), fleet.attach()
    fleet.mid_batch(task, worker)
    assert "coordinating" not in fleet.service.log
    first.stop(signal.SIGKILL)
    fleet.assert_ends_whole(task)
    assert "coordinating" in fleet.service.log


def test_a_batch_that_kills_every_worker_is_given_up(fleet, tmp_path):
    saboteur = Saboteur(tmp_path)
    saboteur.set("kill")
    workers = [fleet.attach(CC=str(saboteur.compiler)) for _ in range(4)]
    ended = fleet.service.client.wait(fleet.submit(k=37, trials=1), timeout=120)
    assert (ended.state, ended.trials_by_status) == ("failed", {"fault": 1})
    assert "given up after 3 attempts" in ended.reason
    assert sorted(each.popen.poll() or 0 for each in workers) == [-9, -9, -9, 0]
    fleet.assert_ends_whole(fleet.submit(trials=2))


def test_a_broken_device_is_set_aside_and_sigterm_drains_a_sound_one(fleet, tmp_path):
    saboteur = Saboteur(tmp_path)
    saboteur.set("idle")
    task, broken = fleet.submit(), fleet.attach(CC=str(saboteur.compiler))
    until(lambda: fleet.entry(broken).get("state") == "set_aside")
    assert fleet.trials(task) == []
    sound = fleet.attach()
    fleet.mid_batch(task, sound)
    assert sound.stop(signal.SIGTERM) == 0
    assert len(fleet.trials(task)) % 4 == 0  # whole batches
    assert "taken back" not in fleet.service.log
    saboteur.set("")
    fleet.assert_ends_whole(task)
