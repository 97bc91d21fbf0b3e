"""What a kernel takes and gives. A manifest carries it, so loading needs no operator's code."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict

from warptune.operators.fields import Range


class TensorSpec(NamedTuple):
    """An input or the result.

    A name in the shape stands for that dynamic dimension, and `2*n` for twice the dimension `n`.
    """

    name: str
    dtype: str
    shape: tuple[int | str, ...]

    def shape_at(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        """The shape, given the dynamic dimensions as numbers or as symbols."""
        return tuple(_extent_at(extent, sizes) for extent in self.shape)


def split_extent(extent: str) -> tuple[int, str]:
    """A dynamic extent's factor, and its dimension's name."""
    factor, _, name = extent.rpartition("*")
    return int(factor or 1), name


def _extent_at(extent: int | str, sizes: Mapping[str, Any]) -> Any:
    if isinstance(extent, int):
        return extent
    factor, name = split_extent(extent)
    return sizes[name] * factor


class Signature(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    description: str
    inputs: tuple[TensorSpec, ...]
    output: TensorSpec
    dynamic: dict[str, Range]
    constants: tuple[str, ...]
    batch_is_optional: bool
    """Whether a tensor of three axes may come without its first, where that is 1."""
    group_indices: dict[str, int]
    """Inputs that must be a rearrangement of `arange(length) // size`, each with that size."""
