"""What the fuser finds: products, with the operations that one kernel can apply after them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from warptune.fusion.graph import Node, Product
from warptune.operators.fused import Activation, Residual

Step = tuple[str, tuple[Any, ...]]
"""A scale or shift of each channel: add, sub, mul, div or batch_norm, and its other operands."""


@dataclass(eq=False)
class Branch:
    """One product, and the nodes after it that are fused."""

    product: Product
    nodes: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # the product's own bias is the first

    @property
    def result(self) -> Node:
        return self.nodes[-1] if self.nodes else self.product

    @property
    def factor(self) -> float:
        """The product of the numbers that scale it."""
        by_numbers = [
            (op, operands)
            for op, operands in self.steps
            if op in ("mul", "div") and not isinstance(operands[0], Node)
        ]
        return float(scale_and_shift(by_numbers)[0])

    @property
    def has_bias(self) -> bool:
        return any(op not in ("mul", "div") for op, _ in self.steps)


@dataclass(eq=False)
class Layer:
    """One kernel call. Its branches read one input, and their weights are joined in this order.

    A gated layer has the gate and then the branch that it multiplies, and the first one's result.
    Any other layer gives the result of each of its branches.
    """

    branches: list[Branch]
    activation: Activation = "none"
    is_gated: bool = False
    residual: Node | None = None
    residual_position: Residual = "none"

    @property
    def first(self) -> Branch:
        return self.branches[0]

    @property
    def is_plain(self) -> bool:
        """Whether it only scales and shifts its products."""
        return self.activation == "none" and self.residual is None

    @property
    def alpha(self) -> float:
        """The part of the scale that stays out of the weights. Joined branches share none."""
        return self.first.factor if len(self.branches) == 1 else 1.0

    @property
    def has_bias(self) -> bool:
        return any(each.has_bias for each in self.branches)

    @property
    def epilogue(self) -> dict[str, Any]:
        """Its workload's fields that are not at their defaults, but for `bias`."""
        fields: dict[str, Any] = {}
        if self.alpha != 1:
            fields["alpha"] = self.alpha
        if self.activation != "none":
            fields["activation"] = self.activation
        if self.is_gated:
            fields["gated"] = True
        if self.residual:
            fields["residual"] = self.residual_position
        return fields

    def columns(self, widths: Iterable[int]) -> int:
        """Its workload's `n`, given that of each branch."""
        return sum(widths) // (2 if self.is_gated else 1)


def scale_and_shift(steps: Iterable[Step]) -> tuple[Any, Any]:
    """The s and b with which the steps compute `s * product + b`.

    A kernel is bound to the weights times s / alpha, and to the bias b. Operands and results are
    numbers, or vectors of any array library.
    """
    scale: Any = 1.0
    shift: Any = 0.0
    for op, operands in steps:
        if op == "batch_norm":
            gain, offset, mean, variance, epsilon = operands
            factor = gain * (variance + epsilon) ** -0.5
            scale, shift = scale * factor, (shift - mean) * factor + offset
        elif op == "mul":
            scale, shift = scale * operands[0], shift * operands[0]
        elif op == "div":
            scale, shift = scale / operands[0], shift / operands[0]
        else:
            shift = shift + operands[0] if op == "add" else shift - operands[0]
    return scale, shift
