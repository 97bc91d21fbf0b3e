"""A model's kernels run on as many threads as PyTorch is set to.

OpenMP keeps the threads that it starts, so each case counts those of a new Python thread.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import warptune
from tests.making import ROOT
from tests.needs import require
from warptune.internal.host import can_run

torch = pytest.importorskip("torch")
pytest.importorskip("warptune.torch")

from tests.pytorch import running  # noqa: E402
from warptune.torch import _lowering, _records  # noqa: E402
from warptune.torch._binding import BoundLayer  # noqa: E402

TASKS = Path("/proc/self/task")
pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


def threads_of(call):
    def count():
        before = set(TASKS.iterdir())
        with torch.no_grad():
            call()
        return 1 + len(set(TASKS.iterdir()) - before)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(count).result()


def test_an_optimized_model(threads):
    model, x = torch.nn.Linear(256, 256), torch.ones(64, 256)
    with running.default_kernels(inductor=False):
        fast = running.optimized(model, x)
        assert running.runs_ours(fast, x)
    assert threads_of(lambda: fast(x)) == threads


def test_a_stored_bundle_whose_code_has_fixed_threads(threads):
    require(can_run("sse2"), "an x86 CPU")
    layer = BoundLayer(warptune.load(ROOT / "tests" / "fixtures" / "cpu_fixed_threads.wtk"), [])
    tensors = [torch.ones(64, 32), torch.ones(96, 32), torch.zeros(64, 96)]

    def call():
        torch.get_num_threads()
        _lowering.run_layer(_lowering.address_table([layer]), 0, tensors, [])

    assert threads_of(call) == threads
    assert (tensors[-1] == 32).all()


def test_kernels_are_tuned_for_that_count(threads):
    assert _records._environment()["OMP_NUM_THREADS"] == str(threads)
