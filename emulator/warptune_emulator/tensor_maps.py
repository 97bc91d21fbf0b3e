"""Checks and encodes a tiled tensor map, in the layout of core/tma.h."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from warptune_emulator.errors import require

_LAYOUT = struct.Struct("<8sQ5Q5Q5HHHH")
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4)  # by CUtensorMapDataType
_SWIZZLE_BYTES = (0, 32, 64, 128)


def encode(
    dtype: int,
    base: int,
    extents: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
) -> bytes:
    require(
        dtype < len(_ELEMENT_BYTES) and swizzle < len(_SWIZZLE_BYTES), "unknown type or swizzle"
    )
    element, span = _ELEMENT_BYTES[dtype], _SWIZZLE_BYTES[swizzle]
    require(base % 16 == 0, "a tensor map's base must be 16-byte aligned")
    require(all(0 < extent <= 2**32 for extent in extents), "an extent must be from 1 to 2^32")
    legal = all(stride % 16 == 0 and stride < 2**40 for stride in strides)
    require(legal, "a stride must be a multiple of 16 bytes, below 2^40")
    require(all(0 < side <= 256 for side in box), "a box's side must be from 1 to 256")
    inner = box[0] * element
    require(inner % 16 == 0, "a box's rows must be a multiple of 16 bytes")
    require(inner <= (span or inner), "a box's rows must fit in the swizzle's span")
    require(inner == (span or inner), "rows shorter than the swizzle's span are not emulated")
    padded = [[*values, 0, 0, 0, 0][:5] for values in (extents, [element, *strides], box)]
    fields = (*padded[0], *padded[1], *padded[2], len(box), element, span)
    return _LAYOUT.pack(b"tnsormap", base, *fields).ljust(128, b"\0")
