"""Finds the nodes of an activation by their structure and constants, however they are spelled."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from warptune.fusion.formulas import Formula, NoFormula, X, call, clamp
from warptune.fusion.graph import Node
from warptune.internal.dtypes import WORKLOAD_TYPES, numpy_dtype
from warptune.operators.fused import Activation

_MOST_NODES = 32  # that are followed from one result. The longest spelling has ten.
_ROUNDINGS = 3  # a coefficient may be the product of this many rounded constants


def _gelu(x: Formula) -> Formula:
    return 0.5 * x * (1 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _hard_sigmoid(x: Formula, slope: float, offset: float) -> Formula:
    return clamp(slope * x + offset, 0, 1)


_ACTIVATIONS: dict[Activation, Callable[[Formula], Formula]] = {
    "relu": lambda x: clamp(x, 0, math.inf),
    "relu6": lambda x: clamp(x, 0, 6),
    "silu": lambda x: x * call("sigmoid", x),
    "gelu": _gelu,
    "gelu_erf": lambda x: 0.5 * x * (1 + call("erf", x / math.sqrt(2))),
    "hardswish": lambda x: x * clamp(x + 3, 0, 6) / 6,
}

_SPELLINGS: list[tuple[Activation, Formula]] = [
    *((name, function(X)) for name, function in _ACTIVATIONS.items()),
    ("silu", X / (1 + call("exp", -X))),
    ("hardswish", X * _hard_sigmoid(X, 1 / 6, 0.5)),
]

ELEMENTWISE: dict[str, Callable[..., Formula]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "clamp": clamp,  # of (x, low, high), where a missing bound is infinite
    "hard_sigmoid": _hard_sigmoid,
    **{name: partial(call, name) for name in ("erf", "exp", "reciprocal", "sigmoid", "tanh")},
    **{str(name): function for name, function in _ACTIVATIONS.items()},
}
"""What each elementwise `Node.op` computes."""


class Match(NamedTuple):
    activation: Activation
    nodes: list[Node]  # the last one gives the result


def find_activation(source: Node) -> Match | None:
    """The most nodes that compute an activation of `source`, if no other node needs them."""
    if source.dtype is None or source.dtype not in WORKLOAD_TYPES:
        return None
    formulas = _formulas_from(source)
    for last in reversed(formulas):
        if name := _name_of(formulas[last], source.dtype):
            *inside, _ = nodes = _between(source, last, list(formulas))
            if all(user in nodes for each in inside for user in each.users):
                return Match(name, nodes[1:])
    return None


def _formulas_from(source: Node) -> dict[Node, Formula]:
    """The formula of each elementwise node that reads only `source` and numbers, inputs first."""
    formulas, reached = {source: X}, [source]
    for each in reached:  # which grows
        for node in each.users:
            is_new = node not in formulas and len(reached) < _MOST_NODES
            if is_new and node.op in ELEMENTWISE and node.has_type_of(source):
                operands = [formulas.get(i) if isinstance(i, Node) else i for i in node.inputs]
                if None not in operands:
                    with suppress(NoFormula):
                        formulas[node] = ELEMENTWISE[node.op](*operands)
                        reached.append(node)
    return formulas


def _between(source: Node, last: Node, ordered: list[Node]) -> list[Node]:
    """The nodes that `last` is computed from, from `source` to `last` itself."""
    needed: set[Node | float] = {source, last}
    for node in reversed(ordered[1:]):
        if node in needed:
            needed.update(node.inputs)
    return [each for each in ordered if each in needed]


def _name_of(formula: Formula, dtype: str) -> Activation | None:
    for name, known in _SPELLINGS:
        if formula.structure == known.structure:
            pairs = zip(formula.constants(), known.constants(), strict=True)
            if all(_is_same_constant(found, ours, dtype) for found, ours in pairs):
                return name
    return None


def _is_same_constant(found: float, ours: float, dtype: str) -> bool:
    """0, 1/2 and 6 must be exact. 1/6 and √2 may be rounded, as the tensor's type rounds them."""
    if float(np.float16(ours)) == ours:
        return found == ours
    unit_roundoff = float(np.spacing(numpy_dtype(dtype).type(1))) / 2
    return math.isclose(found, ours, rel_tol=_ROUNDINGS * unit_roundoff)
