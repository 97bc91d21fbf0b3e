"""One service, with this machine's devices as its workers."""

import io
import json
import math
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.making import THOROUGH, assert_close, conv, gemv, matmul, problem, span
from tests.runtime.test_workloads import PLAIN, SPELLINGS
from tests.service.servers import TOKENS, Service, free_port
from tests.waiting import until
from warptune import Client, InputError, ServiceError
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

WORKLOAD = matmul(24, 24, 24, bias=True)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("api") / "warptune.db") as running:
        yield running


@pytest.fixture(scope="module")
def tuned(service):
    return service.client.wait(
        service.client.submit(WORKLOAD, "cpu", trials=10, seed=1), timeout=120
    )


def test_a_task_ends_with_its_trials_and_a_record_that_runs(service, tuned):
    trials = list(service.client.trials(tuned))
    assert (tuned.state, tuned.trials_done, {each.status for each in trials}) == (
        "done",
        10,
        {"ok"},
    )
    assert len({json.dumps(each.schedule, sort_keys=True) for each in trials}) == 10
    assert all(each.source_hash and each.toolchain for each in trials)
    assert trials[-1].predicted_us > 0
    assert tuned.best.schedule in [each.schedule for each in trials]
    found = service.client.lookup(WORKLOAD, "cpu")
    assert (found.match, found.verified, found.record) == ("exact", True, tuned.best)
    assert 0 < found.record.error < 1e-6
    inputs, expected = problem(WORKLOAD)
    assert_close(service.client.load(WORKLOAD, "cpu")(**inputs), expected, WORKLOAD)


def test_lists_are_paged(service, tuned):
    path, pages, cursor = f"/v1/tasks/{tuned.id}/trials", [], ""
    while cursor is not None:
        page = service.http.get(path, params={"limit": 4, "cursor": cursor}).json()
        pages, cursor = [*pages, page["items"]], page["next"]
    assert [len(each) for each in pages] == [4, 4, 2]
    assert service.items(path, order="newest", limit=1) == pages[-1][-1:]
    assert (
        service.items("/v1/records", op="batch_matmul", dtype="float32")[0]["id"] == tuned.best.id
    )
    assert service.items("/v1/records", op="batch_matmul", dtype="float16") == []


def test_workers_devices_and_metrics(service, tuned):
    assert {tuned.device, "emulator:sm_80"} <= {
        each["device"] for each in service.items("/v1/workers")
    }
    assert {each["key"]: each["emulated"] for each in service.items("/v1/devices")}[
        "emulator:sm_90"
    ] is True
    metrics = service.http.get("/metrics").text
    assert f'warptune_queue_depth{{device="{tuned.device}"}} 0.0' in metrics
    assert 'warptune_trials_total{status="ok"} 10.0' in metrics
    assert "warptune_worker_utilisation{" in metrics


def test_events_follow_a_range_to_one_bundle_for_all_its_sizes(service):
    workload = gemv(span(1, 4), 16, 64, "float32", ("gptq", 32))
    task = service.client.submit(workload, trials=6, target="cpu")
    with service.http.stream("GET", f"/v1/tasks/{task.id}/events") as answer:
        events = [json.loads(line[5:]) for line in answer.iter_lines() if line.startswith("data:")]
    assert (events[-1]["state"], events[-1]["trials_done"], events[-1]["buckets"]) == (
        "done",
        6,
        ["m 1", "m 2", "m 3..4"],
    )
    assert len(events) > 2
    assert len(events[-1]["best"]["schedule"]["buckets"]) == 3
    inputs, expected = problem(workload, m=3)
    assert service.client.lookup(workload.with_sizes({"m": 3}), "cpu").match == "range"
    assert_close(
        service.client.load(workload.with_sizes({"m": 3}), "cpu")(**inputs), expected, workload
    )


