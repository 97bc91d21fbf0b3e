"""Times many CUDA schedules quickly, as data for the estimate and the defaults.

For each workload it starts from the defaults and from random schedules, and then changes a knob
or two of the fastest so far. It is quicker than a worker because it keeps its tensors between
trials, times briefly, and only compares each result with the default schedule's. So it makes no
records. Each trial is appended to the log as a line of JSON, and a later run goes on from there.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import time
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, ThreadPoolExecutor, wait
from functools import partial
from itertools import cycle
from pathlib import Path
from random import Random

import warptune
from warptune.errors import CompileError
from warptune.internal.bundle import Bundle
from warptune.internal.cuda import memory
from warptune.internal.cuda.driver import check, cu
from warptune.internal.integers import cdiv
from warptune.internal.tensors import Layout
from warptune_compiler.build import build
from warptune_compiler.space import ESTIMATE, Schedule
from warptune_compiler.templates.registry import search_space
from warptune_workers.backends import graphs
from warptune_workers.backends.backend import Call
from warptune_workers.backends.opening import open_backend
from warptune_workers.deviation import sum_of_squares
from warptune_workers.devices import find_device
from warptune_workers.reference.inputs import draw_inputs

HANG_S = 20
ROUND_S = 0.002
PARENTS = 6
RANDOM_TRIALS = 16  # before any schedule is changed
DRAWS = 24  # of which a random trial takes the one with the least estimate


def propose(space, tried, parents, rng):
    """A schedule that is not in `tried`: a default, a random one, or a parent's neighbour."""
    for schedule in space.defaults:
        if schedule.key not in tried:
            return schedule
    if len(tried) > RANDOM_TRIALS and parents and rng.random() < 0.9:
        for _ in range(500):
            parent = parents[int(len(parents) * rng.random() ** 2)]
            child = changed(space.family(parent.template), parent, rng)
            if child and child.key not in tried:
                return child
    drawn = [space.sample(rng) for _ in range(DRAWS)]
    return min(drawn, key=lambda each: space.family(each.template).features(each.knobs)[ESTIMATE])


def changed(family, parent, rng):
    """The schedule with up to three knobs moved, or None if that is invalid."""
    knobs = dict(parent.knobs)
    choices = [knob for knob in family.knobs if len(knob.values) > 1]
    for knob in rng.sample(choices, min(len(choices), rng.choice((1, 1, 2, 2, 3)))):
        place = knob.values.index(knobs[knob.name])
        nearby = knob.values[max(place - 2, 0) : place + 3]
        knobs[knob.name] = rng.choice(nearby if rng.random() < 0.6 else knob.values)
    return None if family.why_invalid(knobs) else Schedule(family.name, knobs)


def build_next(workload, target, tried, parents, seed):
    """Runs in the pool. Gives a schedule, and its bundle or why it has none."""
    space = search_space(workload, target)
    parents = [space.complete(each) for each in parents]
    schedule = propose(space, tried, parents, Random(seed))
    try:
        return schedule, build(workload, target, schedule).to_bytes()
    except CompileError as error:
        return schedule, str(error)


