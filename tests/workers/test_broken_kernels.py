"""A broken candidate is one failed trial with its reason, and the next is unaffected."""

import pytest

from tests.making import conv, matmul
from tests.workers.harness import CUDA_TARGETS, GPU, evaluator, target_of
from tests.workers.sabotage import Saboteur
from warptune import InputError
from warptune_compiler.build import package
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import cast
from warptune_compiler.ir.types import DTYPES, F32, I32
from warptune_compiler.space import Schedule
from warptune_workers.building import BuildRequest, build_here
from warptune_workers.devices import find_device
from warptune_workers.evaluator import Evaluator

SMALL = matmul(32, 32, 32, layout="nn")
IN_PLACE = Schedule("cpu_matmul", {"pack_a": False, "pack_b": "none", "rows": 4, "vectors": 1})


@pytest.fixture(scope="module")
def sabotaged(tmp_path_factory):
    saboteur = Saboteur(tmp_path_factory.mktemp("cc"))
    with pytest.MonkeyPatch.context() as patch, Evaluator(find_device("cpu"), hang_s=2) as made:
        patch.setenv("CC", str(saboteur.compiler))
        yield saboteur, made


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("syntax", "build_error", "error"),
        ("wrong", "wrong_result", "small integers must give the exact result"),
        ("idle", "wrong_result", "1024 of 1024 elements are off"),
        ("stray", "wrong_result", "wrote outside its result"),
        ("unsteady", "wrong_result", "must agree bit for bit"),
        ("crash", "fault", "Segmentation fault"),
        ("hang", "timeout", "still running after 2 s"),
    ],
)
def test_on_the_cpu(sabotaged, fault, status, reason):
    saboteur, made = sabotaged
    saboteur.set(fault)
    (broken,) = made.evaluate(SMALL, [IN_PLACE])
    assert (broken.status, broken.latency_us) == (status, None)
    assert reason in broken.message
    saboteur.set("")
    (sound,) = made.evaluate(SMALL, [IN_PLACE])
    assert sound.status == "ok"
    assert sound.latency_us > 0


def plain_matmul(workload, target, terms=0, reach=0, hangs=False):
    b, type, (m, n, k) = (
        Builder("plain"),
        DTYPES[workload.dtype],
        (workload.m, workload.n, workload.k),
    )
    a, right, out = (
        b.tensor("a", type, [m, k]),
        b.tensor("b", type, [n, k]),
        b.tensor("out", type, [m, n]),
    )
    with b.launch("plain", m, n) as (row, column):
        total = b.local("total", F32, fill=0.0)
        for i in b.loop("i", k + terms):
            b.store(total.at(), total[()] + cast(a[row, i], F32) * cast(right[column, i], F32))
        for _ in b.loop("round", 2**30 if hangs else 0):
            for _ in b.loop("turn", cast(total[()] * total[()], I32) + 2**20):
                b.store(total.at(), total[()] * 0.5 + 1.0)
        b.store(out.at(row, column + reach), cast(total[()], type))
    return package(b.finish(), workload, target, Schedule("matmul_mma", {})).to_bytes()


@pytest.mark.parametrize("target", [CUDA_TARGETS[0], GPU])
def test_on_cuda(target):
    workload, described = matmul(4, 32, 4096, "bfloat16"), target_of(target)
    with Evaluator(find_device(target), hang_s=4) as made:
        for fault, status in [
            ({"terms": -1}, "wrong_result"),
            ({"reach": 2**30}, "fault"),
            ({"hangs": True}, "timeout"),
        ]:
            outcome = made.check(workload, plain_matmul(workload, described, **fault))
            assert outcome.status == status, outcome.message
        assert made.check(workload, plain_matmul(workload, described)).status == "ok"


def test_a_verifiers_rejection_is_a_status_that_names_the_kernel_and_buffer(monkeypatch):
    monkeypatch.setattr("warptune_compiler.passes.pipeline.insert_barriers", lambda kernel: kernel)
    workload, target = conv(8, 8, 8, algorithm="winograd"), target_of("emulator:sm_80")
    built = build_here(BuildRequest(workload=workload, target=target, schedule={}, limit_s=60))
    assert (built.outcome.status, built.bundle) == ("rejected", None)
    assert "kernel transform_input: byte" in built.outcome.message
    assert "of staging" in built.outcome.message


def test_a_schedule_outside_the_space_and_an_error_over_the_bound():
    strict = conv(8, 32, 32, max_error=4e-4)
    invalid, imprecise, precise = evaluator("emulator:sm_80").evaluate(
        strict,
        [
            Schedule("winograd_mma", {"tile": 3}),
            Schedule("winograd_mma", {"tile": 4}),
            Schedule("implicit_gemm_mma", {}),
        ],
    )
    assert (invalid.status, imprecise.status, precise.status) == ("invalid", "wrong_result", "ok")
    assert precise.error < 4e-4 < imprecise.error


def test_a_workload_too_large_for_the_device_names_both_sizes():
    with pytest.raises(InputError, match=r"needs [\d,.]+ GiB .* has [\d,.]+ [GM]iB"):
        list(evaluator("cpu").verify(matmul(2**18, 2**18, 8), [None]))
