"""What `optimize` tunes each layer as: at which sizes, and how large its weights may become."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from warptune.internal.host import host_cpu
from warptune.torch._choosing import USUAL_ROWS, candidates
from warptune.torch._layers import Layer, hint
from warptune.workloads import Conv2d, Range, Workload

_USUAL_SEQUENCES = 4
_FEWEST_TOKENS = 8  # for each row of a product that is taken to have one row a sequence
_SPARE_MEMORY = 0.08  # of all the weights. With padding, packed ones then stay within 1.1x.
_WINOGRAD_GROWTH = 4  # F(4x4) turns 9 weights into 36


class Need(NamedTuple):
    tuned: Workload
    enough: Workload  # if a record serves this, nothing is tuned
    compact: Workload  # `tuned` as `pack_once`, which may be of another operator


def need_of(layer: Layer, tokens: int) -> Need:
    """A size that can be expected to change becomes a range, from one row or image up.

    A head that sees only each sequence's last token gets a short one: checking a vocabulary's
    weights at hundreds of rows would use up most of the time limit.
    """
    (compact, fixed), size = candidates(layer), hint(layer.size)
    is_product = not layer.first.is_convolution
    if isinstance(layer.size, int) and not (tokens and is_product):
        return Need(fixed, fixed, compact)

    def up_to(most: int) -> Workload:
        return layer.workload(Range(min=1, max=max(size, most)), pack_once=True)

    if not is_product:
        return Need(up_to(2), up_to(2), up_to(2))
    is_head = size <= _USUAL_SEQUENCES and size * _FEWEST_TOKENS <= tokens
    tuned = up_to(_USUAL_SEQUENCES if is_head else USUAL_ROWS)
    return Need(tuned, up_to(_USUAL_SEQUENCES), tuned)


def within_memory(counts: Counter[Need], device_kind: str) -> Counter[Need]:
    """Holds layers to `pack_once`, but for those whose larger weights fit in the spare memory.

    That goes first to the layers that do most work with each weight, which gain most by it.
    """
    spare = _SPARE_MEMORY * sum(each.tuned.constant_bytes for each in counts.elements())
    extras = {each: n * _extra_bytes(each.tuned, device_kind) for each, n in counts.items()}
    growing, held = [each for each in counts if extras[each]], counts.copy()
    for need in sorted(growing, key=lambda each: -each.tuned.flops / each.tuned.constant_bytes):
        if extras[need] <= spare:
            spare -= extras[need]
        else:
            held[Need(need.compact, need.compact, need.compact)] += held.pop(need)
    return held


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
