"""Times one bundle beside its peers and the device's limits, in interleaved rounds.

It runs in a child process, so that a peer that crashes takes nothing else with it.
"""

from dataclasses import replace

import limits
import numpy as np
import peers

import warptune
from warptune.internal.host import host_cpu
from warptune.internal.integers import cdiv
from warptune_workers import timing
from warptune_workers.backends.backend import Call
from warptune_workers.backends.cpu import aligned_copy
from warptune_workers.backends.opening import open_backend
from warptune_workers.devices import Device
from warptune_workers.reference.inputs import draw_inputs

PEER_ERROR = 3e-2  # loose: it only has to show that a peer computes the same thing


def compare(described, data, bundle, names, with_compile):
    """Our time, each named peer's time or failure, and the limits' rates a microsecond."""
    device, workload = Device.from_json(described), warptune.parse_workload(data)
    backend = open_backend(device)
    inputs = {name: aligned_copy(each) for name, each in draw_inputs(workload, "real", 0).items()}
    tensors = {name: backend.upload(each, skewed=False) for name, each in inputs.items()}
    ours = backend.sampler(Call(warptune.load(bundle), workload, {}, tensors))
    known, expected = (
        peers.peers_for(workload, device.kind == "cuda", with_compile),
        workload.reference(inputs),
    )
    samplers, failures = {}, {}
    for name in names:
        try:
            samplers[name] = _peer_sampler(device, workload, inputs, expected, known[name])
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    probes = _probes(device, workload) if names else []
    runners = [ours, *samplers.values(), *(sampler for _, sampler, _ in probes)]
    method = backend.methods.final
    if device.kind == "cpu":
        runners, method = map(_after_quiet, runners), replace(method, round_s=0.04, most_rounds=20)
    with backend.timing():
        latency_us, *times = timing.time_interleaved([[each] for each in runners], method)
    rates = {}
    for (kind, _, amount), time in zip(probes, times[len(samplers) :], strict=True):
        rates[kind] = max(rates.get(kind, 0), amount / time)
    return {
        "latency_us": latency_us,
        "peers": dict(zip(samplers, times, strict=False)),
        "failures": failures,
        "rates": rates,
    }


def _after_quiet(sampler):
    """Each library's threads spin for a while, on the cores that the next one needs."""

    def sample(seconds):
        timing.wait_for_spinning_threads()
        return sampler(seconds)

    return sample


def _peer_sampler(device, workload, inputs, expected, peer):
    on_gpu = device.kind == "cuda" and not device.emulated
    if peer is not peers.numpy_product:
        _set_up_torch(workload, device.index if on_gpu else None)
    call = peer(workload, inputs, "cuda" if on_gpu else "cpu")
    result = call()
    result = result if isinstance(result, np.ndarray) else result.float().cpu().numpy()
    error = np.linalg.norm(result.reshape(expected.shape) - expected) / np.linalg.norm(expected)
    if not error < PEER_ERROR:
        raise ArithmeticError(f"its result is off by {error:.2g}")
    if device.emulated:
        raise NotImplementedError("right on the CPU, and not timed: the emulator cannot run it")
    if not on_gpu:
        return timing.wall_clock(call)
    from warptune_workers.backends import graphs

    count = graphs.set_count(workload.bytes_moved, device.target.l2_bytes)
    calls = [call, *(peer(workload, inputs, "cuda") for _ in range(count - 1))]
    return _graph_sampler(device, calls * cdiv(graphs.least_calls(workload), count))


def _set_up_torch(workload, gpu):
    import torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(host_cpu().threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = workload.allow_tf32
    if gpu is not None:
        torch.cuda.set_device(gpu)


def _graph_sampler(device, calls):
    import torch

    from warptune_workers.backends import graphs

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in calls:  # lets cuDNN choose its algorithm
            call()
    with torch.cuda.graph(graph, stream=stream):
        results = [call() for call in calls]  # held, so that they too rotate

    def replay(held=(calls, results)):
        with torch.cuda.stream(stream):
            graph.replay()

    return graphs.replay_sampler(device.index, stream.cuda_stream, replay, len(calls))


def _probes(device, workload):
    if device.emulated:
        return []
    if device.kind == "cpu":
        found, sampler = limits.cpu_probes(workload), timing.wall_clock
    else:
        try:
            found, sampler = (
                limits.gpu_probes(workload),
                lambda call: _graph_sampler(device, [call]),
            )
        except ImportError:
            return []
    return [
        (kind, sampler(call), amount) for kind, calls in found.items() for call, amount in calls
    ]