def test_a_cancelled_job_gets_records_for_its_ranges_in_one_download(service, tmp_path):
    workload = gemv(span(1, 2), 16, 32, "float32")
    job = service.client.submit_job([(workload, 1)], "cpu", trials=5000)
    with pytest.warns(UserWarning, match="(?s)0 of 1 bundles.*gemv .*gets its record at the end"):
        assert zipfile.ZipFile(io.BytesIO(service.client.download(job))).namelist() == [
            "MISSING.txt"
        ]
    answer = service.http.get(f"/v1/jobs/{job.id}/bundles")
    assert answer.headers["Warptune-Missing"] == "1"
    assert f"job-{job.id}-0-of-1.zip" in answer.headers["Content-Disposition"]
    until(lambda: service.client.refresh(job.summary()).trials_done)
    assert service.client.cancel(job).state == "cancelled"
    (task,) = service.client.wait(job, timeout=120).tasks
    assert (task.state, task.best.workload, task.best.exact) == ("cancelled", workload, True)
    with zipfile.ZipFile(io.BytesIO(service.client.download(job))) as bundles:
        assert bundles.namelist() == [task.best.file_name]
        assert bundles.read(task.best.file_name) == service.client.download(task.best)
    (full,), (summary,) = (
        service.items("/v1/jobs", order="newest", limit=1, summary=each) for each in (False, True)
    )
    assert full == summary | {"tasks": [task.model_dump(mode="json")]}


def test_records_move_through_services_and_importing_takes_the_worker_token(
    service, tuned, tmp_path
):
    path = tmp_path / "records.zip"
    exported = service.client.export_records(path)
    assert exported == len(list(service.client.records())) > 0
    with Service(tmp_path / "other.db", environment=TOKENS) as other:
        with pytest.raises(ServiceError, match="needs the worker token"):
            other.client.import_records(path)
        with Client(other.url, TOKENS["WARPTUNE_WORKER_TOKEN"]) as trusted:
            assert [trusted.import_records(path).added for _ in range(2)] == [exported, 0]
        with Client(other.url, TOKENS["WARPTUNE_READ_TOKEN"]) as reader:
            (record,) = reader.records(WORKLOAD)
            assert reader.download(record) == service.client.download(tuned.best)
            with pytest.raises(ServiceError, match="needs the submit token"):
                reader.withdraw(record, "slow")
        with pytest.raises(InputError, match="reason"):
            other.client.withdraw(record, " ")
        assert other.client.withdraw(record, "slow").withdrawn == "slow"
        assert other.client.lookup(WORKLOAD, "cpu") is None
        assert other.client.restore(record) == record


def test_a_job_spends_its_budget_on_what_weighs_most(service):
    items = [
        (conv(6, 8, 8, "float32", algorithm="winograd"), 1),
        (matmul(32, 32, 32, "bfloat16"), 500),
    ]
    job = service.client.wait(service.client.submit_job(items, "cpu", trials=16), timeout=120)
    assert (job.state, [task.trials_done for task in job.tasks]) == ("done", [4, 12])
    assert job.total_us == pytest.approx(
        sum(task.weight * task.best.latency_us for task in job.tasks)
    )


def test_a_time_limit_and_a_cancellation_each_leave_a_record(service):
    limited = service.client.wait(
        service.client.submit(matmul(40, 24, 24), "cpu", 5000, time_limit_s=1), timeout=120
    )
    assert (limited.state, limited.best is None) == ("done", False)
    assert limited.trials_done < 5000
    task = service.client.submit(matmul(48, 24, 24), "cpu", trials=5000)
    until(lambda: service.client.refresh(task).trials_done)
    assert service.client.cancel(task).state == "cancelled"
    assert service.client.lookup(task.workload, "cpu").record.task_id == task.id


@pytest.mark.slow
def test_a_space_smaller_than_the_budget_is_used_up(service):
    workload = gemv(1, 1, 8, quant=("mlc", 8))
    knobs = search_space(workload, parse_target("cpu")).families[0].knobs
    task = service.client.wait(service.client.submit(workload, "cpu", trials=100), timeout=120)
    assert (task.state, task.trials_done) == ("done", math.prod(len(each.values) for each in knobs))


def test_a_workload_too_large_for_the_device_fails_with_the_two_sizes(service):
    task = service.client.wait(service.client.submit(matmul(2**18, 2**18, 8), "cpu"), timeout=120)
    assert task.state == "failed"
    assert task.reason.count("iB") == 2


def test_every_spelling_is_one_workload_over_http_too(service):
    def missing(content):
        return service.http.post("/v1/records/lookup", content=content).json()["detail"]

    bodies = [json.dumps({"workload": {**PLAIN, **each}, "target": "CPU"}) for each in SPELLINGS]
    details = {
        missing(each.encode(encoding))
        for each in bodies
        for encoding in ("utf-8", "utf-8-sig", "utf-16")
    }
    assert len(details) == 1
    assert "no record of conv2d 1x8x8 4096->4 3x3 nhwc float16" in details.pop()


