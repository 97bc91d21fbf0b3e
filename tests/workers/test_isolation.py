import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from tests.waiting import until
from tests.workers.harness import in_emulator
from warptune import InputError
from warptune_workers import child, locks, timing
from warptune_workers.child import Child, ChildHung
from warptune_workers.devices import find_device, gpu_device, local_devices
from warptune_workers.probe import describe_gpus

PARENT = """
import os, time
from warptune_workers.child import Child
child = Child()
print(child.call(os.getpid), flush=True)
child.call(time.sleep, 600)
"""


def test_a_busy_child_ends_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        busy = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    assert until(lambda: not busy.is_running() or busy.status() == psutil.STATUS_ZOMBIE)


def test_a_silent_child_is_killed_and_one_that_outlives_that_is_left(monkeypatch, caplog):
    with closing(Child()) as made:
        pid = made.call(os.getpid)
        monkeypatch.setattr(child, "_REAP_S", 0.1)
        monkeypatch.setattr(os, "killpg", lambda *_: os.kill(pid, signal.SIGSTOP))
        with pytest.raises(ChildHung, match=r"still running after 0\.5 s"):
            made.call(time.sleep, 600, limit_s=0.5)
    assert f"process {pid} outlived SIGKILL" in caplog.text


def test_nothing_is_timed_on_the_cpu_while_other_work_runs():
    order = []

    def time_something():
        with locks.exclusive(locks.CPU):
            order.append("timed")

    with locks.cpu_work():
        timer = threading.Thread(target=time_something)
        timer.start()
        time.sleep(0.2)
        order.append("built")
    timer.join()
    assert order == ["built", "timed"]


def test_clear_losers_get_few_rounds_and_finalists_are_interleaved():
    calls = []

    def sampler(name, microseconds):
        return [lambda seconds: calls.append(name) or microseconds]

    assert timing.time_interleaved([sampler("slow", 9.0)], timing.GPU.trial, best_us=1.0) == [9.0]
    assert calls == ["slow"]
    calls.clear()
    assert timing.time_interleaved([sampler("a", 1.0), sampler("b", 2.0)], timing.GPU.final) == [
        1.0,
        2.0,
    ]
    assert calls[:4] == ["a", "b", "b", "a"]


def test_a_gpus_limits_are_read_from_its_driver():
    (gpu,) = in_emulator("sm_90", describe_gpus).usable
    device = gpu_device(gpu)
    assert (device.key, device.target.arch, device.target.max_shared_bytes) == (
        "emulated-sm-90",
        "sm_90",
        232448,
    )


def test_a_cpus_key_has_its_instruction_set_and_threads():
    device = find_device("cpu")
    instructions = device.target.isa + "bf16" * device.target.bf16
    assert device.key.endswith(f"-{instructions}-{device.target.threads}t")
    assert device.target.threads <= len(os.sched_getaffinity(0))


def test_with_no_gpu_cuda_says_what_is_on_offer():
    if len(local_devices()) > 1:
        pytest.skip("this machine has a GPU")
    with pytest.raises(InputError, match=r"no usable GPU.*on offer: cpu .*emulator:sm_80"):
        find_device("cuda")
