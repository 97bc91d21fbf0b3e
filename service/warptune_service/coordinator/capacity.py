"""What the live workers can take, by device and operator."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set

from warptune_service.store.dispatch import OpenBatch
from warptune_service.store.fleet import LiveWorker
from warptune_service.store.states import BatchState


class Capacity:
    def __init__(self, workers: Sequence[LiveWorker] = ()) -> None:
        self.workers = [each for each in workers if each.state == "on"]
        self._responsive = [each for each in self.workers if each.responsive]
        self.devices = {each.device for each in self.workers}
        self._set_aside = [each for each in workers if each.state == "set_aside"]
        self._served = {(each.device, op) for each in self.workers for op in each.operators}

    def serves(self, device: str, op: str) -> bool:
        return (device, op) in self._served

    def unserved(self, device: str, operators: Set[str]) -> list[str]:
        return sorted(op for op in operators if not self.serves(device, op))

    def slots(self, device: str, operators: Set[str] | None = None) -> int:
        """How many batches the device's responsive workers take at once.

        With `operators`, only the workers that serve one of them count.
        """
        return sum(
            each.slots
            for each in self._responsive
            if each.device == device
            and (operators is None or not operators.isdisjoint(each.operators))
        )

    def stalled(self, still_open: Sequence[OpenBatch]) -> Counter[str]:
        """For each device, how many batches are held by workers that `slots` does not count."""
        counted = {each.id for each in self._responsive}
        return Counter(
            batch.device
            for batch in still_open
            if batch.state is BatchState.RUNNING and batch.worker_id not in counted
        )

    def set_aside(self, device: str, op: str | None = None) -> LiveWorker | None:
        """A worker that would serve the device, or this operator on it, were it not set aside."""
        alike = (each for each in self._set_aside if each.device == device)
        return next((each for each in alike if op is None or op in each.operators), None)
