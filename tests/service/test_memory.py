"""Workloads that are too large fail at once, and a cancel stops the work. Memory is capped."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil
import pytest

from tests.making import conv, gemv, matmul, span
from tests.service.servers import WARPTUNE, Service, is_alive
from tests.waiting import until
from warptune import parse_workload
from warptune_compiler.buckets import buckets
from warptune_compiler.templates.registry import search_space
from warptune_workers import host_memory
from warptune_workers.capacity import MOST_FINALISTS, TooLargeError, footprint
from warptune_workers.devices import cpu_device
from warptune_workers.evaluator import Evaluator


def newest_device_process(parent):
    """A process that holds a device is known by having offered itself to the OOM killer."""

    def holds_a_device(process):
        with suppress(OSError):
            return Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"

    return max(filter(holds_a_device, parent.children(True)), key=psutil.Process.create_time)


@pytest.mark.parametrize("most_rows", [2**30, 2**24])
def test_a_range_whose_last_bucket_is_too_large_runs_no_trial(tmp_path, most_rows):
    """The second is too large only for the process's own limit."""
    (tmp_path / "task.json").write_text(json.dumps(matmul(span(1, most_rows), 8, 8).to_json()))
    command = [*WARPTUNE, "tune", tmp_path / "task.json", "--target", "cpu", "--json"]
    capped = ["prlimit", f"--data={3 << 30}", "--cpu=100", *command, "--db", tmp_path / "db"]
    task = json.loads(subprocess.run(capped, capture_output=True).stdout)
    assert (task["state"], task["trials_done"]) == ("failed", 0)
    assert "GiB of memory" in task["reason"]
    assert task["reason"].endswith("has 3 GiB")


def test_a_worker_with_too_little_free_memory_refuses_before_it_allocates():
    with Evaluator(cpu_device()) as evaluator:
        assert evaluator.why_unhealthy() is None
        child = newest_device_process(psutil.Process())
        child.rlimit(psutil.RLIMIT_AS, (child.memory_info().vms + (100 << 20),) * 2)
        with pytest.raises(TooLargeError, match=r"MiB of memory, .* the worker's host has only"):
            list(evaluator.evaluate(matmul(2**17, 64, 8), [None]))


@pytest.mark.parametrize(
    "workload",
    [
        matmul(2**18, 64, 8),
        matmul(2**16, 64, 8, "float16", gated=True, activation="silu", residual="after_activation"),
        gemv(1, 4096, 2048, "float32"),
        conv(384, 32, 32, "float32", padding=1),
        matmul(4, 4096, 4096, quant={"format": "int8", "group_size": 32, "activations": "int8"}),
        parse_workload(
            {
                "op": "attention",
                "heads": 2,
                "q_length": 2048,
                "kv_length": 2048,
                "head_dim": 32,
                "dtype": "float32",
            }
        ),
    ],
    ids=lambda workload: workload.describe(),
)
def test_the_estimate_is_not_under_the_peak(workload):
    device = cpu_device()
    space, rng = search_space(workload, device.target), Random(0)
    schedules = [space.sample(rng) for _ in range(MOST_FINALISTS)]
    with Evaluator(device) as evaluator:
        assert next(evaluator.evaluate(workload, schedules[:1])).ok
        assert all(each.outcome.ok for each in evaluator.finalists(workload, schedules, 1))
        child = newest_device_process(psutil.Process())
        status = Path(f"/proc/{child.pid}/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    assert peak <= footprint(*buckets(workload), device).peak < 3 * peak + (256 << 20)


def test_a_limit_on_any_control_group_above_the_process_counts(tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/outer/inner\n")
    for group, limit in (("outer", 64 << 20), ("outer/inner", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text(f"anon {16 << 20}\nfile {40 << 20}\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.free_host_bytes() == 48 << 20


ENDLESS_REFERENCE = """
import sys
if "serve(" in " ".join(sys.orig_argv):
    import pathlib, signal
    from warptune.operators.fused import FusedWorkload
    usual = FusedWorkload.reference
    def reference(self, tensors):
        if self.k == 77:
            pathlib.Path(__file__).with_name("begun").touch()
            signal.pause()
        return usual(self, tensors)
    FusedWorkload.reference = reference
"""


def test_a_cancel_ends_the_process_that_is_making_the_reference(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ENDLESS_REFERENCE)
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    with Service(tmp_path / "db", environment={"PYTHONPATH": paths}) as service:
        task = service.client.submit(matmul(8, 8, 77), "cpu", trials=1)
        until((tmp_path / "begun").exists)
        child = newest_device_process(psutil.Process(service.popen.pid))
        service.client.cancel(task)
        until(lambda: not is_alive(child))
        later = service.client.wait(service.client.submit(matmul(8, 8, 8), "cpu", 1), timeout=120)
        assert (later.state, service.client.refresh(task).trials_done) == ("done", 0)
