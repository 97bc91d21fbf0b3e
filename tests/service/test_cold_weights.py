"""A large model's layers are timed with weights that are not in the caches."""

import itertools
from contextlib import closing

import pytest

import warptune
from tests.making import bundle_of, gemv, matmul, problem
from tests.service.filing import file_record
from warptune import api
from warptune_compiler.targets import parse_target
from warptune_service.store.database import Database
from warptune_service.tuning_service import TuningService
from warptune_workers.backends.backend import Call
from warptune_workers.backends.cpu import CpuBackend
from warptune_workers.devices import cpu_device

CACHE_BYTES = parse_target("cpu").cache_bytes
HOT, COLD = (gemv(1, 1024, 1024, "float32", cold_weights=cold) for cold in (False, True))


@pytest.fixture
def service(tmp_path):
    database = Database(str(tmp_path / "warptune.db"))
    with closing(database), closing(TuningService(database, [cpu_device()])) as made:
        yield made


@pytest.mark.parametrize(("share", "expected"), [(0.9, HOT), (1.1, COLD)])
def test_a_job_is_cold_if_its_weights_outgrow_the_caches(service, share, expected):
    layers, no_weights = share * CACHE_BYTES / HOT.constant_bytes, matmul(8, 8, 8)
    items = [api.JobItem(workload=HOT, weight=layers), api.JobItem(workload=no_weights)]
    job = service.submit_job(api.JobRequest(items=items, target="cpu", trials=2))
    assert {task.workload for task in job.tasks} == {expected, no_weights}


def test_a_hot_time_is_never_ranked_against_a_cold_one(service):
    def latency_us(workload):
        return service.lookup(api.LookupRequest(workload=workload, target="cpu")).record.latency_us

    file_record(service.database, COLD, 9.0)
    assert latency_us(HOT) == 9.0  # with nothing better, it computes the same thing
    file_record(service.database, HOT, 2.0)
    assert (latency_us(HOT), latency_us(COLD)) == (2.0, 9.0)
    file_record(service.database, COLD, 1.0)
    assert (latency_us(HOT), latency_us(COLD)) == (2.0, 1.0)


def test_more_than_the_caches_hold_passes_between_two_uses_of_a_copy(monkeypatch):
    used, call = [], warptune.Kernel.__call__
    monkeypatch.setattr(warptune.Kernel, "__call__", lambda k, **t: used.append(k) or call(k, **t))
    kernel, backend = warptune.load(bundle_of(COLD).to_bytes()), CpuBackend()
    sample = backend.sampler(Call(kernel, COLD, {}, problem(COLD)[0]))
    while not used or used[0] not in used[1:]:
        assert sample(0.001) > 0
    between = set(itertools.takewhile(lambda each: each is not used[0], used[1:]))
    assert len(between) * COLD.constant_bytes >= CACHE_BYTES
    assert backend.timed_from(COLD) == "memory"
