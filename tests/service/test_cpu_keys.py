"""A CPU with `vdpbf16ps` has a key of its own, and also takes the records of the plain key."""

from contextlib import closing
from dataclasses import replace

import pytest

from tests.making import matmul
from tests.service.filing import file_record
from warptune import api
from warptune.internal.host import host_cpu
from warptune_service.errors import NotFound
from warptune_service.store.database import Database
from warptune_service.tuning_service import TuningService
from warptune_workers.devices import cpu_device, find_device

PLAIN, BF16 = "cpu-some-model-avx512-2t", "cpu-some-model-avx512bf16-2t"
WORKLOAD = matmul(8, 8, 8)


@pytest.fixture
def become(monkeypatch):
    def as_cpu(bf16):
        host = replace(host_cpu(), model="Some Model", isa="avx512", threads=2, bf16=bf16)
        monkeypatch.setattr("warptune_workers.devices.host_cpu", lambda: host)
        return cpu_device()

    return as_cpu


@pytest.fixture
def database(tmp_path):
    with closing(Database(str(tmp_path / "warptune.db"))) as made:
        yield made


def look_up(database, device, target="cpu"):
    with closing(TuningService(database, [device])) as service:
        record = service.lookup(api.LookupRequest(workload=WORKLOAD, target=target)).record
    return record.device, record.latency_us


def test_the_plain_keys_records_answer_until_a_faster_one_is_tuned(become, database):
    become(bf16=False)
    file_record(database, WORKLOAD, 2.0)
    device = become(bf16=True)
    assert look_up(database, device) == (PLAIN, 2.0)
    file_record(database, WORKLOAD, 1.0)
    assert look_up(database, device) == (BF16, 1.0)


def test_a_cpu_without_the_instruction_gets_none_of_its_records(become, database):
    become(bf16=True)
    file_record(database, WORKLOAD)
    with pytest.raises(NotFound, match=PLAIN):
        look_up(database, become(bf16=False))


def test_the_plain_key_still_names_the_cpu_that_has_the_instruction(become, database):
    device = become(bf16=True)
    assert find_device(PLAIN).key == BF16
    with closing(TuningService(database, [device])) as service:
        assert service.submit_task(api.TaskRequest(workload=WORKLOAD, target=PLAIN)).device == BF16
    file_record(database, WORKLOAD)
    assert look_up(database, device, PLAIN) == (BF16, 1.0)
