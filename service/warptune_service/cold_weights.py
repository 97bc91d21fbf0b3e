"""Decides whether a job's layers meet their weights cold, and so must be timed that way."""

from __future__ import annotations

from collections.abc import Sequence

from warptune.api import JobItem
from warptune_compiler.targets import CpuTarget, Target


def mark_cold_weights(items: Sequence[JobItem], target: Target) -> Sequence[JobItem]:
    """The items with `cold_weights` set, if together their constants outgrow a CPU's caches.

    Each run of a workload counts as a layer with weights of its own.
    """
    total = sum(item.workload.constant_bytes * item.weight for item in items)
    if not isinstance(target, CpuTarget) or total <= target.cache_bytes:
        return items
    return [_marked(item) for item in items]


def _marked(item: JobItem) -> JobItem:
    workload = item.workload
    # An installed operator may have replaced `constraints`: its lookups would then find nothing.
    if not workload.constants or "cold_weights" not in workload.constraints:
        return item
    return item.model_copy(update={"workload": workload.model_copy(update={"cold_weights": True})})
