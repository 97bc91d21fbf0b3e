"""What a device can do at best, as measured, and so the least time that a workload could take."""

from __future__ import annotations

from warptune.api import LimitedBy
from warptune.workloads import Workload
from warptune_workers.messages import Message
from warptune_workers.timing import Sampler

_ROUNDS, _ROUND_S = 3, 0.003


class Limits(Message):
    """For one workload: reading from where its tensors are, and multiplying in its type."""

    bytes_per_s: float
    flops_per_s: float

    def least_us(self, workload: Workload, flops: int | None = None) -> float:
        """`flops` is what a kernel really does, where that is not the direct algorithm's count."""
        return 1e6 * max(self._seconds(workload, flops).values())

    def limited_by(self, workload: Workload, flops: int | None = None) -> LimitedBy:
        seconds = self._seconds(workload, flops)
        return max(seconds, key=seconds.__getitem__)

    def _seconds(self, workload: Workload, flops: int | None) -> dict[LimitedBy, float]:
        return {
            "arithmetic": (flops or workload.flops) / self.flops_per_s,
            "bandwidth": workload.bytes_moved / self.bytes_per_s,
        }

    def highest(self, other: Limits) -> Limits:
        return Limits(
            bytes_per_s=max(self.bytes_per_s, other.bytes_per_s),
            flops_per_s=max(self.flops_per_s, other.flops_per_s),
        )


def best_rate(sampler: Sampler, amount: int) -> float:
    """The most bytes or operations a second, where each call does `amount` of them."""
    return 1e6 * amount / min(sampler(_ROUND_S) for _ in range(_ROUNDS))
