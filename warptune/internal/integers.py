"""Integer arithmetic on sizes."""

from __future__ import annotations


def cdiv(size: int, step: int) -> int:
    """Ceiling division: how many steps cover `size`."""
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return cdiv(size, step) * step


def byte_size(count: int) -> str:
    """A number of bytes as a message shows it, such as 1.5 GiB."""
    amount, unit = (count / 2**30, "GiB") if count >= 2**30 else (count / 2**20, "MiB")
    return f"{amount:,.1f}".removesuffix(".0") + f" {unit}"
