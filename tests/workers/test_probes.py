"""The known kernels, on the CPU and through the CUDA driver, and what NVML adds."""

import ctypes
import subprocess
from contextlib import closing
from dataclasses import replace
from uuid import UUID

import pytest

from tests.making import bundle_of, conv, gemv, matmul
from tests.workers.harness import in_emulator
from warptune.internal.host import host_cpu
from warptune_workers.backends import graphs
from warptune_workers.backends.cpu_probes import CpuProbes
from warptune_workers.child import Child
from warptune_workers.limits import Limits
from warptune_workers.node import batches
from warptune_workers.outcome import Outcome

H100_L2 = 50 << 20


def measure_on_cuda(dtype, allow_tf32):
    from warptune.internal.cuda import driver
    from warptune.internal.cuda.driver import check, cu
    from warptune_workers.backends.cuda_probes import CudaProbes
    from warptune_workers.backends.nvml import Card

    check(cu.cuCtxSetCurrent(driver.primary_context(0)))
    stream = int(check(cu.cuStreamCreate(0)))
    probes = CudaProbes(0, stream, Card(UUID(int=0)), multiprocessors=1, steps=4)
    with pytest.MonkeyPatch.context() as patch:  # the emulator would take minutes over a round
        patch.setattr("warptune_workers.limits._ROUND_S", 0.0)
        return probes.probe(), probes.limits(matmul(64, 64, 64, dtype, allow_tf32=allow_tf32))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_gpus_known_kernels_run(arch):
    cases = [("float32", False), ("float32", True), ("float16", False)]
    found = [in_emulator(arch, measure_on_cuda, *case) for case in cases]
    assert [disturbance for disturbance, _ in found] == [None] * 3
    plain, tf32, half = (limits.flops_per_s for _, limits in found)
    assert 0 < plain < tf32 < half
    assert found[0][1].bytes_per_s > 0


@pytest.mark.skipif(host_cpu().isa != "avx512", reason="needs AVX-512")
def test_only_bfloat16_takes_its_limit_from_the_pair_instruction():
    probes = CpuProbes(replace(host_cpu(), bf16=True))
    assert probes._library.multiply_pairs
    probes.limits(matmul(8, 8, 8))
    assert set(probes._flops_per_s) == {"multiply"}
    if host_cpu().bf16:
        limits = probes.limits(matmul(8, 8, 8, "bfloat16"))
        assert limits.flops_per_s >= probes._flops_per_s["multiply_pairs"] > 0


@pytest.mark.skipif(host_cpu().isa not in ("avx2", "avx512"), reason="needs AVX2")
@pytest.mark.parametrize(
    ("form", "kernel"), [("int8", "multiply_16_bits"), ("mlc", "multiply_8_bits")]
)
def test_int8_activations_take_their_limit_from_an_integer_instruction(form, kernel):
    probes = CpuProbes(host_cpu())
    quant = {"format": form, "group_size": 32, "activations": "int8"}
    limits = probes.limits(matmul(8, 8, 64, quant=quant))
    assert limits.flops_per_s >= probes._flops_per_s[kernel] > 0


def test_the_slower_of_the_two_limits_sets_the_least_time():
    limits = Limits(bytes_per_s=1e9, flops_per_s=1e10)
    thin, square = gemv(1, 1000, 1000, "float32"), matmul(1000, 1000, 1000)
    assert (limits.limited_by(thin), limits.least_us(thin)) == ("bandwidth", pytest.approx(4008))
    assert (limits.limited_by(square), limits.least_us(square)) == ("arithmetic", 200_000)


@pytest.mark.parametrize("bytes_each", [696_576, 1_380_864, 33 << 20, 99 << 20])
def test_the_other_sets_of_tensors_outgrow_l2(bytes_each):
    assert graphs.timed_from(bytes_each, H100_L2) == "memory"
    assert (graphs.set_count(bytes_each, H100_L2) - 1) * bytes_each >= 2 * H100_L2


def test_a_tiny_workload_is_timed_from_l2_and_says_so():
    assert (graphs.timed_from(98_368, H100_L2), graphs.set_count(98_368, H100_L2)) == ("cache", 1)


# NVML's entry points, for a card in the state that the test sets.
NVML = """
unsigned long long reasons;
unsigned clock_mhz, processes;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** card) {
  *card = &reasons;
  return __builtin_strcmp(uuid, "GPU-00000000-0000-0000-0000-000000000007") ? 6 : 0;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(void* card, unsigned long long* out) {
  return *out = reasons, 0;
}
int nvmlDeviceGetClockInfo(void* card, int kind, unsigned* out) { return *out = clock_mhz, 0; }
int nvmlDeviceGetMaxClockInfo(void* card, int kind, unsigned* out) { return *out = 1980, 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(void* card, unsigned* count, void* list) {
  return *count = processes, list ? 0 : 7;
}
"""


def ask_nvml(library, uuid, reasons, clock_mhz, processes):
    from warptune_workers.backends.nvml import Card

    loaded = ctypes.CDLL(library)
    ctypes.c_ulonglong.in_dll(loaded, "reasons").value = reasons
    ctypes.c_uint.in_dll(loaded, "clock_mhz").value = clock_mhz
    ctypes.c_uint.in_dll(loaded, "processes").value = processes
    card = Card(UUID(int=uuid))
    return card.throttling(), card.other_processes()


def test_nvml_names_throttling_and_counts_other_processes(tmp_path):
    library = str(tmp_path / "libnvidia-ml.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libnvidia-ml.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=NVML, text=True, check=True)
    heat, power_cap = 0x20, 0x4
    with closing(Child()) as child:
        assert child.call(ask_nvml, library, 7, heat, 900, 3) == [
            "heat has throttled the GPU to 900 of 1980 MHz",
            2,
        ]
        assert child.call(ask_nvml, library, 7, heat, 1950, 1) == [None, 0]
        assert child.call(ask_nvml, library, 7, power_cap, 1400, 1) == [None, 0]
        assert child.call(ask_nvml, library, 8, heat, 900, 3) == [None, 0]


@pytest.mark.parametrize(
    ("target", "template"), [("cpu", "cpu_winograd"), ("sm_80", "winograd_simt")]
)
@pytest.mark.parametrize(("tile", "saving"), [(2, 2.25), (4, 4)])
def test_a_winners_limit_counts_the_operations_that_winograd_does(target, template, tile, saving):
    workload = conv(16, 32, 32, "float32", padding=1, algorithm="winograd")
    bundle = bundle_of(workload, target, template, tile=tile).to_bytes()
    outcome = Outcome(schedule={}, status="ok", latency_us=1.0, error=0.0)
    winner = batches._winner(outcome, bundle, Limits(bytes_per_s=1e15, flops_per_s=1e6))
    assert winner.limit_us == pytest.approx(workload.flops / saving)
