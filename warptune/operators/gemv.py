"""Where `MAX_GEMV_ROWS` was."""

from warptune.operators.product import MAX_GEMV_ROWS

__all__ = ["MAX_GEMV_ROWS"]
