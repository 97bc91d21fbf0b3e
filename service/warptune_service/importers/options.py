"""How a model is to be read: its type, its sizes, and how it is served."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from warptune.errors import InputError
from warptune.fusion.graph import Unsupported
from warptune.operators.fields import MAX_DIMENSION
from warptune.quantization.quantizing import Precision, checked_precision
from warptune.workloads import Range, parse_workload

Size = int | Range


@dataclass(frozen=True)
class ModelOptions:
    dtype: str | None = None
    batch: Size | None = None
    dim: Mapping[str, Size] = field(default_factory=dict)
    fuse: bool = False
    tensor_parallel: int | None = None
    epilogues: bool = False
    quantize: Precision | None = None

    @staticmethod
    def parse(
        dtype: str | None = None,
        batch: str | None = None,
        dim: Sequence[str] | None = None,
        fuse: bool = False,
        tensor_parallel: int | None = None,
        epilogues: bool = False,
        quantize: str | None = None,
    ) -> ModelOptions:
        """From the command line's words."""
        return ModelOptions(
            dtype and checked_dtype(dtype),
            None if batch is None else _size("batch", batch),
            _dimensions(dim or ()),
            fuse,
            tensor_parallel,
            epilogues,
            checked_precision(quantize),
        )

    def refuse_all_but(self, *allowed: str, because: str) -> None:
        for each in fields(self):
            if each.name not in allowed and getattr(self, each.name):
                raise InputError(each.name.replace("_", "-"), because)


def other_arithmetic(how: str) -> Unsupported:
    """For a quantized layer that warptune runs only on request, since its results would differ."""
    return Unsupported(f"it {how}, which warptune does not; --quantize allows warptune's rounding")


def checked_dtype(name: object) -> str:
    return parse_workload({"op": "gemv", "n": 1, "k": 1, "dtype": name}).dtype


def _dimensions(settings: Sequence[str]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.rpartition("="))
        if not name:
            raise InputError("dim", f"{setting!r} is not NAME=N or NAME=1..512")
        if sizes.setdefault(name, size := _size("dim", text)) != size:
            raise InputError("dim", f"{name} is given twice, with different sizes")
    return sizes


def _size(option: str, text: str) -> Size:
    if match := re.fullmatch(r"\s*(\d{1,10})(?:\s*(?:\.\.|-|:)\s*(\d{1,10}))?\s*", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if 1 <= low <= high <= MAX_DIMENSION:
            return low if low == high else Range(min=low, max=high)
    raise InputError(option, f"{text!r} is not a size such as 4, or a range such as 1..16")
