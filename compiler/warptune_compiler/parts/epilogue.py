"""The epilogue as a value: an expression over the accumulator and a few of the inputs.

It is built once from the workload. Each main loop evaluates it on a run of neighbouring columns,
and says how its target reads a tensor and computes a sigmoid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add, mul

from warptune.operators.fused import Activation, FusedWorkload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ExprLike, maximum, minimum
from warptune_compiler.parts.gating import UNGATED, Gating

Run = Sequence[Expr]
"""The float32 values of neighbouring columns: scalars on a GPU, and one vector on a CPU."""

Logistic = Callable[[Builder, Expr, Expr], Expr]
"""A target's `x / (1 + 2 ** power)`, from `x` and `power`."""


@dataclass(frozen=True)
class Accumulator:
    half: int = 0  # 1 for the last n of a gated layer's 2n columns


@dataclass(frozen=True)
class ColumnInput:
    """An input with one element for each column of the weights."""

    name: str
    half: int = 0


@dataclass(frozen=True)
class ElementInput:
    """An input of the result's shape, indexed by batch, row and column."""

    name: str


@dataclass(frozen=True)
class Activate:
    value: Epilogue
    activation: Activation


@dataclass(frozen=True)
class Combine:
    operation: Callable[[Expr, ExprLike], Expr]
    left: Epilogue
    right: Epilogue | float


Input = ColumnInput | ElementInput
Epilogue = Accumulator | Input | Activate | Combine

PLAIN = Accumulator()
"""The epilogue that stores the sums as they are."""


def epilogue_of(workload: FusedWorkload) -> Epilogue:
    value = _linear(workload, half=0)
    if workload.residual == "before_activation":
        value = Combine(add, value, ElementInput("residual"))
    if workload.activation != "none":
        value = Activate(value, workload.activation)
    if Gating.of(workload) != UNGATED:
        value = Combine(mul, value, _linear(workload, half=1))
    if workload.residual == "after_activation":
        value = Combine(add, value, ElementInput("residual"))
    return value


def _linear(workload: FusedWorkload, half: int) -> Epilogue:
    value: Epilogue = Accumulator(half)
    if workload.alpha != 1:
        value = Combine(mul, value, workload.alpha)
    return Combine(add, value, ColumnInput("bias", half)) if workload.bias else value


def with_column_scales(epilogue: Epilogue, name: str) -> Epilogue:
    """The epilogue, after each sum has been multiplied by its column's element of that input."""
    match epilogue:
        case Accumulator(half):
            return Combine(mul, epilogue, ColumnInput(name, half))
        case Activate(value, activation):
            return Activate(with_column_scales(value, name), activation)
        case Combine(operation, left, right):
            right = right if isinstance(right, float | int) else with_column_scales(right, name)
            return Combine(operation, with_column_scales(left, name), right)
    return epilogue


def nodes(epilogue: Epilogue | float) -> Iterator[Epilogue | float]:
    """The epilogue, and everything inside it."""
    yield epilogue
    if isinstance(epilogue, Activate):
        yield from nodes(epilogue.value)
    elif isinstance(epilogue, Combine):
        yield from (*nodes(epilogue.left), *nodes(epilogue.right))


def is_short(epilogue: Epilogue) -> bool:
    """Whether it is a few instructions, so that repeating it for each register costs no room."""
    activations = (each.activation for each in nodes(epilogue) if isinstance(each, Activate))
    return all(each in _PIECEWISE for each in activations)


def evaluate(
    b: Builder,
    epilogue: Epilogue,
    acc: Sequence[Run],
    read: Callable[[Input], Run],
    logistic: Logistic,
) -> list[Expr]:
    """`acc` has a run of sums for each half, and `read` gives an input at the same columns."""

    def value_of(node: Epilogue) -> list[Expr]:
        match node:
            case Accumulator(half):
                return list(acc[half])
            case ColumnInput() | ElementInput():
                return list(read(node))
            case Activate(value, activation):
                return [_activate(b, activation, x, logistic) for x in value_of(value)]
            case Combine(operation, left, right):
                xs = value_of(left)
                ys = [right] * len(xs) if isinstance(right, float | int) else value_of(right)
                return list(map(operation, xs, ys))

    return value_of(epilogue)


def _activate(b: Builder, activation: Activation, x: Expr, logistic: Logistic) -> Expr:
    if activation in _PIECEWISE:
        return _PIECEWISE[activation](b, x)
    x = b.let("x", x)
    return logistic(b, x, x * _polynomial(x * x, _SIGMOID_GATED[activation]))


def _polynomial(square: Expr, coefficients: Sequence[float]) -> Expr | float:
    """By Horner's rule, and scaled so that `2 ** (x * it)` is `exp(-x * p(x * x))`."""
    scaled = [each * -math.log2(math.e) for each in coefficients]
    total: Expr | float = scaled.pop()
    while scaled:
        total = square * total + scaled.pop()
    return total


def _hardswish(b: Builder, x: Expr) -> Expr:
    x = b.let("x", x)
    return x * minimum(maximum(x * (1 / 6) + 0.5, 0.0), 1.0)


_PIECEWISE: dict[Activation, Callable[[Builder, Expr], Expr]] = {
    "relu": lambda b, x: maximum(x, 0.0),
    "relu6": lambda b, x: minimum(maximum(x, 0.0), 6.0),
    "hardswish": _hardswish,
}

# Each is x * sigmoid(x * p(x * x)), with p's coefficients from the constant up.
_SIGMOID_GATED: dict[Activation, tuple[float, ...]] = {
    "silu": (1.0,),
    # 0.5 (1 + tanh u) is the sigmoid of 2u.
    "gelu": (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715),
    # A minimax fit to the logit of the normal distribution: within 1e-7 of x * Phi(x).
    "gelu_erf": (
        1.59576898,
        7.26678303e-2,
        -6.59157637e-5,
        -1.10553804e-4,
        7.94590876e-6,
        -2.67271839e-7,
        3.61818054e-9,
    ),
}
