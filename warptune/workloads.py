"""What can be tuned. Equal workloads compare equal, and have one key, however they are spelled."""

from __future__ import annotations

import os

from warptune.errors import InputError
from warptune.internal.files import read_json
from warptune.operators.attention import Attention
from warptune.operators.conv2d import Conv2d
from warptune.operators.fields import Range
from warptune.operators.product import BatchMatmul, Gemv
from warptune.operators.quant import Quant
from warptune.operators.signature import TensorSpec
from warptune.operators.workload import Workload, parse_workload

__all__ = [
    "Attention",
    "BatchMatmul",
    "Conv2d",
    "Gemv",
    "Quant",
    "Range",
    "TensorSpec",
    "Workload",
    "parse_workload",
    "read_workloads",
]


def read_workloads(path: str | os.PathLike[str]) -> list[Workload]:
    """The workloads in a JSON file, which holds one or a list."""
    data = read_json(path)
    if not isinstance(data, list):
        return [parse_workload(data)]
    if not data:
        raise InputError(os.fspath(path), "holds no workload")
    return [_item(i, item) for i, item in enumerate(data)]


def _item(index: int, data: object) -> Workload:
    try:
        return parse_workload(data)
    except InputError as error:
        raise InputError(f"[{index}].{error.field}", error.cause) from None