SOUND = {"workload": WORKLOAD.to_json(), "target": "cpu"}


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ({**SOUND, "workload": {**SOUND["workload"], "m": -1}}, 422, "workload.m"),
        (
            {**SOUND, "workload": {**SOUND["workload"], "activation": "x; rm -rf"}},
            422,
            "workload.activation",
        ),
        (
            {**SOUND, "workload": {**PLAIN, "algorithm": "winograd", "dilation": 2}},
            422,
            "workload.dilation",
        ),
        ({**SOUND, "trials": 10**6}, 422, "trials"),
        ({**SOUND, "trails": 1}, 422, "trails"),
        ({**SOUND, "target": "../sm_80"}, 422, "target"),
        ({**SOUND, "target": "\ud800"}, 422, "target"),
        ({}, 422, "workload"),
        (b"{", 422, "body"),
        (b"[" * 40 + b"]" * 40, 422, "body"),
        (b" " * 2**21, 413, "body"),
    ],
    ids=range(11),
)
def test_bad_input_names_the_field_and_stores_nothing(service, body, status, field):
    before = service.items("/v1/tasks", order="newest", limit=1)
    answer = service.http.post(
        "/v1/tasks", content=body if isinstance(body, bytes) else json.dumps(body)
    )
    assert (answer.status_code, answer.json()["field"]) == (status, field)
    assert answer.headers["content-type"] == "application/problem+json"
    assert [each["id"] for each in service.items("/v1/tasks", order="newest", limit=1)] == [
        each["id"] for each in before
    ]


def test_the_client_turns_problems_into_errors(service):
    with pytest.raises(
        InputError, match=r"target: there is no device 'tpu'; on offer: .*emulator:sm_80"
    ):
        service.client.submit(WORKLOAD, "tpu")
    with pytest.raises(ServiceError, match="there is no task 999"):
        service.client.cancel(999)
    assert service.http.get("/v1/records/none").status_code == 404
    assert service.client.lookup(matmul(3, 3, 3), "cpu") is None
    assert service.client.load(matmul(3, 3, 3), "cpu", fallback=True).workload == matmul(3, 3, 3)


@pytest.mark.parametrize(
    "headers", [{"Host": "rebound.example"}, {"Origin": "http://page.example"}, {"Origin": "null"}]
)
def test_a_web_page_cannot_drive_a_service_that_has_no_tokens(service, headers):
    assert service.http.post("/v1/tasks", json=SOUND, headers=headers).status_code == 403
    assert service.http.get("/v1/tasks", headers={"Origin": service.url}).status_code == 200


def test_layers_are_swapped_from_a_service(service):
    torch = pytest.importorskip("torch")
    from warptune.torch import layer_workloads, swap_layers

    model, x = torch.nn.Sequential(torch.nn.Linear(8, 4)), torch.ones(2, 8)
    service.client.wait(
        service.client.submit(*layer_workloads(model, x), "cpu", trials=1), timeout=120
    )
    expected = model(x)
    assert list(swap_layers(model, service.url, x, strict=True).swapped) == ["0"]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.slow
def test_a_killed_service_resumes_and_repeats_nothing(tmp_path):
    with Service(tmp_path / "warptune.db") as first:
        task = first.client.submit(WORKLOAD, "cpu", trials=14)
        before = until(lambda: len(seen := list(first.client.trials(task))) >= 5 and seen)
        first.stop(signal.SIGKILL)
    with Service(tmp_path / "warptune.db") as second:
        assert second.client.wait(task, timeout=120).state == "done"
        after = list(second.client.trials(task))
        assert second.stop() == 0
    assert after[: len(before)] == before
    assert len({json.dumps(each.schedule, sort_keys=True) for each in after}) == len(after) == 14


def test_schemathesis_finds_no_server_error(tmp_path):
    # With a broker and no worker, whatever it submits only waits.
    with Service(tmp_path / "warptune.db", "--broker", f"redis://127.0.0.1:{free_port()}") as idle:
        idle.client.cancel(idle.client.submit(WORKLOAD))
        options = [
            "--checks",
            "not_a_server_error,response_schema_conformance,content_type_conformance",
            "--max-examples",
            "15" if THOROUGH else "4",
            "--seed",
            "1",
        ]
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{idle.url}/openapi.json",
            *options,
            "--exclude-path-regex",
            "events$",
            "--phases",
            "coverage,fuzzing",
        ]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout[-6000:]
        assert "Traceback" not in idle.log
