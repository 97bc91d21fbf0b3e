"""Batch matmul: `out[i] = a[i] @ b[i]`."""

from __future__ import annotations

from typing import Annotated, Literal

from warptune.operators.fields import one_of
from warptune.operators.product import ProductWorkload


class BatchMatmul(ProductWorkload):
    op: Literal["batch_matmul"] = "batch_matmul"
    layout: Annotated[Literal["nt", "nn", "tn", "tt"], one_of("nt", "nn", "tn", "tt")] = "nt"
