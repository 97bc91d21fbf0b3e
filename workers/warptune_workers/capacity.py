"""How much memory checking and timing a workload take, and whether a device has that much."""

from __future__ import annotations

import math
from dataclasses import dataclass

from warptune.errors import InputError
from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.integers import byte_size
from warptune.workloads import TensorSpec, Workload
from warptune_compiler.buckets import Bucket, buckets
from warptune_workers.devices import Device
from warptune_workers.reference.inputs import Sizes

MOST_FINALISTS = 8

_PROCESS_BYTES = 256 << 20  # the interpreter, its libraries, and the pieces that a reference widens
_KINDS = 2  # real and integer inputs
_ANSWER_BYTES = 8
_ANSWER_COPIES = 3  # beside the answer, while a gate is applied or a wrong element is looked for
_WORKSPACE_COPIES = 2  # of the tensors, for a second result and a kernel's workspace
_TIMED_SHARE = 1 / 8  # of a device's memory, for the kernels that are timed together


class TooLargeError(InputError):
    """Names the memory that the workload needs, and the memory that there is."""


@dataclass(frozen=True)
class Footprint:
    """The memory that one bucket takes on a device, in bytes."""

    held: int  # the inputs and their answers, from one candidate to the next
    preparing: int  # beside those, on the host, while the answers are made
    running: int  # beside those, while candidates are checked or timed
    timed_together: int  # how many finalists that leaves room for

    @property
    def peak(self) -> int:
        return _PROCESS_BYTES + self.held + max(self.preparing, self.running)


def footprint(bucket: Bucket, device: Device) -> Footprint:
    workload, sizes = bucket.workload, every_size(bucket)
    answers = [_ANSWER_BYTES * math.prod(workload.output.shape_at(size)) for size in sizes]
    inputs = 0
    for spec in workload.inputs:
        varies = any(isinstance(extent, str) for extent in spec.shape)
        inputs += sum(_bytes(spec, size) for size in (sizes if varies else sizes[:1]))
    one_timed = sum(_call_bytes(workload, size) for size in bucket.timed)
    together = min(max(1, int(_TIMED_SHARE * device.memory_bytes / one_timed)), MOST_FINALISTS)
    running = max(together * one_timed, *(_call_bytes(workload, size) for size in sizes))
    tensors = max(_tensor_bytes(workload, size) for size in sizes)
    return Footprint(
        held=_KINDS * (inputs + sum(answers)),
        preparing=inputs + _ANSWER_COPIES * max(answers),
        running=running + _WORKSPACE_COPIES * tensors,
        timed_together=together,
    )


def require_fits(workload: Workload, device: Device) -> None:
    """Refuse a workload if any of its buckets is too large for the device."""
    needed = max(footprint(bucket, device).peak for bucket in buckets(workload))
    require_memory(needed, device.memory_bytes, f"{device.key} has")


def require_memory(needed: int, available: int, owner_has: str) -> None:
    if needed > available:
        cause = f"needs {byte_size(needed)} of memory, its reference included"
        raise TooLargeError("workload", f"{cause}, but {owner_has} {byte_size(available)}")


def every_size(bucket: Bucket) -> list[Sizes]:
    """The sizes at which a bucket is checked, which include those at which it is timed."""
    return [*bucket.checked, *(size for size in bucket.timed if size not in bucket.checked)]


def _call_bytes(workload: Workload, size: Sizes) -> int:
    """A call's own tensors, and a packed copy of its inputs."""
    return _tensor_bytes(workload, size) + sum(_bytes(spec, size) for spec in workload.inputs)


def _tensor_bytes(workload: Workload, size: Sizes) -> int:
    return sum(_bytes(spec, size) for spec in (*workload.inputs, workload.output))


def _bytes(spec: TensorSpec, size: Sizes) -> int:
    return math.prod(spec.shape_at(size)) * ITEM_BYTES[spec.dtype]
