"""The CUDA launcher, on the emulator and on a real GPU alike."""

import ctypes
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warptune
from tests.emulator import raw
from tests.making import ROOT, assert_close, bundle_of, conv, matmul, problem
from tests.workers.harness import GPU, in_emulator, on_gpu, target_of
from warptune import BundleError, InputError
from warptune.internal import dlpack
from warptune.internal.cuda import driver
from warptune.internal.cuda.driver import check, cu
from warptune.internal.tensors import Memory
from warptune_workers.backends import graphs

WINOGRAD = conv(8, 16, 16, padding=1, algorithm="winograd")
DRIVERS = ["emulator:sm_90", GPU]


def run(target, function, workload=WINOGRAD):
    arguments = workload, bundle_of(workload, target_of(target).arch).to_bytes()
    return (
        on_gpu(function, *arguments)
        if target == "cuda"
        else in_emulator("sm_90", function, *arguments)
    )


class Foreign:
    """A device tensor that offers nothing but DLPack."""

    def __init__(self, array, device=0):
        self.memory, self._like, self.streams = raw.upload(array, device), array, []

    def __dlpack_device__(self):
        return dlpack.CUDA, self.memory.layout.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = self._like.__dlpack__()
        header = dlpack.header_of(capsule)
        header.data, (header.device_type, header.device_id) = (
            self.memory.pointer,
            self.__dlpack_device__(),
        )
        return capsule


def new_stream():
    raw.use_device()
    return int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def with_numpy(workload, data):
    kernel, (inputs, expected) = warptune.load(data), problem(workload)
    assert_close(kernel(**inputs), expected, workload)
    assert_close(kernel.bind(w=inputs["w"])(x=inputs["x"]), expected, workload)


def with_dlpack(workload, data):
    (inputs, expected), stream = problem(workload), new_stream()
    layer, x = warptune.load(data).bind(w=Foreign(inputs["w"])), Foreign(inputs["x"])
    out = Foreign(np.zeros(expected.shape, np.float16))
    assert layer(x=x, out=out, stream=stream) is out
    assert x.streams == [stream]
    check(cu.cuStreamSynchronize(stream))
    assert_close(raw.download(out.memory, np.float16), expected, workload)
    with pytest.raises(InputError, match="out: is required"):
        layer(x=x)
    with pytest.raises(InputError, match="x: must be aligned to 16 bytes"):
        layer(x=Memory(x.memory.pointer + 2, x.memory.layout), out=out)
    with pytest.raises(InputError, match="out: is not on the same device as x"):
        layer(x=inputs["x"], out=out)


def from_threads_and_streams(workload, data):
    kernel, streams = warptune.load(data), [new_stream() for _ in range(2)]

    def work(seed):
        inputs, expected = problem(workload, seed)
        tensors, out = (
            {name: raw.upload(each) for name, each in inputs.items()},
            raw.upload(np.zeros(expected.shape, np.float16)),
        )
        kernel(**tensors, out=out, stream=streams[seed % 2])
        assert not int(check(cu.cuCtxGetCurrent()))  # the thread is left as it was
        return tensors, out, expected

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(6)))
    check(cu.cuCtxSynchronize())
    for _, out, expected in results:
        assert_close(raw.download(out, np.float16), expected, workload)
    assert len({held[-1].pointer for held in kernel._launcher._workspaces.values()}) == 2


def in_a_graph(workload, data):
    (inputs, _), stream, kernel = problem(workload), new_stream(), warptune.load(data)
    tensors, out = (
        {name: raw.upload(each) for name, each in inputs.items()},
        raw.upload(np.zeros(workload.output.shape, np.float16)),
    )
    replay = graphs.capture(
        0, stream, [lambda: kernel(**tensors, out=out, stream=stream)]
    )  # the very first call
    inputs, expected = problem(workload, seed=1)
    for name, each in inputs.items():
        check(cu.cuMemcpyHtoD(tensors[name].pointer, each.ctypes.data, each.nbytes))
    check(cu.cuCtxSynchronize())
    replay()
    check(cu.cuStreamSynchronize(stream))
    assert_close(raw.download(out, np.float16), expected, workload)


