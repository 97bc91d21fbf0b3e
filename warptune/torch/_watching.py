"""Notices any write to a tensor's memory, so that weights are packed again when they change.

PyTorch's version counter misses writes through `.data`, and nothing in PyTorch sees those through a
raw address. So a tensor's version goes by a checksum of its memory. That is taken in each call,
unless a watch can tell that nothing has been written since the last one.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from warptune.errors import InputError, WarptuneError
from warptune.torch._copy_on_write import Mark, mark, unmarked
from warptune.torch._memory import Checksum, PageWatch, checksums, elements_of, watch_pages

Watch = PageWatch | Mark

_READINGS, _IS_DROPPED = "_warptune_readings", "_warptune_is_dropped"  # attributes of a storage
_assumes_no_raw_writes = False


def assume_no_raw_writes(enabled: bool = True) -> None:
    """Promise that, in this process, only PyTorch's own operations and NumPy write weights.

    Calls then need not read the weights to see whether they have changed, which they otherwise do
    on a GPU and on some hosts. A write through an address that was taken earlier, as by CuPy or by
    a replayed CUDA graph, breaks the promise: results then come from the old weights.
    """
    global _assumes_no_raw_writes
    if not isinstance(enabled, bool):
        raise InputError("enabled", f"must be True or False, not {type(enabled).__name__}")
    _assumes_no_raw_writes = enabled


class UncheckedWeightsError(WarptuneError):
    """This call cannot tell what the weights are, so PyTorch's kernels must run it."""


class Version:
    """Stands for a tensor's layout and values, until a write changes them."""

    def __init__(self, checksum: Checksum) -> None:
        self.checksum = checksum
        self.bytes_read_per_call = 0  # to see whether it has changed
        # What was packed from it, for as long as some graph uses that.
        self.packed: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class _Reading(NamedTuple):
    """What was found when a tensor was last read."""

    version: Version
    checksum: Checksum  # the version's, unless the tensor was dropped
    watch: Watch | None  # it began before the checksum was taken
    assumed: bool  # whether no raw writes were assumed

    def still_holds(self, tensor: torch.Tensor) -> bool:
        if self.watch is None or self.assumed != _assumes_no_raw_writes:
            return False
        return self.watch.saw_no_write(tensor, self.checksum)


def versions_of(tensors: Sequence[torch.Tensor]) -> list[Version]:
    """Raises `UncheckedWeightsError`."""
    readings: list[Any] = [_readings(each).get(_layout(each)) for each in tensors]
    unsure = [i for i, last in enumerate(readings) if not (last and last.still_holds(tensors[i]))]
    if unsure:
        assumed = _assumes_no_raw_writes
        watches = [_new_watch(tensors[i], readings[i], assumed) for i in unsure]
        sums = _checksums([tensors[i] for i in unsure])
        for i, watch, checksum in zip(unsure, watches, sums, strict=True):
            readings[i] = _record(tensors[i], readings[i], checksum, watch, assumed)
    return [each.version for each in readings]


def snapshot(tensor: torch.Tensor, version: Version) -> torch.Tensor:
    """A copy to pack, so that no part of another thread's write passes for this version."""
    copy = elements_of(unmarked(tensor).detach()).clone()
    if _checksums([copy]) != [version.checksum]:
        raise UncheckedWeightsError("the weights are being written")
    return copy.as_strided(tensor.shape, tensor.stride())


def drop(parameter: torch.Tensor) -> None:
    """Frees its memory. It keeps its shape and reads as NaN, so that no use of it looks right."""
    (version,) = versions_of([parameter])
    parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)
    setattr(parameter.untyped_storage(), _IS_DROPPED, True)
    versions_of([parameter])
    # The NaN stands for the old version, until it is written.
    readings, layout = _readings(parameter), _layout(parameter)
    readings[layout] = readings[layout]._replace(version=version)
    version.bytes_read_per_call = 0


class DroppedWeightsError(WarptuneError):
    """A call needs weights that now exist only in packed form."""


def require_originals(values: Iterable[Any]) -> None:
    if any(map(_is_dropped, values)):
        raise DroppedWeightsError(
            "this call needs the original weights, which were dropped: leave them unchanged and "
            "call at a prepared size with gradients off, or optimize without drop_originals"
        )


def _is_dropped(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and torch._C._has_storage(value)
    return is_plain and hasattr(value.untyped_storage(), _IS_DROPPED)


def _readings(tensor: torch.Tensor) -> dict[Hashable, _Reading]:
    """Of each view of its storage, by the view's layout."""
    return vars(tensor.untyped_storage()).setdefault(_READINGS, {})  # type: ignore[no-any-return]


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _record(
    tensor: torch.Tensor,
    last: _Reading | None,
    checksum: Checksum,
    watch: Watch | None,
    assumed: bool,
) -> _Reading:
    if last and last[1:] == (checksum, watch, assumed):
        return last
    version = last.version if last and last.checksum == checksum else Version(checksum)
    version.bytes_read_per_call = 0 if watch else tensor.nbytes
    reading = _readings(tensor)[_layout(tensor)] = _Reading(version, checksum, watch, assumed)
    return reading


def _checksums(tensors: Sequence[torch.Tensor]) -> list[Checksum]:
    if any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing():
        raise UncheckedWeightsError("a CUDA graph's replays would not check the weights")
    return checksums(tensors)


def _new_watch(tensor: torch.Tensor, last: _Reading | None, assumed: bool) -> Watch | None:
    if assumed and (marked := mark(tensor)):
        return marked
    if last and not last.watch:  # finding that out again would take too long to do in each call
        return None
    return mark(tensor) if _is_dropped(tensor) else watch_pages(tensor)
