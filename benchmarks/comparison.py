"""Times one kernel beside its peers and the device's limits, in interleaved rounds.

The work happens in a child process, under deadlines, so that a peer that crashes or hangs loses
only its own cell, and a kernel only its own row.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import peers

import warptune
from warptune.errors import CompileError
from warptune.internal.bundle import Bundle
from warptune.internal.host import host_cpu
from warptune.internal.integers import cdiv
from warptune_compiler.build import build
from warptune_compiler.space import Schedule, ScheduleError
from warptune_workers import timing
from warptune_workers.backends.backend import Call
from warptune_workers.backends.cpu import aligned_copy
from warptune_workers.backends.opening import open_backend
from warptune_workers.child import Child, ChildError, ChildHung, deadline
from warptune_workers.devices import Device
from warptune_workers.disturbance import time_quietly
from warptune_workers.reference.inputs import draw_inputs

_CALL_LIMIT_S = 120  # where no closer deadline applies
_PATIENCE_S = 5  # for a disturbance to pass
_CPU_METHOD = timing.Method(0.03, 8, 12, 8, 0.25)
_SCREENING = timing.Method(0.01, 2, 2, 2, 0.0)
_FAR_BEHIND = 5  # times the fastest peer
_SLOW_CALL_US = 1e5  # more than a few of the scheduler's time slices, so no passing disturbance


def _environment():
    """What lets the libraries run at their best."""
    return {
        "OPENBLAS_NUM_THREADS": str(host_cpu().threads),
        "OPENBLAS_THREAD_TIMEOUT": "23",  # log2 of the cycles that its idle threads spin
        # PyTorch allocates each result: reuse the pages, and make them large ones like NumPy's.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
        "THP_MEM_ALLOC_ENABLE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool of them would start up during the timing
    }


class Comparer:
    """The parent's side. One child serves row after row, so that libraries are imported once."""

    def __init__(self, device, peer_limit_s, with_compile):
        self._device, self._peer_limit_s, self._with_compile = device, peer_limit_s, with_compile
        self._child, self._hung = Child(_environment()), set()

    def close(self):
        self._child.close()

    def open_device(self):
        self._call(open_device, self._device.to_json())

    def compare(self, workload, kernel):
        """A row's times. `kernel` is a bundle's bytes, "default", or None for the peers alone."""
        known = peers.peers_for(workload, self._device.kind == "cuda", self._with_compile)
        failures = {name: "it hung on an earlier row" for name in known if name in self._hung}
        try:
            while not self._prepare(workload, kernel, known, failures):
                pass
            row = self._call(time_all) | {"failures": failures}
        except ChildError:
            self.close()  # a GPU's context does not outlive a fault
            raise
        try:
            return row if self._device.emulated else row | self._call(measure_limits)
        except ChildError as error:
            failures["measuring the limits"] = summary(error)
            self.close()
            return row

    def _call(self, function, *arguments):
        return self._child.call(function, *arguments, limit_s=_CALL_LIMIT_S)

    def _prepare(self, workload, kernel, known, failures):
        """False if a peer took the process with it. `failures` then keeps that peer out."""
        self.open_device()
        self._call(start_row, workload.to_json(), kernel)
        for name in [name for name in known if name not in failures]:
            try:
                failure = self._call(add_peer, name, known[name], self._peer_limit_s)
            except ChildError as error:
                failures[name] = summary(error)
                if isinstance(error, ChildHung):
                    self._hung.add(name)
                self.close()
                return False
            if failure:
                failures[name] = failure
        return True


