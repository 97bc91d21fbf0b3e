"""Integer arithmetic on sizes."""

from __future__ import annotations


def cdiv(size: int, step: int) -> int:
    """Ceiling division: how many steps cover `size`."""
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return cdiv(size, step) * step
