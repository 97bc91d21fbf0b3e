"""What the live workers can take, by device and operator."""

from __future__ import annotations

from collections.abc import Sequence, Set

from warptune_service.store.database import Row


class Capacity:
    def __init__(self, workers: Sequence[Row] = ()) -> None:
        self.workers = [each for each in workers if each.state == "on"]
        self.devices = {each.device for each in self.workers}
        self._set_aside = [each for each in workers if each.state == "set_aside"]
        self._served = {(each.device, op) for each in self.workers for op in each.operators}

    def serves(self, device: str, op: str) -> bool:
        return (device, op) in self._served

    def unserved(self, device: str, operators: Set[str]) -> list[str]:
        return sorted(op for op in operators if not self.serves(device, op))

    def slots(self, device: str, operators: Set[str] | None = None) -> int:
        """How many batches the device's workers take at once; or those that serve any of these."""
        return sum(
            each.slots
            for each in self.workers
            if each.device == device
            and (operators is None or not operators.isdisjoint(each.operators))
        )

    def set_aside(self, device: str, op: str | None = None) -> Row | None:
        """A worker that would serve the device, or this operator on it, were it not set aside."""
        alike = (each for each in self._set_aside if each.device == device)
        return next((each for each in alike if op is None or op in each.operators), None)
