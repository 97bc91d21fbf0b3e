"""Decides, for each layer of a graph, whether our kernel or PyTorch's runs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch.fx import Node

from warptune._kernel import Kernel
from warptune.errors import InputError
from warptune.operators.fields import ends
from warptune.torch import _records, _timing
from warptune.torch._layers import Layer, Unsupported, hint, name_of, value_of
from warptune.workloads import Workload

USUAL_ROWS = 512  # the end of a range that `optimize` tunes, unless its example has more


# The sizes at which some graph runs our kernel, by the layer's workload at size 1.
_served: dict[Workload, set[tuple[int, int]]] = defaultdict(set)


@dataclass(frozen=True)
class Decision:
    name: str
    operation: str
    reason: str
    kernel: Kernel | None = None  # if ours runs
    ours_us: float | None = None
    pytorch_us: float | None = None


class Chooser:
    """It remembers records and times, which the graphs of one model have in common."""

    def __init__(self) -> None:
        self.prefers_ours = False  # whatever the times say
        self._kernels: dict[Workload, Kernel] = {}
        self._times: dict[tuple[Workload, int], list[float]] = {}

    def fetch(self, layers: Sequence[Layer]) -> None:
        wanted: dict[str, set[Workload]] = defaultdict(set)
        for layer in layers:
            with suppress(Unsupported):
                wanted[layer.input.device.type].update(candidates(layer))
        for target, workloads in wanted.items():
            self._kernels |= _records.look_up(workloads - self._kernels.keys(), target)

    def decide(self, layer: Layer) -> Decision:
        name = " + ".join(name_of(each.product) for each in layer.branches)
        try:
            workloads = candidates(layer)
        except Unsupported as reason:
            return Decision(name, str(layer.first.product.target), str(reason))
        operation = workloads[-1].describe()
        kernel = next((self._kernels[each] for each in workloads if each in self._kernels), None)
        if kernel is None or kernel.workload.dynamic.keys() - {layer.size_field}:
            _guard_against_served_sizes(layer)
            (theirs,) = self._timed(layer, workloads[-1], None)
            return Decision(name, operation, "it has no record", None, None, theirs)
        theirs, ours = self._timed(layer, workloads[-1], kernel)
        if ours > theirs and not self.prefers_ours:
            return Decision(name, operation, "PyTorch's kernel is faster", None, ours, theirs)
        _guard_sizes(layer, kernel)
        why = "ours is faster" if ours <= theirs else "the original weights were dropped"
        return Decision(name, operation, why, kernel, ours, theirs)

    def _timed(self, layer: Layer, workload: Workload, kernel: Kernel | None) -> list[float]:
        """PyTorch's time, and then ours if there is a kernel."""
        key = workload, id(kernel)
        if key not in self._times:
            calls = [_timing.pytorch_call(layer)]
            if kernel:
                calls.append(_timing.our_call(layer, kernel))
            self._times[key] = _timing.times_us(calls, layer.input.device)
        return self._times[key]


def candidates(layer: Layer) -> list[Workload]:
    """What a record may have been tuned as, for this call's size. The plain form is the last."""
    if layer.input.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"it is on {layer.input.device.type}")
    try:
        return [layer.workload(hint(layer.size), pack_once) for pack_once in (True, False)]
    except InputError as error:
        raise Unsupported(str(error)) from None


def describe_others(others: Mapping[Node, str]) -> list[Decision]:
    """Operations that are no layer, each with PyTorch's time."""
    times: dict[str, float | None] = {}
    decisions = []
    for node, reason in others.items():
        tensors = [
            value_of(each) for each in node.all_input_nodes if hasattr(value_of(each), "shape")
        ]
        operation = f"{node.target.__name__.partition('.')[0]} {[list(t.shape) for t in tensors]}"
        if operation not in times:
            times[operation] = None
            with suppress(Unsupported):
                (times[operation],) = _timing.times_us([_timing.node_call(node)], tensors[0].device)
        decisions.append(Decision(name_of(node), operation, reason, pytorch_us=times[operation]))
    return decisions


def _guard_sizes(layer: Layer, kernel: Kernel) -> None:
    """Testing a symbolic size makes a guard, so a call outside the record is compiled anew."""
    low, high = ends(getattr(kernel.workload, layer.size_field))
    _served[layer.workload(1)].add((low, high))
    bool(layer.size >= low)
    bool(layer.size <= high)
    for size in layer.input.shape[1:]:
        int(size)


def _guard_against_served_sizes(layer: Layer) -> None:
    """Keeps a graph without our kernel from taking the calls that another graph has it for."""
    bool(layer.size > USUAL_ROWS)
    for low, high in _served.get(layer.workload(1), ()):
        if layer.size >= low:
            bool(layer.size > high)