def bound_and_then_changed(workload, data):
    inputs, expected = problem(workload)
    tensors = {name: raw.upload(each) for name, each in inputs.items()}
    kernel = warptune.load(data).bind(x=tensors["x"])
    raw.use_device()
    check(cu.cuMemsetD8(tensors["x"].pointer, 0, tensors["x"].layout.bytes))
    assert_close(kernel(w=inputs["w"]), expected, workload)


@pytest.mark.parametrize("target", DRIVERS)
@pytest.mark.parametrize(
    "function",
    [with_numpy, with_dlpack, from_threads_and_streams, in_a_graph, bound_and_then_changed],
)
def test_calls(function, target):
    run(target, function)


def calls_to_the_driver(workload, data):
    import warptune_emulator

    inputs, expected = problem(workload)
    tensors = {
        name: raw.upload(each)
        for name, each in {**inputs, "out": expected.astype(np.float16)}.items()
    }
    kernel, emulator = warptune.load(data), warptune_emulator.installed()
    raw.use_device()
    kernel(**tensors)
    emulator.calls.clear()
    kernel(**tensors)
    calls = dict(emulator.calls)
    check(cu.cuCtxSynchronize())
    return calls


def test_a_repeated_call_rebuilds_no_tensor_map_and_no_workspace():
    workload = conv(16, 64, 64, padding=1, algorithm="winograd")
    assert "tensor_map" in bundle_of(workload, "sm_90").manifest.model_dump_json()
    launches = bundle_of(workload, "sm_90").manifest.plans[0].launches
    expected = Counter("cuLaunchKernelEx" if x.overlaps else "cuLaunchKernel" for x in launches)
    assert run("emulator:sm_90", calls_to_the_driver, workload) == {
        "cuCtxGetCurrent": 1,
        **expected,
    }


def on_the_second_device():
    workload = matmul(16, 16, 16, "float16")
    (inputs, expected), kernel = (
        problem(workload),
        warptune.load(bundle_of(workload, "sm_80").to_bytes()),
    )
    a, b, out = (
        Foreign(each, 1) for each in (*inputs.values(), np.zeros(expected.shape, np.float16))
    )
    raw.use_device(0)
    kernel(a=a, b=b, out=out)
    assert driver.current_device() == 0
    assert_close(raw.download(out.memory, np.float16), expected, workload)
    with pytest.raises(InputError, match="is on GPU"):
        kernel.bind(b=inputs["b"])(a=a, out=out)


def test_a_call_runs_on_its_tensors_device():
    program = (
        f"import warptune_emulator as e; e.install('sm_90', devices=2); "
        f"import {__name__} as t; t.on_the_second_device()"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("built", "present", "message"),
    [
        ("sm_90", "sm_80", "for sm_90 alone, and GPU 0 is sm_80"),
        ("sm_86", "sm_80", "for sm_86 or newer"),
    ],
)
def test_a_bundle_for_another_gpu_is_refused(built, present, message):
    with pytest.raises(BundleError, match=message):
        in_emulator(
            present, warptune.load, bundle_of(matmul(128, 128, 128, "float16"), built).to_bytes()
        )


def test_with_no_driver_a_cuda_bundle_says_so(tmp_path):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        with pytest.raises(warptune.DeviceError, match="no CUDA driver"):
            warptune.load(bundle_of(WINOGRAD, "sm_80").to_bytes())
    else:
        pytest.skip("this machine has a driver")


def with_torch(workload, data):
    import torch

    (inputs, expected), side = problem(workload), torch.cuda.Stream()
    x, w = (torch.from_numpy(each).cuda() for each in inputs.values())
    layer, graph = warptune.load(data).bind(w=w), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side):
        assert_close(layer(x=x).cpu().numpy(), expected, workload)
    with torch.cuda.graph(graph):
        out = layer(x=x)
    x.neg_()
    graph.replay()
    assert_close(out.cpu().numpy(), -expected, workload)


@pytest.mark.gpu
def test_torch_tensors_on_its_stream_and_in_its_graph():
    pytest.importorskip("torch")
    run("cuda", with_torch)
