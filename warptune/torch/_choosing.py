"""Decides, for each layer of a graph, whether our kernel or PyTorch's runs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch.fx import Node

from warptune._kernel import Kernel
from warptune.errors import InputError
from warptune.fusion.graph import Unsupported
from warptune.internal.native_call import Split
from warptune.operators.fields import ends
from warptune.torch import _records
from warptune.torch._attention import AnyLayer, AttentionLayer
from warptune.torch._guards import guard
from warptune.torch._layer_calls import attention_calls, layer_calls, node_call
from warptune.torch._layers import Layer, hint, name_of, value_of
from warptune.torch._settings import Settings
from warptune.torch._tf32 import allows_tf32
from warptune.torch._timing import Call, Timer, Timing
from warptune.workloads import Range, Workload, parse_workload

USUAL_ROWS = 512  # the end of a range that `optimize` tunes
_ENOUGH_ROWS = 128  # at which reading the weights once more for each part costs little
_MOST_SMALL_PARTS = 8


@dataclass(frozen=True)
class Decision:
    name: str
    operation: str
    reason: str
    kernel: Kernel | None = None  # if ours runs
    pytorch_us: float | None = None
    ours_us: float | None = None


class Chooser:
    """It remembers records and times, which the graphs of one model have in common."""

    def __init__(self, settings: Settings) -> None:
        self.timer, self._settings = Timer(), settings
        self._kernels: dict[tuple[str, Workload], Kernel | None] = {}
        self._timings: dict[object, Timing] = {}

    def fetch(self, layers: Sequence[AnyLayer]) -> None:
        """Looks up the records of those that have no kernel yet."""
        wanted: dict[str, set[Workload]] = defaultdict(set)
        for layer in layers:
            with suppress(Unsupported):
                if self.kernel_for(layer) is None:
                    wanted[layer.input.device.type].update(_candidates(layer))
        for target, workloads in wanted.items():
            new = {each for each in workloads if (target, each) not in self._kernels}
            found = _records.look_up(new, target)
            self._kernels |= {(target, each): found.get(each) for each in new}

    def forget_records(self) -> None:
        self._kernels.clear()

    def kernel_for(self, layer: AnyLayer) -> Kernel | None:
        """Among the records that have been fetched. Raises `Unsupported`."""
        if isinstance(layer, AttentionLayer):
            return self._kernels.get((layer.input.device.type, layer.workload))
        for workload in _candidates(layer):
            kernel = self._kernels.get((layer.input.device.type, workload))
            if kernel and not kernel.signature.dynamic.keys() - {layer.size_field}:
                low, high = _sizes_served(layer, kernel)
                if low <= hint(layer.size) and (high is None or hint(layer.size) <= high):
                    return kernel
        return None

    def decide(self, layers: Sequence[AnyLayer]) -> dict[AnyLayer, Decision]:
        self.fetch(layers)
        decisions = {layer: self._decide(layer) for layer in layers}
        _guard_tf32(decisions)
        return decisions

    def describe_others(self, others: Mapping[Node, str]) -> list[Decision]:
        """Operations that are no layer, each with PyTorch's time."""
        decisions = []
        for node, reason in others.items():
            values = map(value_of, node.all_input_nodes)
            tensors = [each for each in values if isinstance(each, torch.Tensor)]
            operation, time_us = node.target.__name__.partition(".")[0], None
            with suppress(Unsupported, RuntimeError):  # the time is only for `explain`
                operation += f" {[list(map(hint, each.shape)) for each in tensors]}"
                if operation not in self._timings:
                    self._timings[operation] = self.timer.time([node_call(node)], tensors[0].device)
                (time_us,) = self._timings[operation].times_us
            decisions.append(Decision(name_of(node), operation, reason, None, time_us))
        return decisions

    def _decide(self, layer: AnyLayer) -> Decision:
        if isinstance(layer, AttentionLayer):
            return self._decide_attention(layer)
        name = " + ".join(name_of(each.product) for each in layer.branches)
        try:
            kernel, workload = self.kernel_for(layer), workload_of(layer, hint(layer.size))
        except Unsupported as error:
            return Decision(name, str(layer.first.product.target), str(error))
        key = type(layer), workload, kernel
        timing = self._time(layer, key, lambda: layer_calls(layer, kernel, workload))
        chosen, reason = self._judge(layer, kernel, timing)
        if chosen:
            _guard_sizes(layer, chosen)
        return Decision(name, workload.describe(), reason, chosen, *timing.times_us)

    def _decide_attention(self, layer: AttentionLayer) -> Decision:
        """Sizes that vary are timed where they are tuned, and not at a short example's."""
        kernel, workload = self.kernel_for(layer), layer.timed
        key = workload, layer.repeats_keys, kernel
        timing = self._time(layer, key, lambda: attention_calls(layer, kernel))
        chosen, reason = self._judge(layer, kernel, timing)
        if chosen:
            layer.guard_sizes(chosen.signature.dynamic)
        return Decision(name_of(layer.node), workload.describe(), reason, chosen, *timing.times_us)

    def _judge(
        self, layer: AnyLayer, kernel: Kernel | None, timing: Timing
    ) -> tuple[Kernel | None, str]:
        """Our kernel if it runs, and why. Times taken in a stall do not overrule a tuned record."""
        if kernel is None:
            return None, "it has no record"
        theirs, ours = timing.times_us
        if ours <= theirs:
            return kernel, "ours is faster"
        if layer.why_ours:
            return kernel, layer.why_ours
        if self._settings.prefers_ours:
            return kernel, "ours is preferred"
        if timing.disturbance:
            return kernel, f"the timing was disturbed: {timing.disturbance}"
        return None, "PyTorch's kernel is faster"

    def _time(self, layer: AnyLayer, key: object, calls: Callable[[], list[Call]]) -> Timing:
        """PyTorch's time, and then ours if there is a kernel. Layers of one key share them."""
        if key not in self._timings:
            device = layer.input.device
            is_native = not self._settings.launches_from_python(device)
            self._timings[key] = self.timer.time(calls(), device, without_python=is_native)
        return self._timings[key]


