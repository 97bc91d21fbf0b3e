"""The CPU's templates, through the workers' own checks. TEST_SAMPLES=20 makes it the full check."""

import pytest

from tests.making import conv, gemv, matmul
from warptune_compiler.build import functions
from warptune_compiler.codegen.c import c_source
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space

SIX_CORES = parse_target({"kind": "cpu", "isa": "avx512", "threads": 6})


def source_of(workload, schedule):
    complete = search_space(workload, SIX_CORES).complete(schedule)
    ((_, function),) = functions(workload, SIX_CORES, complete)
    return c_source(lower(function, SIX_CORES), SIX_CORES)


@pytest.mark.parametrize(
    "workload",
    [
        gemv(2, 768, 1024, "float32"),
        gemv(2, 256, 256, quant=("gptq", 32)),
        conv(20, 16, 40, padding=1, layout="nchw"),
    ],
    ids=lambda workload: workload.describe(),
)
def test_one_thread_never_enters_openmp(workload):
    for family in search_space(workload, SIX_CORES).families:
        assert family.knobs[-1].values == (1, 2, 4, 6)
        assert "#pragma omp" not in source_of(workload, Schedule(family.name, {"threads": 1}))
        assert "num_threads(4)" in source_of(workload, Schedule(family.name, {"threads": 4}))


def test_only_a_tiny_kernel_has_one_thread_by_default():
    def threads(workload):
        space = search_space(workload, SIX_CORES)
        return space.complete(Schedule("cpu_matmul", {"rows": 4})).knobs["threads"]

    assert threads(matmul(16, 16, 16, batch=4)) == 1
    assert threads(matmul(256, 256, 256)) == 6
