"""The real driver's rules, which the stand-in must enforce too."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.emulator import raw
from tests.workers.harness import in_emulator
from warptune.internal.cuda import nvrtc
from warptune.internal.cuda.driver import check, cu

SOURCE = 'extern "C" __global__ void k(int* g, int at) { g[at] += 1; }'


def refusal(action):
    from warptune import DeviceError

    with pytest.raises(DeviceError) as caught:
        action()
    return str(caught.value)


def set_up():
    compiled = nvrtc.compile_cuda(SOURCE, "sm_80")
    return (
        compiled,
        raw.function_of(compiled.ptx.decode(), "k"),
        raw.upload(np.zeros((16, 64), np.int32)),
    )


def limits():
    compiled, function, data = set_up()
    assert "NO_BINARY_FOR_GPU" in refusal(lambda: check(cu.cuModuleLoadData(compiled.cubin)))
    assert "no grid is" in refusal(lambda: raw.launch(function, (1, 65536), 1, 0, data, 0))
    assert "blocks of" in refusal(lambda: raw.launch(function, (1,), 1025, 0, data, 0))
    assert "opted in to 49152" in refusal(lambda: raw.launch(function, (1,), 1, 49153, data, 0))
    assert "232448" in refusal(lambda: raw.allow_shared(function, 232449))
    raw.allow_shared(function, 49153)
    raw.launch(function, (1,), 1, 49153, data, 0)
    assert "swizzle's span" in refusal(lambda: raw.tensor_map(data, 2, (8, 32), swizzle=1))
    assert "from 1 to 256" in refusal(lambda: raw.tensor_map(data, 2, (257, 8), swizzle=0))
    with ThreadPoolExecutor(1) as other:
        assert (
            "no current context" in other.submit(refusal, lambda: check(cu.cuMemAlloc(8))).result()
        )


def test_limits():
    in_emulator("sm_90", limits)


def deferred_work():
    _, function, data = set_up()
    stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    raw.launch(function, (1,), 1, 0, data, 0, stream=stream)
    early = raw.download(data, np.int32)[0, 0]
    assert "NOT_READY" in refusal(lambda: check(cu.cuStreamQuery(stream)))
    check(cu.cuStreamQuery(stream))
    return early, raw.download(data, np.int32)[0, 0]


def test_work_waits_until_its_stream_is_synchronised():
    assert in_emulator("sm_90", deferred_work) == (0, 1)


def filled():
    _, _, data = set_up()
    free, total = cu.cuMemGetInfo()[1:]
    assert total - free >= data.layout.bytes
    check(cu.cuMemsetD32(data.pointer, 7, 2))
    check(cu.cuMemsetD16(data.pointer + 4, 1, 2))
    return list(raw.download(data, np.int32)[0, :3])


def test_memory_is_filled_and_counted():
    assert in_emulator("sm_90", filled) == [7, 0x10001, 0]


def allocating_in_a_capture():
    set_up()
    stream = check(cu.cuStreamCreate(0))
    check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    return refusal(lambda: check(cu.cuMemAlloc(8))), refusal(
        lambda: check(cu.cuStreamEndCapture(stream))
    )


def test_a_capture_forbids_allocating():
    during, after = in_emulator("sm_90", allocating_in_a_capture)
    assert "CAPTURE_UNSUPPORTED" in during
    assert "CAPTURE_INVALIDATED" in after


def after_a_fault():
    _, function, data = set_up()
    raw.launch(function, (1,), 1, 0, data, 1024)
    assert "ILLEGAL_ADDRESS" in refusal(lambda: check(cu.cuCtxSynchronize()))
    check(cu.cuMemAlloc(8))


def test_a_fault_is_sticky():
    from warptune import DeviceError

    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        in_emulator("sm_90", after_a_fault)


def test_it_refuses_to_install_behind_another_driver(tmp_path):
    library = tmp_path / "other.so"
    subprocess.run(
        ["cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", "/dev/null", "-o", library], check=True
    )
    program = (
        f"import ctypes, warptune_emulator; ctypes.CDLL({str(library)!r}); "
        f"warptune_emulator.install('sm_80')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "another libcuda.so.1 is already loaded" in done.stderr