def summary(error):
    """The one line of an error that names its cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if lines[0].startswith("Traceback") else 0][:200]


# The rest runs in the child.

_device = _backend = _row = None


def open_device(described):
    global _device, _backend
    if _backend is None:
        _device = Device.from_json(described)
        _backend = open_backend(_device)


def start_row(data, kernel):
    global _row
    _row = None  # frees the last row's tensors first
    _row = _Row(_device, _backend, warptune.parse_workload(data))
    if kernel is None:
        return
    bundle = build(_row.workload, _device.target) if kernel == "default" else Bundle.read(kernel)
    with deadline(_backend.patience_s(_row.workload)):
        _row.check_ours(bundle)
    _row.add_ours(bundle)


def add_peer(name, peer, limit_s):
    """None, or why the peer cannot be timed."""
    peer = peers.Peer(*peer)
    try:
        if peer.uses_torch:
            _set_up_torch(_row.workload, _device)
        with deadline(limit_s):
            _row.add_peer(name, peer)
    except Exception as error:
        _backend.synchronize()  # raises if the peer has broken the context
        return f"{type(error).__name__}: {summary(error)}"
    return None


def time_all():
    return _row.time_all()


def measure_limits():
    with _backend.timing():
        limits = _backend.limits(_row.workload)
    if _row.flops_per_s:
        limits = limits.model_copy(update={"flops_per_s": _row.flops_per_s})
    return {
        "floor_us": limits.least_us(_row.workload),
        "limit_gb_s": limits.bytes_per_s / 1e9,
        "limit_gflop_s": limits.flops_per_s / 1e9,
    }


class _Row:
    """One workload's inputs, and a sampler for each thing that is timed on them."""

    def __init__(self, device, backend, workload):
        self.device, self.backend, self.workload = device, backend, workload
        drawn = draw_inputs(workload, "real", 0)
        self.inputs = {name: aligned_copy(each) for name, each in drawn.items()}
        self.uploaded = {name: backend.upload(each, skewed=False) for name, each in drawn.items()}
        self.expected = workload.reference(self.inputs)
        self.samplers = []  # each with the field that its time goes to, and a peer's name
        self.found = {"peers": {}, "unranked_peers": {}, "peer_errors": {}}
        self.flops_per_s = None  # a CPU's peak, from the same rounds, since it drifts with the rest

    def check_ours(self, bundle):
        output = self.workload.output
        out = self.backend.scratch(output.shape, output.dtype, 0xFF).tensor
        kernel, inputs = self._call(bundle, self.workload).bound()
        kernel(**inputs, out=out)
        self.backend.synchronize()
        self.found["error"] = self._checked(self.backend.read(out), self.workload.error_bound)

    def add_ours(self, bundle):
        """As it is, without overlap between calls, and without its epilogue."""
        workload, (schedule,) = self.workload, bundle.manifest.schedules
        self.found["schedule"] = schedule
        variants = [("latency_us", bundle, workload)]
        if serial := _without_overlap(bundle):
            variants.append(("serial_us", serial, workload))
        if (plain := peers.unfused(workload)) != workload:
            bundles = _unfused_bundles(plain, self.device.target, Schedule.from_json(schedule))
            variants += [("unfused_us", each, plain) for each in bundles]
        for field, *kernel in variants:
            self.samplers.append((field, None, self.backend.sampler(self._call(*kernel))))

    def add_peer(self, name, peer):
        workload, device = self.workload, self.device
        on_gpu = device.kind == "cuda" and not device.emulated
        function, tensors = peer.prepare(workload, self.inputs, "cuda" if on_gpu else "cpu")
        result = peers.as_array(workload, function(*tensors))
        error = self._checked(result, peer.error_bound(workload))
        if on_gpu:
            sampler = _graph_sampler(device, workload, function, tensors)
        else:
            sampler = timing.wall_clock(lambda: function(*tensors))
        if not device.emulated:  # the emulator cannot run a peer, so it is only checked
            self.samplers.append(("peers" if peer.ranked else "unranked_peers", name, sampler))
        self.found["peer_errors"][name] = error

    def time_all(self):
        backend, method, peaks = self.backend, self.backend.methods.final, []
        with backend.timing():
            if self.device.kind == "cpu":
                method = _CPU_METHOD
                self.samplers = [(*label, _undisturbed(each)) for *label, each in self.samplers]
                self._drop_slow_peers()
                peaks = list(backend.sensor().arithmetic(self.workload).values())
            runners = [[sampler] for *_, sampler in self.samplers]
            runners += [[_undisturbed(sampler)] for sampler, _ in peaks]
            timed = time_quietly(backend.sensor(), runners, method, _PATIENCE_S)
        count, times = len(self.samplers), timed.latencies_us
        rates = (flops / time * 1e6 for (_, flops), time in zip(peaks, times[count:], strict=True))
        self.flops_per_s = max(rates, default=None)
        for (field, name, _), time in zip(self.samplers, times[:count], strict=True):
            if name:
                self.found[field][name] = time
            else:
                self.found[field] = min(time, self.found.get(field, time))
        timed_from = backend.timed_from(self.workload)
        return self.found | {"timed_from": timed_from, "disturbed": timed.disturbance}

    def _drop_slow_peers(self):
        """Those far behind keep the time of two short rounds: some take a second a call."""
        ranked = [entry for entry in self.samplers if entry[0] == "peers"]
        times = timing.time_interleaved([[sampler] for *_, sampler in ranked], _SCREENING)
        for entry, time in zip(ranked, times, strict=True):
            if time > max(_FAR_BEHIND * min(times), _SLOW_CALL_US):
                self.found["peers"][entry[1]] = time
                self.samplers.remove(entry)

    def _call(self, bundle, workload):
        inputs = {spec.name: self.uploaded[spec.name] for spec in workload.inputs}
        return Call(warptune.load(bundle.to_bytes()), workload, {}, inputs)

    def _checked(self, result, bound):
        difference = result.astype(np.float64).reshape(self.expected.shape) - self.expected
        error = float(np.linalg.norm(difference) / np.linalg.norm(self.expected))
        if not error <= bound:
            raise ArithmeticError(f"its result is off by {error:.2g}, and the bound is {bound:.2g}")
        return error


