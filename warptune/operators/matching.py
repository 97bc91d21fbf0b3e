"""Which kernel answers a request. The database and a folder of bundles both ask here."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from warptune.operators.fields import ends
from warptune.operators.workload import KernelTraits, Workload


class Offer(NamedTuple):
    """A kernel that exists: the workload that it was made for, and how it computes it."""

    workload: Workload
    traits: KernelTraits


def serves(have: Offer, want: Workload) -> bool:
    """Whether the kernel computes the same thing, at every size wanted, within the constraints.

    `constants` must be the same: a schedule that was timed with other inputs bound may be slow.
    """
    made_for, traits, want = have.workload.canonical, have.traits, want.canonical
    if type(made_for) is not type(want):
        return False
    for name, value in made_for:
        if name in made_for.dynamic:
            low, high = ends(getattr(want, name))
            if low < value.min or value.max < high:
                return False
        elif name not in want.constraints and value != getattr(want, name):
            return False
    if traits.error is None:
        traits = replace(traits, error=made_for.assumed_error(traits))
    return want.accepts(traits)


def breadth(workload: Workload) -> float:
    """How wide its ranges are. Of the kernels that serve, the narrowest answers."""
    return math.prod(span.max / span.min for span in workload.dynamic.values())
