"""A disturbed timing is noticed, taken again within a bound, and otherwise marked."""

import os
import subprocess
from contextlib import contextmanager
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from tests.making import gemv
from warptune_workers import disturbance, timing
from warptune_workers.devices import cpu_device
from warptune_workers.disturbance import Patience, time_quietly
from warptune_workers.evaluator import Evaluator


@contextmanager
def busy_loops(cores):
    loop = ["sh", "-c", "while :; do :; done"]
    loops = [
        subprocess.Popen(["timeout", "120", "taskset", "-c", str(core), *loop]) for core in cores
    ]
    try:
        yield
    finally:
        for each in loops:
            each.terminate()
            each.wait()


def test_busy_cores_mark_a_time_as_disturbed(monkeypatch):
    """Three loops share the first core. Others leave a large machine only one more."""
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)  # as users run, with spinning threads
    first, *others = sorted(os.sched_getaffinity(0))
    workload = gemv(2, 768, 1024, "float32")
    with Evaluator(cpu_device()) as evaluator:
        next(evaluator.evaluate(workload, [None]))  # the slow start needs no load
        with busy_loops([first] * 3 + others[1:]):
            (outcome,) = evaluator.evaluate(workload, [None])
    assert (outcome.status, outcome.disturbed, outcome.timed_from) == ("ok", True, "cache")
    assert outcome.message


class Machine:
    """A device that is a hundred times slower until a given moment, and its sensor."""

    def __init__(self, monkeypatch, quiet_at_s):
        self.now_s, self._quiet_at_s = 0.0, quiet_at_s
        clock = SimpleNamespace(sleep=self.sleep, perf_counter=self.clock, monotonic=self.clock)
        monkeypatch.setattr(disturbance, "time", clock)
        monkeypatch.setattr(timing, "time", clock)

    def clock(self):
        return self.now_s

    def sleep(self, seconds):
        self.now_s += seconds

    def probe(self):
        return "busy" if self.now_s < self._quiet_at_s else None

    def watch(self):
        before = self.probe()
        return lambda: before

    def sample(self, seconds):
        self.sleep(seconds)
        return 7000.0 if self.probe() else 70.0


@pytest.mark.parametrize(
    ("quiet_at_s", "expected"), [(0, ([70], None)), (1.5, ([70], None)), (9, ([7000], "busy"))]
)
def test_a_disturbance_is_waited_out_within_a_bound(monkeypatch, quiet_at_s, expected):
    machine = Machine(monkeypatch, quiet_at_s)
    found = time_quietly(machine, [[machine.sample]], timing.CPU.trial, patience_s=2)
    assert (found.latencies_us, found.disturbance) == expected
    assert found.waited_s == pytest.approx(min(quiet_at_s, 2), abs=0.11)


def test_a_disturbance_that_never_ends_costs_a_tenth_of_the_time(monkeypatch):
    machine = Machine(monkeypatch, quiet_at_s=1e9)
    patience, waited_s = Patience(), 0.0
    for _ in range(200):
        found = time_quietly(machine, [[machine.sample]], timing.CPU.trial, patience.available_s())
        patience.spend(found.waited_s)
        waited_s += found.waited_s
        machine.sleep(0.5)  # the next build
    assert 2 < waited_s < 2.2 + machine.now_s / 10


@pytest.mark.parametrize(("slow_us", "disturbed"), [(110, False), (400, True)])
def test_noise_is_no_disturbance_but_a_wide_spread_is(slow_us, disturbed):
    times = chain([70], repeat(slow_us))
    found = time_quietly(disturbance.AlwaysQuiet(), [[lambda _: next(times)]], timing.CPU.trial, 0)
    assert (found.disturbance is not None) == disturbed


@pytest.mark.parametrize("allowed_s", [0.2, 0.8])
def test_finalists_keep_to_their_allowance(monkeypatch, allowed_s):
    machine = Machine(monkeypatch, quiet_at_s=0)
    found = time_quietly(machine, [[machine.sample]] * 6, timing.CPU.final, 0, allowed_s=allowed_s)
    assert found.latencies_us == [70] * 6
    assert allowed_s / 2 < machine.now_s < allowed_s + 1e-6