def _without_overlap(bundle):
    """The same kernels, each launched once the last has ended. None if they are already."""
    plans = tuple(plan.without_overlap() for plan in bundle.manifest.plans)
    if plans == tuple(bundle.manifest.plans):
        return None
    return replace(bundle, manifest=bundle.manifest.model_copy(update={"plans": plans}))


def _unfused_bundles(plain, target, schedule):
    """The plain product at its default schedule, and at the fused layer's where that fits."""
    bundles = [build(plain, target)]
    if bundles[0].manifest.schedules[0] != schedule.to_json():
        with suppress(ScheduleError, CompileError):
            bundles.append(build(plain, target, schedule))
    return bundles


def _undisturbed(sampler):
    """Each library's threads spin for a while, on the cores that the next one needs."""

    def sample(seconds):
        timing.wait_for_spinning_threads()
        time = sampler(seconds)
        timing.wait_for_spinning_threads()
        return time

    return sample


def _set_up_torch(workload, device):
    import torch

    torch.set_grad_enabled(False)
    torch.set_num_threads(host_cpu().threads)
    torch.backends.cudnn.benchmark = True
    tf32 = peers.allows_tf32(workload)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    if device.kind == "cuda" and not device.emulated:
        torch.cuda.set_device(device.index)


def _graph_sampler(device, workload, function, tensors):
    """Over as many sets of tensors as ours rotates through, in as long a graph."""
    import torch

    from warptune_workers.backends import graphs

    count = graphs.set_count(workload.bytes_moved, device.target.l2_bytes)
    sets = [[None if each is None else each.clone() for each in tensors] for _ in range(count)]
    repeats = cdiv(graphs.least_calls(workload), count)
    stream, graph, results = torch.cuda.Stream(), torch.cuda.CUDAGraph(), [None] * count
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        function(*sets[0])  # the libraries set up a workspace for each stream
    with torch.cuda.graph(graph, stream=stream):
        for index in list(range(count)) * repeats:
            results[index] = None  # each set reuses its own result's memory, as ours does
            results[index] = function(*sets[index])

    def replay(held=(function, sets, results)):
        with torch.cuda.stream(stream):
            graph.replay()

    replay()
    stream.synchronize()  # so that a fault or a hang is this peer's
    return graphs.replay_sampler(device.index, stream.cuda_stream, replay, count * repeats)
