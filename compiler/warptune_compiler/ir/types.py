"""Scalar and vector types."""

from __future__ import annotations

from dataclasses import dataclass, replace

from warptune.internal.dtypes import DATA_TYPES


@dataclass(frozen=True)
class Type:
    scalar: str
    scalar_bytes: int
    lanes: int = 1

    @property
    def bytes(self) -> int:
        return self.scalar_bytes * self.lanes

    @property
    def is_float(self) -> bool:
        return self.scalar.startswith(("f", "bf"))

    @property
    def is_index(self) -> bool:
        """Signed scalars: their ranges are tracked, and they widen before they could overflow."""
        return self.lanes == 1 and self.scalar in ("i32", "i64")

    def x(self, lanes: int) -> Type:
        """The same scalar with this many lanes."""
        return replace(self, lanes=lanes)

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"{self.scalar}x{self.lanes}"


BOOL = Type("bool", 1)
U8 = Type("u8", 1)
U16 = Type("u16", 2)
I32 = Type("i32", 4)
U32 = Type("u32", 4)
I64 = Type("i64", 8)
U64 = Type("u64", 8)

DTYPES = {name: Type(row.scalar, row.bytes) for name, row in DATA_TYPES.items()}
F32 = DTYPES["float32"]
# The 16-bit floats are storage only: cast them to F32 to compute.
F16 = DTYPES["float16"]
BF16 = DTYPES["bfloat16"]


def bits(size: int) -> Type:
    """The type that moves this many bytes unchanged."""
    return {1: U8, 2: U16}.get(size) or U32.x(size // 4)