def has_rows(layer: Layer) -> bool:
    """Whether its kernel is a product's. Otherwise its size counts images."""
    return layer.size_field == "m"


def workload_of(layer: Layer, size: int | Range, pack_once: bool = False) -> Workload:
    """A layer's workload, with TF32 where PyTorch's switches allow it. Raises `Unsupported`."""
    device = layer.input.device
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"it is on {device.type}")
    try:
        workload = layer.workload(size, pack_once)
    except InputError as error:
        raise Unsupported(str(error)) from None
    if allows_tf32(device, layer.first.is_convolution):
        return parse_workload({**workload.to_json(), "allow_tf32": True})
    return workload


def _candidates(layer: AnyLayer) -> list[Workload]:
    """What a record may have been tuned as, the best first. A size that may vary wants a range."""
    if isinstance(layer, AttentionLayer):
        return [layer.workload]
    size = hint(layer.size)
    tops = [USUAL_ROWS, max(size, 2), 2] if has_rows(layer) else [max(size, 2), 2]
    ranges = [Range(min=1, max=top) for top in dict.fromkeys(tops)]
    sizes: list[int | Range] = [size, *ranges] if isinstance(layer.size, int) else [*ranges, size]
    return [workload_of(layer, each, pack_once) for each in sizes for pack_once in (True, False)]


def _sizes_served(layer: Layer, kernel: Kernel) -> tuple[int, int | None]:
    """The least and the greatest. Sizes beyond the kernel's range run in parts."""
    low, high = ends(getattr(kernel.workload, layer.size_field))
    passed = [*(name for name in kernel.inputs if name not in kernel.signature.constants), "out"]
    if Split.of(kernel.workload, passed, layer.input.is_cuda) is None:
        return low, high
    is_worth_it = not has_rows(layer) or high >= _ENOUGH_ROWS
    return low, None if is_worth_it else high * _MOST_SMALL_PARTS


def _guard_sizes(layer: Layer, kernel: Kernel) -> None:
    """Testing a symbolic size makes a guard, so this graph takes no call that the kernel cannot."""
    low, high = _sizes_served(layer, kernel)
    bool(layer.size >= low)
    if high is not None:
        bool(layer.size <= high)
    for size in layer.input.shape[1:2] if has_rows(layer) else layer.input.shape[1:]:
        int(size)


def _guard_tf32(decisions: Mapping[AnyLayer, Decision]) -> None:
    switches = {
        (layer.input.device, layer.first.is_convolution)
        for layer, each in decisions.items()
        if isinstance(layer, Layer) and each.kernel and each.kernel.uses_tf32
    }
    if switches:
        guard(lambda: all(allows_tf32(*each) for each in switches), "TF32 is allowed")
