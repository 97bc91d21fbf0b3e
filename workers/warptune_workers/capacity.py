"""Whether a workload, with all that checking it takes, fits in a device's memory."""

from __future__ import annotations

import math

from warptune.errors import InputError
from warptune.internal.dtypes import ITEM_BYTES
from warptune.workloads import TensorSpec, Workload
from warptune_compiler.buckets import Bucket, buckets
from warptune_workers.devices import Device
from warptune_workers.reference.inputs import Sizes

_KINDS = 2  # real and integer inputs
_ANSWER_BYTES = 8
_WORKING_COPIES = 2  # two results to compare; a set of tensors to time, and its packed weights


class TooLargeError(InputError):
    """Names the memory that the workload needs, and the memory that there is."""


def require_fits(workload: Workload, device: Device) -> None:
    require_memory(workload, device.memory_bytes, device.key)


def require_memory(workload: Workload, available: int, owner: str) -> None:
    needed = max(map(needed_bytes, buckets(workload)))
    if needed > available:
        need = f"needs {_amount(needed)} of memory, its reference included"
        raise TooLargeError("workload", f"{need}, but {owner} has {_amount(available)}")


def every_size(bucket: Bucket) -> list[Sizes]:
    """A size that is timed is checked too."""
    return [*bucket.checked, *(size for size in bucket.timed if size not in bucket.checked)]


def needed_bytes(bucket: Bucket) -> int:
    workload, sizes = bucket.workload, every_size(bucket)
    held = sum(_ANSWER_BYTES * math.prod(workload.output.shape_at(size)) for size in sizes)
    for spec in workload.inputs:
        varies = any(isinstance(extent, str) for extent in spec.shape)
        held += sum(_bytes(spec, size) for size in (sizes if varies else sizes[:1]))
    tensors = (*workload.inputs, workload.output)
    largest = max(sum(_bytes(spec, size) for spec in tensors) for size in sizes)
    return _KINDS * held + _WORKING_COPIES * largest


def _bytes(spec: TensorSpec, size: Sizes) -> int:
    return math.prod(spec.shape_at(size)) * ITEM_BYTES[spec.dtype]


def _amount(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
