"""The interface between the correctness check, the timer and a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from warptune import Kernel
from warptune.api import TimedFrom
from warptune.operators.workload import Exact
from warptune.workloads import Workload
from warptune_workers.deviation import Deviation
from warptune_workers.disturbance import Sensor
from warptune_workers.limits import Limits
from warptune_workers.reference.inputs import Sizes
from warptune_workers.timing import Methods, Sampler

Tensor = Any
"""What a kernel takes on this backend's device."""

INPUT_GUARD = 0xFF  # a NaN in every dtype, so that a stray read shows in the result
OUTPUT_GUARD = 0xA5
LEAST_ALIGNMENT = 16  # all that a caller promises


class Guarded(NamedTuple):
    tensor: Tensor
    intact: Callable[[], bool]  # whether the bands on either side are as they were


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    workload: Workload
    size: Sizes
    inputs: Mapping[str, Tensor]

    def bound(self) -> tuple[Kernel, dict[str, Tensor]]:
        """The kernel with the workload's constants bound, and the inputs that it still takes."""
        rest = dict(self.inputs)
        constants = {name: rest.pop(name) for name in self.workload.constants}
        return self.kernel.bind(**constants) if constants else self.kernel, rest


class DeviceBackend(Protocol):
    @property
    def methods(self) -> Methods: ...

    def patience_s(self, workload: Workload) -> float:
        """How long the slowest sane kernel could take for this fixed workload."""

    def checking(self) -> AbstractContextManager[object]:
        """Held while the device works untimed."""

    def timing(self) -> AbstractContextManager[object]:
        """Held while the device is timed."""

    def upload(self, array: NDArray[Any], *, skewed: bool) -> Tensor:
        """A guarded input. A skewed one has no more than the least alignment."""

    def scratch(self, shape: tuple[int, ...], dtype: str, poison: int) -> Guarded:
        """Memory for a result, with `poison` in every byte."""

    def workspace(self, size: int, poison: int) -> Guarded: ...

    def window(self, flat: Tensor, start: int, shape: tuple[int, ...]) -> Tensor:
        """A view that begins `start` elements into a one-dimensional tensor."""

    def synchronize(self) -> None: ...

    def read(self, tensor: Tensor) -> NDArray[Any]: ...

    def hold(self, answer: Exact) -> Any:
        """Put a reference where `deviation` will use it."""

    def deviation(self, result: Tensor, held: Any) -> Deviation: ...

    def identical(self, first: Tensor, second: Tensor) -> bool: ...

    def sampler(self, call: Call) -> Sampler: ...

    def timed_from(self, workload: Workload) -> TimedFrom:
        """Where a sampler's tensors are, for this fixed workload."""

    def sensor(self) -> Sensor:
        """Use it within `timing`. The first call compiles its known kernel."""

    def limits(self, workload: Workload) -> Limits:
        """Measure them for this fixed workload, within `timing`."""
