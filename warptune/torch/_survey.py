"""What `optimize` tunes each layer as: at which sizes, and how large its weights may become."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from warptune.fusion.graph import Unsupported
from warptune.internal.host import host_cpu
from warptune.torch._attention import AnyLayer, AttentionLayer
from warptune.torch._choosing import USUAL_ROWS, Chooser, has_rows, workload_of
from warptune.torch._cuda_graphs import Code
from warptune.torch._guards import guard
from warptune.torch._layers import Layer, hint
from warptune.workloads import Conv2d, Range, Workload

_USUAL_SEQUENCES = 4
_SPARE_MEMORY = 0.08  # of all the weights. With padding, packed ones then stay within 1.1x.
_WINOGRAD_GROWTH = 4  # F(4x4) turns 9 weights into 36


class Request(NamedTuple):
    """A workload to tune."""

    workload: Workload
    compact: Workload  # the same as `pack_once`, which may be of another operator


class _Use(NamedTuple):
    """One layer of one graph."""

    layer: Layer
    size: int
    varies: bool
    lacks_record: bool
    identity: Workload  # the same for the layer at every size


class Survey:
    """Counts the layers that the examples run, from the first graph that lacks a record on.

    Those graphs run uncompiled, and are traced again when the survey has ended.
    """

    def __init__(self, takes_tokens: bool) -> None:
        self._takes_tokens = takes_tokens
        self._is_open, self.is_needed = True, False
        self._uses: dict[Layer, _Use] = {}
        self._counts: Counter[Layer] = Counter()
        self._attention: Counter[AttentionLayer] = Counter()  # calls of those that lack a record

    def takes(self, layers: Sequence[AnyLayer], chooser: Chooser) -> bool:
        chooser.fetch(layers)
        for layer in layers:
            if isinstance(layer, AttentionLayer):
                if chooser.kernel_for(layer) is None:
                    self._attention[layer], self.is_needed = 0, True
                continue
            with suppress(Unsupported):
                self._uses[layer] = self._use(layer, chooser)
                self.is_needed |= self._uses[layer].lacks_record
        return self.is_needed

    def counting(self, layers: Sequence[AnyLayer], code: Code) -> Code:
        guard(lambda: self._is_open, "the survey goes on")

        def run(inputs: list[Any]) -> Any:
            self._counts.update(each for each in layers if each in self._uses)
            self._attention.update(self._attention.keys() & layers)
            return code(inputs)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def close(self) -> dict[str, Counter[Workload]]:
        """For each kind of device, what to tune and how often the examples ran it."""
        self._is_open = False
        groups: dict[tuple[str, Workload], list[_Use]] = defaultdict(list)
        for use in (self._uses[layer] for layer in self._counts):
            groups[use.layer.input.device.type, use.identity].append(use)
        most = max((use.size for use in self._uses.values()), default=0)
        layers: dict[str, Counter[Request]] = defaultdict(Counter)
        for (kind, _), uses in groups.items():
            if any(use.lacks_record for use in uses):
                for use in uses:
                    layers[kind][_request(use, uses, most)] += self._counts[use.layer]
        missing = {kind: within_memory(counts, kind) for kind, counts in layers.items()}
        first: dict[Workload, Workload] = {}  # graphs that differ only in their usual sizes
        for layer, count in (+self._attention).items():
            workload = first.setdefault(layer.identity, layer.workload)
            missing.setdefault(layer.input.device.type, Counter())[workload] += count
        self._uses, self._counts, self._attention = {}, Counter(), Counter()
        return missing

    def _use(self, layer: Layer, chooser: Chooser) -> _Use:
        kernel = chooser.kernel_for(layer)
        varies = not isinstance(layer.size, int) or (self._takes_tokens and has_rows(layer))
        lacks_record = kernel is None or (varies and not kernel.signature.dynamic)
        return _Use(layer, hint(layer.size), varies, lacks_record, workload_of(layer, 1, True))


def _request(use: _Use, alike: Sequence[_Use], most_rows: int) -> Request:
    """A size that can be expected to change becomes a range, from one row or image up.

    A head that sees only each sequence's last token gets a short one: checking a vocabulary's
    weights at hundreds of rows would use up most of the time limit.
    """
    layer, largest = use.layer, max(each.size for each in alike)
    if not any(each.varies for each in alike):
        return Request(workload_of(layer, use.size), workload_of(layer, use.size, pack_once=True))
    if not has_rows(layer):
        top = max(largest, 2)
    elif largest <= _USUAL_SEQUENCES and largest < most_rows:
        top = _USUAL_SEQUENCES
    else:  # on the CPU, more rows run as well in parts
        top = max(largest, USUAL_ROWS) if layer.input.is_cuda else USUAL_ROWS
    ranged = workload_of(layer, Range(min=1, max=top), pack_once=True)
    return Request(ranged, ranged)


def within_memory(counts: Counter[Request], device_kind: str) -> Counter[Workload]:
    """Holds layers to `pack_once`, but for those whose larger weights fit in the spare memory.

    That goes first to the layers that do most work with each weight, which gain most by it.
    """
    spare = _SPARE_MEMORY * sum(n * each.workload.constant_bytes for each, n in counts.items())
    chosen: Counter[Workload] = Counter()
    for each in sorted(counts, key=lambda x: -x.workload.flops / x.workload.constant_bytes):
        extra = counts[each] * _extra_bytes(each.workload, device_kind)
        fits = extra <= spare
        chosen[each.workload if fits else each.compact] += counts[each]
        spare -= extra if fits else 0
    return chosen


def _extra_bytes(workload: Workload, device_kind: str) -> int:
    """The most that a kernel may add to the weights, by transforming or widening them."""
    if getattr(workload, "pack_once", False):
        return 0
    is_multiplied_as_stored = workload.dtype == "bfloat16" and host_cpu().bf16
    may_widen = device_kind == "cpu" and workload.dtype != "float32"
    growth = 2 if may_widen and not is_multiplied_as_stored else 1
    if isinstance(workload, Conv2d) and workload.may_use_winograd(device_kind):
        growth = _WINOGRAD_GROWTH * (2 if may_widen else 1)
    return (growth - 1) * workload.constant_bytes
