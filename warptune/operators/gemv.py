"""GEMV: a product with so few rows that reading the weights takes all of its time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal

from warptune.errors import InputError
from warptune.operators.fields import Dimension, Size, one_of
from warptune.operators.int4 import Quant
from warptune.operators.product import ProductWorkload
from warptune.operators.workload import RangeRule

MAX_GEMV_ROWS = 64


class Gemv(ProductWorkload):
    op: Literal["gemv"] = "gemv"
    batch: Size = 1
    m: Dimension = 1
    layout: Annotated[Literal["nt", "nn"], one_of("nt", "nn")] = "nt"
    quant: Quant | None = None

    @property
    def range_rules(self) -> Mapping[str, RangeRule]:
        return {"m": RangeRule(1, one_is_apart=True), "n": RangeRule(), "k": RangeRule()}

    @property
    def default_constants(self) -> tuple[str, ...]:
        shared = super().default_constants
        return ("b", *shared) if self.batch == 1 else shared

    def _check(self) -> None:
        if self._most("m") > MAX_GEMV_ROWS:
            raise InputError("m", f"a gemv has at most {MAX_GEMV_ROWS} rows; use batch_matmul")
        super()._check()
