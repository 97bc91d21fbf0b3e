"""The table of element types. Every other list of types is made from it."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DataType:
    name: str  # in workloads and signatures, and in NumPy or ml_dtypes
    bytes: int
    scalar: str  # in the compiler's IR and in generated code
    onnx: int  # its number in ONNX's TensorProto
    aliases: tuple[str, ...] = ()
    error_bound: float | None = None  # the default `max_error`, if it may be a workload's `dtype`
    sums: str = "float32"  # the type in which its products are added up
    in_numpy: bool = True


DATA_TYPES = {
    row.name: row
    for row in (
        DataType("float32", 4, "f32", 1, ("fp32", "f32", "float", "single"), error_bound=1e-4),
        DataType("float16", 2, "f16", 10, ("fp16", "f16", "half"), error_bound=2e-3),
        DataType("bfloat16", 2, "bf16", 16, ("bf16",), error_bound=1.6e-2, in_numpy=False),
        # Kernels read the rest as bits, and decode them.
        DataType("int32", 4, "u32", 6),
        DataType("int8", 1, "u8", 3, sums="int32"),
        DataType("float8_e4m3fn", 1, "u8", 17, in_numpy=False),
        DataType("bool", 1, "u8", 9),
    )
}
ITEM_BYTES = {name: row.bytes for name, row in DATA_TYPES.items()}
ERROR_BOUNDS = {name: row.error_bound for name, row in DATA_TYPES.items() if row.error_bound}
WORKLOAD_TYPES = tuple(ERROR_BOUNDS)
ALIASES = {alias: name for name, row in DATA_TYPES.items() for alias in row.aliases}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name in DATA_TYPES and not DATA_TYPES[name].in_numpy:
        import_module("ml_dtypes")  # it teaches NumPy the name, and is slow to import
    return np.dtype(name)
