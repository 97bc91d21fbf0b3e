"""Faults, with real PostgreSQL, Redis or RabbitMQ, a service and Celery workers."""

import signal
from contextlib import ExitStack, closing

import pytest

from tests.operators.installed import with_softmax
from tests.service.fleet import Fleet
from tests.service.servers import free_port
from tests.waiting import until
from tests.workers.sabotage import Saboteur
from warptune import ServiceError
from warptune_workers.node.broker import Publisher

# The other tests run on Redis.
BROKERS = [pytest.param("redis", marks=pytest.mark.slow), "rabbitmq"]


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
    until(lambda: "is taken back: its worker fell silent" in fleet.service.log)
    assert len({each.worker_id for each in fleet.assert_ends_whole(task)}) == 2
    assert fleet.entry(doomed) == {}


@pytest.mark.slow
def test_a_frozen_worker_is_ignored_when_it_thaws(fleet):
    task, frozen = fleet.submit(), fleet.attach()
    fleet.mid_batch(task, frozen)
    frozen.popen.send_signal(signal.SIGSTOP)
    until(lambda: "is taken back" in fleet.service.log)
    before, _ = len(fleet.trials(task)), fleet.attach()
    until(lambda: len(fleet.trials(task)) > before + 2)
    frozen.popen.send_signal(signal.SIGCONT)
    fleet.assert_ends_whole(task)
    assert until(lambda: fleet.entry(frozen))


@pytest.mark.parametrize("broker", BROKERS, indirect=True)
def test_a_wiped_broker_and_then_batches_delivered_twice(fleet):
    task, worker = fleet.submit(), fleet.attach()
    fleet.mid_batch(task, worker)
    fleet.broker.crash()
    until(lambda: "broker cannot be reached" in (fleet.service.client.refresh(task).reason or ""))
    until(lambda: fleet.health().get("reason") == "the broker cannot be reached")
    fleet.broker.start()
    with closing(Publisher(fleet.broker.url)) as publisher:
        for batch in [*range(1, 9)] * 2:
            publisher.publish(fleet.entry(worker)["device"], "batch_matmul", batch)
    fleet.assert_ends_whole(task)
    until(lambda: fleet.health()["status"] == "ok")


def test_postgresql_crashes_and_then_the_service_is_killed(fleet, postgres):
    task, worker = fleet.submit(trials=28), fleet.attach()
    fleet.mid_batch(task, worker)
    postgres.crash()
    try:
        with pytest.raises(ServiceError, match="is not available"):
            fleet.service.client.refresh(task)
        until(lambda: "trying again" in worker.log or fleet.service.log.count("not available") > 3)
    finally:
        postgres.start()
    until(lambda: fleet.service.http.get("/healthz").is_success)
    before = len(fleet.trials(task))
    until(lambda: len(fleet.trials(task)) > before)
    fleet.service.stop(signal.SIGKILL)
    fleet.service = fleet.serve()
    fleet.assert_ends_whole(task)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_batch_that_kills_every_worker_is_given_up(fleet, tmp_path):
    saboteur = Saboteur(tmp_path)
    saboteur.set("kill")
    workers = [fleet.attach(CC=str(saboteur.compiler)) for _ in range(4)]
    ended = fleet.service.client.wait(fleet.submit(k=37, trials=1), timeout=120)
    assert (ended.state, ended.trials_by_status) == ("failed", {"fault": 1})
    assert "given up after 3 attempts" in ended.reason
    assert sorted(each.popen.poll() or 0 for each in workers) == [-9, -9, -9, 0]
    fleet.assert_ends_whole(fleet.submit(trials=2))


@pytest.mark.slow
def test_a_broken_device_is_set_aside_and_sigterm_drains_a_sound_one(fleet, tmp_path):
    saboteur = Saboteur(tmp_path)
    saboteur.set("idle")
    task, broken = fleet.submit(), fleet.attach(CC=str(saboteur.compiler))
    until(lambda: fleet.entry(broken).get("state") == "set_aside")
    assert "a kernel that is known to be right" in fleet.entry(broken)["reason"]
    until(
        lambda: fleet.entry(broken)["reason"] in (fleet.service.client.refresh(task).reason or "")
    )
    assert fleet.trials(task) == []
    sound = fleet.attach()
    fleet.mid_batch(task, sound)
    assert sound.stop(signal.SIGTERM) == 0
    assert len(fleet.trials(task)) % 4 == 0  # whole batches
    assert "taken back" not in fleet.service.log
    saboteur.set("")
    fleet.assert_ends_whole(task)


def test_batches_reach_only_the_workers_that_serve_their_operator(postgres, redis):
    softmax = {"op": "softmax", "rows": 8, "columns": 40, "dtype": "float32"}
    with ExitStack() as exits:
        fleet = Fleet(postgres.new_database(), redis, exits, **with_softmax())
        http, plain = fleet.service.http, fleet.attach()
        request = {"workload": softmax, "target": "cpu", "trials": 2}
        path = http.post("/v1/tasks", json=request).raise_for_status().headers["Location"]
        fleet.assert_ends_whole(fleet.submit(trials=2))
        waiting = http.get(path).json()
        assert (waiting["state"], waiting["trials_done"]) == ("queued", 0)
        assert waiting["reason"].endswith("has a template for the operator softmax")

        extended = fleet.attach(**with_softmax())
        until(lambda: http.get(path).json()["state"] == "done")
        trials = fleet.service.items(f"{path}/trials")
        assert {(t["status"], t["worker_id"]) for t in trials} == {
            ("ok", fleet.entry(extended)["id"])
        }
        extra = set(fleet.entry(extended)["operators"]) - set(fleet.entry(plain)["operators"])
        assert extra == {"softmax"}