class Search:
    """One workload's tensors on the device, and its trials."""

    def __init__(self, backend, device, stream, workload, inputs, default):
        self.workload, self.times, self.tried = workload, {}, set()
        self._backend, self._device, self._stream = backend, device, stream
        count = graphs.set_count(workload.bytes_moved, device.target.l2_bytes)
        upload = partial(backend.upload, skewed=False)
        result = Layout(workload.output.shape_at({}), workload.output.dtype, device.index)
        self._sets = [
            ({name: upload(each) for name, each in inputs.items()}, memory.allocate(result))
            for _ in range(count)
        ]
        self._calls(default)[0]()
        backend.synchronize()
        expected = backend.read(self._sets[0][1]).astype("float64")
        self._expected, self._squares = backend.hold(expected), sum_of_squares(expected)

    def add(self, schedule, latency_us):
        self.tried.add(schedule.key)
        if latency_us is not None:
            self.times[schedule] = latency_us

    def parents(self):
        return sorted(self.times, key=self.times.get)[:PARENTS]

    def measure(self, bundle):
        calls, out = self._calls(bundle), self._sets[0][1]
        check(cu.cuMemsetD8(out.pointer, 0xFF, out.layout.bytes))
        self._backend.synchronize()
        calls[0]()
        self._backend.synchronize()
        error = self._backend.deviation(out, self._expected).relative_to(self._squares)
        if not error <= 2 * self.workload.error_bound:
            return {"failure": f"it differs from the default's result by {error:.1e}"}
        calls *= cdiv(graphs.least_calls(self.workload), len(calls))
        index = self._device.index
        replay = graphs.capture(index, self._stream, calls)
        sampler = graphs.replay_sampler(index, self._stream, replay, len(calls))
        sampler(0)
        return {"latency_us": round(sampler(ROUND_S), 3)}

    def _calls(self, bundle):
        """One for each set of tensors. Constants are bound only where that packs them."""
        kernel, (plan,) = warptune.load(bundle), Bundle.read(bundle).manifest.plans
        packs = any(launch.prepares for launch in plan.launches)
        calls, workspace = [], None
        for inputs, out in self._sets:
            bound = kernel
            if packs:
                bound, inputs = Call(kernel, self.workload, {}, inputs).bound()
            size = Layout((bound.workspace_bytes(),), "uint8", self._device.index)
            workspace = workspace or memory.allocate(size)
            calls.append(
                partial(bound, **inputs, out=out, workspace=workspace, stream=self._stream)
            )
        return calls


def build_default(workload, target):
    return build(workload, target).to_bytes()


def open_searches(device, workloads, pool):
    backend = open_backend(device)
    stream = int(check(cu.cuStreamCreate(0)))
    defaults = pool.map(partial(build_default, target=device.target), workloads)
    with ThreadPoolExecutor() as threads:
        drawn = threads.map(lambda each: draw_inputs(each, "real", 0), workloads)
        parts = zip(workloads, drawn, defaults, strict=True)
        return [Search(backend, device, stream, *each) for each in parts]


def resume(searches, log):
    """A trial that began and has no outcome took the last run with it."""
    by_workload = {search.workload: search for search in searches}
    for trial in map(json.loads, log.read_text().splitlines()):
        if search := by_workload.get(warptune.parse_workload(trial["workload"])):
            search.add(Schedule.from_json(trial["schedule"]), trial.get("latency_us"))


def sweep(device, searches, pool, log, end):
    turns, building, seeds = cycle(searches), {}, Random(time.time())
    while time.monotonic() < end:
        while len(building) < 2 * os.cpu_count():
            search = next(turns)
            state = frozenset(search.tried), search.parents(), seeds.random()
            building[pool.submit(build_next, search.workload, device.target, *state)] = search
        for future in wait(building, 1, FIRST_COMPLETED).done:
            search, (schedule, bundle) = building.pop(future), future.result()
            if schedule.key not in search.tried:
                run_trial(search, schedule, bundle, log)


def run_trial(search, schedule, bundle, log):
    """The line is written first as a failure, in case the kernel faults or hangs."""
    trial = {"workload": search.workload.to_json(), "schedule": schedule.to_json()}
    start = log.tell()
    print(json.dumps(trial | {"failure": "it faulted or hung"}), file=log, flush=True)
    faulthandler.dump_traceback_later(HANG_S, exit=True)
    outcome = {"failure": bundle[:200]} if isinstance(bundle, str) else search.measure(bundle)
    faulthandler.cancel_dump_traceback_later()
    log.truncate(start)
    log.seek(start)
    print(json.dumps(trial | outcome), file=log, flush=True)
    search.add(schedule, outcome.get("latency_us"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", type=Path, nargs="+")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--target", default="cuda")
    options = parser.parse_args()
    end, device = time.monotonic() + options.seconds, find_device(options.target)
    workloads = [each for suite in options.suites for each in warptune.read_workloads(suite)]
    spawn = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(max(os.cpu_count() - 1, 1), spawn)
    try:
        searches = open_searches(device, workloads, pool)
        with options.log.open("a") as log:
            resume(searches, options.log)
            sweep(device, searches, pool, log, end)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for search in searches:
        best = min(search.times.values(), default=float("nan"))
        print(f"{search.workload.describe()}: {best:.2f} us after {len(search.tried)} trials")


if __name__ == "__main__":
    main()
