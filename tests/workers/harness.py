"""Runs kernels through the worker's own checks, for the tests of every template."""

import atexit
import json
import pickle
import traceback
from functools import cache
from itertools import chain

import pytest

from tests.making import SAMPLES, THOROUGH
from warptune.workloads import parse_workload
from warptune_compiler.buckets import buckets
from warptune_compiler.templates.registry import search_space
from warptune_workers.child import Child
from warptune_workers.devices import find_device
from warptune_workers.evaluator import Evaluator

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
CUDA_TARGETS = ["emulator:sm_80", "emulator:sm_90", GPU]
TARGETS = ["cpu", *CUDA_TARGETS]


def target_of(name):
    """The compiler's target for "cpu", "emulator:sm_80", "emulator:sm_90" or "cuda"."""
    return find_device(name).target


@cache
def evaluator(name):
    """One for the whole session, since starting its processes takes seconds."""
    made = Evaluator(find_device(name))
    atexit.register(made.close)
    return made


def choices_to_check(workload, target, seed):
    """The default; in the full check, SAMPLES of each template, in every bucket that has it."""
    spaces = [search_space(bucket.workload, target) for bucket in buckets(workload)]
    rows = [[space.default for space in spaces]]
    offers = [[family.name for family in space.families] for space in spaces]
    for name in dict.fromkeys(chain(*offers)) if THOROUGH else ():
        columns = [
            space.samples(SAMPLES, seed, name) if name in offer else [space.default]
            for space, offer in zip(spaces, offers, strict=True)
        ]
        rows += [[c[i % len(c)] for c in columns] for i in range(max(map(len, columns)))]
    return [row[0] if len(row) == 1 else row for row in rows]


def assert_right(workload, target, schedules=(None,)):
    """Build each schedule and run every check on it, at every checked size. Gives the outcomes.

    A schedule is a `Schedule`, a list with one for each bucket, or None for the default.
    """
    workload = parse_workload(workload) if isinstance(workload, dict) else workload
    candidates = list(evaluator(target).verify(workload, list(schedules)))
    assert candidates, "there are no schedules to check"
    _assert_passed(workload, target, candidates)
    return [outcome for outcome, _ in candidates]


def assert_bundle_right(bundle, target):
    """The same for a `Bundle` that the test has built itself."""
    data, workload = bundle.to_bytes(), bundle.manifest.workload
    outcome = evaluator(target).check(workload, data)
    _assert_passed(workload, target, [(outcome, data)])
    return outcome


def _assert_passed(workload, target, candidates):
    failures = [
        f"{json.dumps(outcome.schedule) if outcome.schedule else 'the default schedule'}\n"
        f"    {outcome.status}: {outcome.message}"
        for outcome, _ in candidates
        if not outcome.ok
    ]
    if failures:
        heading = f"{len(failures)} of {len(candidates)} failed: {workload.describe()} on {target}"
        pytest.fail("\n".join([heading, *failures]), pytrace=False)
    if target == "cuda":
        device = evaluator(target).device
        assert device.kind == "cuda" and not device.emulated
        for _, bundle in candidates:
            assert _child("cuda").call(_loads_cubins, bundle), "the GPU ran PTX, not our cubin"


def _loads_cubins(bundle):
    from warptune.internal.bundle import Bundle
    from warptune.internal.cuda.modules import Modules

    return Modules(Bundle.read(bundle).code, 0).from_cubins


def in_emulator(arch, function, *arguments):
    """Run a module-level function in a long-lived process whose CUDA driver is the emulator.

    Arguments and result may be any picklable values. After an exception the process is replaced,
    since CUDA errors are sticky.
    """
    return _call_in(arch, function, arguments)


def on_gpu(function, *arguments):
    """The same with the real driver, for tests marked `gpu`."""
    return _call_in("cuda", function, arguments)


def _call_in(driver, function, arguments):
    child = _child(driver)
    result, raised = pickle.loads(
        child.call(_unpack_and_call, driver, pickle.dumps((function, arguments)))
    )
    if raised is not None:
        child.close()
        raise raised
    return result


@cache
def _child(driver):
    child = Child()
    atexit.register(child.close)
    return child


@cache
def _install(driver):
    if driver != "cuda":
        import warptune_emulator

        warptune_emulator.install(driver.removeprefix("emulator:"))


def _unpack_and_call(driver, payload):
    _install(driver)
    function, arguments = pickle.loads(payload)
    try:
        return pickle.dumps((function(*arguments), None))
    except BaseException as error:  # pytest's own failures are not Exceptions
        raised = error
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raised = AssertionError(repr(error))
        raised.add_note(f"In the child process:\n{traceback.format_exc()}")
        return pickle.dumps((None, raised))
