"""Element types, by the names that workloads use."""

from __future__ import annotations

from typing import Any

import numpy as np

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int32": 4}


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # slow to import, and most programs never need it

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype
