"""Which other keys' records answer for a CPU: those without `vdpbf16ps`, or of other threads."""

import json
import os
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.making import matmul
from tests.service.filing import file_record
from tests.service.servers import WARPTUNE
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
    def as_cpu(bf16=False, threads=2, int8_dot=False):
        host = replace(host_cpu(), model="Some Model", isa="avx512", threads=threads, bf16=bf16)
        host = replace(host, int8_dot=bf16 or int8_dot)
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


def test_the_int8_dot_product_stands_between_the_two(become, database):
    dot = become(int8_dot=True).key
    file_record(database, WORKLOAD)
    assert look_up(database, become(bf16=True))[0] == dot == "cpu-some-model-avx512dot-2t"
    with pytest.raises(NotFound, match=PLAIN):
        look_up(database, become())
    file_record(database, WORKLOAD, 0.5)
    assert look_up(database, become(int8_dot=True), PLAIN) == (PLAIN, 0.5)


def test_the_plain_key_still_names_the_cpu_that_has_the_instruction(become, database):
    device = become(bf16=True)
    assert find_device(PLAIN).key == BF16
    with closing(TuningService(database, [device])) as service:
        assert service.submit_task(api.TaskRequest(workload=WORKLOAD, target=PLAIN)).device == BF16
    file_record(database, WORKLOAD)
    assert look_up(database, device, PLAIN) == (BF16, 1.0)


def test_another_thread_count_answers_only_when_there_is_no_better_and_says_so(become, database):
    def answer():
        asked = become(threads=4).key
        with closing(TuningService(database, None)) as service:
            found = service.lookup(api.LookupRequest(workload=WORKLOAD, target=asked))
        return found.record.latency_us, found.note

    answers = []
    for threads in (1, 3, 16, 8, 4):
        become(threads=threads)
        file_record(database, WORKLOAD, 100 / threads)
        answers.append(answer())
    assert [100 / latency_us for latency_us, _ in answers] == pytest.approx([1, 3, 16, 8, 4])
    assert "timed on 1 thread, and here runs on 1 thread" in answers[0][1]
    assert "timed on 8 threads, and here runs on 4 threads" in answers[3][1]
    assert answers[4][1] is None


def test_best_on_one_core_gives_the_record_of_two(cli, monkeypatch):
    two_threads = replace(host_cpu(), threads=2)
    monkeypatch.setattr("warptune_workers.devices.host_cpu", lambda: two_threads)
    with closing(Database()) as database:
        file_record(database, WORKLOAD)
    Path("task.json").write_text(json.dumps(WORKLOAD.to_json()))
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    command = [*one_core, *WARPTUNE, "best", "task.json", "--target", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "timed on 2 threads, and here runs on 1 thread" in done.stderr
