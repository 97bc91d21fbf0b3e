"""A bound kernel, run from C."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warptune
from tests.making import assert_close, bundle_of, conv, matmul, problem, span
from tests.workers.harness import GPU, in_emulator, on_gpu, target_of
from warptune import DeviceError
from warptune.internal import native_call
from warptune.internal.native_call import Split

WEIGHTS = {"constants": ["b"]}
CASES = {
    "three sizes": (matmul(span(1, 9), span(8, 24), span(8, 16)), {"m": 5, "n": 17, "k": 11}),
    "in parts": (matmul(span(1, 6), 10, 10, residual="after_activation", **WEIGHTS), {"m": 15}),
    "tiled maps": (matmul(128, 128, 128, "float16", **WEIGHTS), {}),
    "im2col maps": (conv(16, 64, 64, padding=1, algorithm="implicit_gemm"), {}),
    "workspace": (conv(8, 16, 16, padding=1, algorithm="winograd", batch=span(1, 2)), {"batch": 3}),
    "keys": (matmul(72, 32, 4096, **WEIGHTS), {}),
}
ARCHS = {"keys": "sm_80"}  # with clusters, its default would need no key


def call_natively(workload, sizes, data, on_device):
    inputs, expected = problem(workload, **sizes)
    kernel = warptune.load(data).bind(**{name: inputs.pop(name) for name in workload.constants})
    call, out = kernel.native_call(), np.zeros(expected.shape, workload.dtype)
    in_order = [sizes[name] for name in kernel.signature.dynamic]
    if on_device:
        out = call_on_device(call, [*inputs.values(), out], in_order)
    else:
        addresses = [each.ctypes.data for each in (*inputs.values(), out)]
        native_call.run(call.address, [*addresses, *in_order])
    assert_close(out, expected, workload)


def call_on_device(call, arrays, sizes):
    """From a new thread, which has no context."""
    from tests.emulator import raw

    tensors = list(map(raw.upload, arrays))
    given = [*(each.pointer for each in tensors), *sizes]
    workspace = raw.upload(np.zeros(native_call.workspace_bytes(call.address, given) + 1, np.uint8))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(native_call.run, call.address, given, workspace.pointer).result()
    return raw.download(tensors[-1], arrays[-1].dtype)


@pytest.mark.parametrize("target", ["cpu", "emulator:sm_90", GPU])
@pytest.mark.parametrize("case", CASES)
def test_calls(case, target):
    workload, sizes = CASES[case]
    arch = target if target == "cpu" else ARCHS.get(case, target_of(target).arch)
    arguments = workload, sizes, bundle_of(workload, arch).to_bytes(), target != "cpu"
    if target == "cpu":
        call_natively(*arguments)
    elif target == "cuda":
        on_gpu(call_natively, *arguments)
    else:
        in_emulator("sm_90", call_natively, *arguments)


@pytest.mark.parametrize(
    ("case", "word"),
    [("tiled maps", "tensor_map"), ("im2col maps", '"lower"'), ("keys", "launch_key")],
)
def test_the_cases_have_what_they_are_named_for(case, word):
    assert word in bundle_of(CASES[case][0], ARCHS.get(case, "sm_90")).manifest.model_dump_json()


@pytest.mark.parametrize(
    ("workload", "on_gpu", "step"),
    [
        (matmul(span(1, 7), 10, 10), False, 7),
        (matmul(span(1, 7), 10, 10), True, 6),  # every part starts at a multiple of 16 bytes
        (matmul(span(1, 3), 9, 9), True, None),
        (matmul(span(2, 7), 8, 8), False, None),  # the last part could be too short
        (matmul(span(1, 7), 8, 8, layout="tn"), False, None),
        (matmul(span(1, 7), 8, 8, batch=2), False, None),
    ],
)
def test_a_size_is_split_only_where_the_parts_need_no_copies(workload, on_gpu, step):
    split = Split.of(workload, ["a", "out"], on_gpu)
    assert (split and split.step) == step


def test_a_launch_that_the_driver_refuses_raises():
    workload = CASES["tiled maps"][0]
    with pytest.raises(DeviceError, match="a launch failed with status 1"):
        in_emulator("sm_90", call_misaligned, workload, bundle_of(workload, "sm_90").to_bytes())


def call_misaligned(workload, data):
    call = warptune.load(data).bind(b=problem(workload)[0]["b"]).native_call()
    native_call.run(call.address, [2, 2])
