import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.emulator import raw
from tests.workers.harness import in_emulator
from warptune.internal.dtypes import numpy_dtype

FOLDER = Path(__file__).with_name("reference_ptx")
KERNELS = json.loads((FOLDER / "launch.json").read_text())


def run_kernel(name, m, n, k, deleted=None):
    """The kernel's result, and NumPy's."""
    about, ptx = KERNELS[name], (FOLDER / f"{name}.ptx").read_text()
    if deleted:
        ptx, count = re.subn(rf"^.*{re.escape(deleted)}.*$", "", ptx, flags=re.MULTILINE)
        assert count
    rng = np.random.default_rng(0)
    batch = [about["batch"]] if "batch" in about else []
    a, b = rng.integers(-2, 3, (*batch, m, k)), rng.integers(-2, 3, (*batch, k, n))
    dtype, result_dtype = numpy_dtype(about["input_dtype"]), numpy_dtype(about["output_dtype"])
    stored = [a.T if about["a_transposed"] else a, b.T if about["b_transposed"] else b]
    tensors = [raw.upload(np.ascontiguousarray(x, dtype)) for x in stored]
    tensors.append(raw.upload(np.full((*batch, m, n), 12345, result_dtype)))
    function, arguments = raw.function_of(ptx, about["entry"]), list(tensors)
    if "tensor_maps" in about:
        arguments = [
            each
            for tensor, how in zip(tensors, about["tensor_maps"], strict=True)
            for each in (
                raw.tensor_map(tensor, 2, **how),
                *tensor.layout.shape,
                *raw.strides(tensor.layout.shape),
            )
        ]
    raw.allow_shared(function, about["shared_bytes"])
    grid = (-(-m // about["tile"][0]) * about.get("cluster", 1), -(-n // about["tile"][1]), *batch)
    raw.launch(function, grid, about["threads"], about["shared_bytes"], *arguments, m, n, k, 0, 0)
    expected = (about["factor"] * (a @ b)).astype(result_dtype)
    return raw.download(tensors[2], result_dtype), expected


def arch_of(name):
    return "sm_80" if name.startswith("sm80") else "sm_90"


@pytest.mark.parametrize("sizes", [(256, 256, 128), (208, 144, 336)])
@pytest.mark.parametrize("name", KERNELS)
def test_another_compilers_kernel_is_exact_and_raises_no_alarm(name, sizes):
    result, expected = in_emulator(arch_of(name), run_kernel, name, *sizes)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("name", "deleted"),
    [
        ("sm80_f16", "bar.sync"),
        ("sm80_f16", "cp.async.wait_group"),
        ("sm80_f16_transposed", "bar.sync"),
        ("sm80_tf32", "cp.async.wait_group"),
        ("sm90_f16", "bar.sync"),
        ("sm90_f16", "cp.async.wait_group"),
        ("sm90_f16", "wgmma.wait_group"),
        ("sm90_f16", "fence.proxy.async"),
        ("sm90_f16", "wgmma.fence"),
        ("sm90_f16_a_in_registers", "wgmma.wait_group"),
        ("sm90_tma", "wgmma.wait_group"),
        ("sm90_tma", "fence.proxy.async"),
        ("sm90_tma", "cp.async.bulk.wait_group"),
        ("sm90_tma", "mbarrier.try_wait"),
        ("sm90_tma_k32", "mbarrier.arrive.expect_tx"),
        ("sm90_roles", "mbarrier.arrive.shared"),
        ("sm90_roles", "mbarrier.try_wait"),
        ("sm90_roles", "bar.sync \t0, 128"),
        ("sm90_multicast", "barrier.cluster"),
        ("sm90_multicast", "mbarrier.try_wait"),
    ],
)
def test_deleted_synchronisation_is_reported_with_its_instruction(name, deleted):
    report = r"(race|deadlock|uninitialised).*thread \d+ of block \d+ at line \d+ `"
    fault = in_emulator(arch_of(name), raw.fault_of, run_kernel, name, 208, 144, 336, deleted)
    assert re.search(report, fault)
