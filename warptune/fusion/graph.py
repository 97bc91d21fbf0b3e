"""The small view of a model's graph that the fuser reads."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


class Unsupported(Exception):
    """Says why an operation of a model is not a warptune workload."""


@dataclass(eq=False)
class Node:
    """One operation and its one result. Making a node adds it to the users of its inputs.

    `op` is a key of `activations.ELEMENTWISE`, or one of these:

    - `product`, for a `Product`;
    - `batch_norm` along axis 1, of (x, gain, offset, mean, variance, epsilon);
    - `reshape`, which keeps the order of its first input's elements;
    - `copy`, which also keeps their shape;
    - `other`, about which the fuser assumes nothing. The model's inputs are such nodes, and so is
      whatever reads its outputs.

    No operation may write to its inputs. An adapter may show one of its own nodes as several.
    """

    source: Any  # the adapter's own node
    op: str = "other"
    inputs: tuple[Node | float, ...] = ()
    shape: tuple[Hashable, ...] | None = None  # sizes that compare equal are equal in every call
    dtype: str | None = None
    is_parameter: bool = False  # whether it is known before the model is called
    users: list[Node] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        for each in dict.fromkeys(self.inputs):
            if isinstance(each, Node):
                each.users.append(self)

    def has_type_of(self, other: Node) -> bool:
        """Whether both are known to have the same shape and element type."""
        return self.shape is not None and (self.shape, self.dtype) == (other.shape, other.dtype)


@dataclass(eq=False)
class Product(Node):
    """A matrix product or a convolution, of (x, weights) or (x, weights, bias)."""

    op: str = "product"
    channel_axis: int | None = -1
    """The result's axis of channels, counted from the end. A product with a vector has none."""
    join_key: Hashable | None = None
    """Products of one input can have their weights joined if they have equal keys, but for None."""


def is_fixed(operand: Node | float) -> bool:
    """Whether it is a number or a parameter."""
    return not isinstance(operand, Node) or operand.is_parameter
