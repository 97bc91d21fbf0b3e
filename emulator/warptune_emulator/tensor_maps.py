"""Checks and encodes tensor maps, in the layout of core/tma.h."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from warptune_emulator.errors import require

MAP_BYTES = 128
_LAYOUT = struct.Struct("<4sBBBBQ5Q4Q5H3h3h5B")
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType
_SWIZZLE_BYTES = (0, 32, 64, 128)
_CORNER_LIMITS = {3: 2**15, 4: 2**7, 5: 2**4}  # by rank


@dataclass(frozen=True)
class GlobalTensor:
    """What tiled and im2col maps both state. Axes are innermost first."""

    dtype: int
    base: int
    extents: Sequence[int]
    strides: Sequence[int]
    swizzle: int


def tiled(tensor: GlobalTensor, box: Sequence[int]) -> bytes:
    require(all(0 < side <= 256 for side in box), "a box's side must be from 1 to 256")
    return _encode(tensor, box, (), (), ())


def im2col(
    tensor: GlobalTensor,
    lower: Sequence[int],
    upper: Sequence[int],
    channels: int,
    pixels: int,
    steps: Sequence[int],
) -> bytes:
    limit = _CORNER_LIMITS[len(tensor.extents)]
    legal = all(-limit <= corner < limit for corner in (*lower, *upper))
    require(legal, f"a corner must be from {-limit} to {limit - 1} at this rank")
    sides = zip(lower, upper, tensor.extents[1:-1], strict=True)
    require(all(low < extent + up for low, up, extent in sides), "the corners enclose no pixel")
    require(0 < channels <= 256, "a pixel must have from 1 to 256 channels")
    require(0 < pixels <= 1024, "a column must have from 1 to 1024 pixels")
    require(all(0 < step <= 8 for step in steps), "a step must be from 1 to 8")
    return _encode(tensor, (channels, pixels), lower, upper, steps)


def _encode(
    tensor: GlobalTensor,
    box: Sequence[int],
    lower: Sequence[int],
    upper: Sequence[int],
    steps: Sequence[int],
) -> bytes:
    known = tensor.dtype < len(_ELEMENT_BYTES) and tensor.swizzle < len(_SWIZZLE_BYTES)
    require(known, "unknown type or swizzle")
    element, span = _ELEMENT_BYTES[tensor.dtype], _SWIZZLE_BYTES[tensor.swizzle]
    require(tensor.base % 16 == 0, "a tensor map's base must be 16-byte aligned")
    require(all(0 < each <= 2**32 for each in tensor.extents), "an extent must be from 1 to 2^32")
    legal = all(stride % 16 == 0 and stride < 2**40 for stride in tensor.strides)
    require(legal, "a stride must be a multiple of 16 bytes, below 2^40")
    inner = box[0] * element
    require(inner % 16 == 0, "a box's rows must be a multiple of 16 bytes")
    require(inner <= (span or inner), "a box's rows must fit in the swizzle's span")
    require(inner == (span or inner), "rows shorter than the swizzle's span are not emulated")
    arrays = (tensor.extents, 5), (tensor.strides, 4), (box, 5), (lower, 3), (upper, 3), (steps, 5)
    fields = (each for values, room in arrays for each in [*values, 0, 0, 0, 0, 0][:room])
    head = b"tmap", len(tensor.extents), element, span, bool(steps), tensor.base
    return _LAYOUT.pack(*head, *fields).ljust(MAP_BYTES, b"\0")
