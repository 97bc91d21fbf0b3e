"""The sizes at which `optimize` tunes a layer, given one example of them."""

from __future__ import annotations

from typing import NamedTuple

from warptune.torch._choosing import USUAL_ROWS, candidates
from warptune.torch._layers import Layer, hint
from warptune.workloads import Range, Workload

_USUAL_SEQUENCES = 4
_FEWEST_TOKENS = 8  # for each row of a product that is taken to have one row a sequence


class Need(NamedTuple):
    tuned: Workload
    enough: Workload  # if a record serves this, nothing is tuned


def need_of(layer: Layer, tokens: int) -> Need:
    """A size that can be expected to change becomes a range, from one row or image up.

    A head that sees only each sequence's last token gets a short one: checking a vocabulary's
    weights at hundreds of rows would use up most of the time limit.
    """
    fixed, size = candidates(layer)[-1], hint(layer.size)
    is_product = not layer.first.is_convolution
    if isinstance(layer.size, int) and not (tokens and is_product):
        return Need(fixed, fixed)

    def up_to(most: int) -> Workload:
        return layer.workload(Range(min=1, max=max(size, most)), pack_once=True)

    if not is_product:
        return Need(up_to(2), up_to(2))
    is_head = size <= _USUAL_SEQUENCES and size * _FEWEST_TOKENS <= tokens
    return Need(up_to(_USUAL_SEQUENCES if is_head else USUAL_ROWS), up_to(_USUAL_SEQUENCES))
