"""Shows an ONNX graph to the fuser. A node that does several things is shown as several."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any

from warptune.fusion.graph import Node, Product
from warptune_service.importers.onnx_model.graph import Graph, UnknownShape, malformed_as_error
from warptune_service.importers.onnx_model.loading import (
    attributes,
    input_at,
    operator,
    subgraphs,
    values_read,
)
from warptune_service.importers.onnx_model.products import Fields

Operand = Node | float


def view(
    graph: Graph, products: Mapping[int, Fields]
) -> tuple[dict[int, list[Node]], dict[str, Node]]:
    """The fuser's nodes for each node of the graph, and the one that gives each named value.

    `products`, and the first result, go by the ONNX node's id.
    """
    values: dict[str, Node] = {}
    parts = {}
    for node in graph.nodes:
        with malformed_as_error(f"{node.op_type} {node.output[0]} is malformed"):
            parts[id(node)] = _Viewer(graph, node, values, products.get(id(node))).show()
    outputs = [values[each.name] for each in graph.model.proto.graph.output if each.name in values]
    Node(None, inputs=tuple(outputs))  # the model's caller
    return parts, values


class _Viewer:
    """Makes the nodes for one ONNX node."""

    def __init__(
        self, graph: Graph, node: Any, values: dict[str, Node], fields: Fields | None
    ) -> None:
        self.graph, self.node, self.stated = graph, node, attributes(node)
        self._values, self._fields, self._parts = values, fields, list[Node]()

    def show(self) -> list[Node]:
        rules = _PRODUCTS if self._fields else _OTHERS
        rule = None if self.graph.is_folded(self.node) else rules.get(operator(self.node))
        if rule and (result := rule(self)):
            self.give(0, result)
        for name in self.node.output:
            if name and name not in self._values:
                self._values[name] = self._opaque(name)
        return self._parts

    def __call__(self, op: str, *inputs: Operand) -> Node:
        """A node whose result has the type of the ONNX node's first."""
        self._parts.append(Node(self.node, op, inputs, *self._type(self.node.output[0])))
        return self._parts[-1]

    def __getitem__(self, position: int) -> Operand:
        """An input, as a number if it is one."""
        number = self.graph.scalar(self.node.input[position])
        return self.tensor(position) if number is None else number

    def has(self, position: int) -> bool:
        return input_at(self.node, position) is not None

    def tensor(self, position: int) -> Node:
        return self._value(self.node.input[position])

    def give(self, position: int, result: Node) -> None:
        """Sets one of the ONNX node's results."""
        if position < len(self.node.output):
            self._values[self.node.output[position]] = result

    def product(self, bias_at: int | None = None) -> Product:
        assert self._fields is not None
        inputs = [self.tensor(0), self.tensor(1)]
        if bias_at and self.has(bias_at):
            inputs.append(self.tensor(bias_at))
        product = Product(self.node, "product", tuple(inputs), *self._type(self.node.output[0]))
        if self._fields.get("op") == "conv2d":
            product.channel_axis = 1 - len(self.graph.shape(self.node.input[0]))
        elif len(inputs[1].shape or ()) == 1:
            product.channel_axis = None
        else:
            product.join_key = self._join_key(self._fields)
        self._parts.append(product)
        return product

    def _join_key(self, fields: Fields) -> Hashable | None:
        is_reordered = fields.get("quant", {}).get("act_order")  # each in its own way
        is_linear = fields["batch"] == 1 and fields["layout"][0] == "n"
        if is_reordered or not is_linear or not isinstance(fields["n"], int):
            return None
        stored = fields["k"], fields["layout"], json.dumps(fields.get("quant"))
        return self.graph.branch(self.node), self.graph.is_constant(self.node.input[1]), stored

    def _opaque(self, name: str) -> Node:
        """A result about which the fuser need know nothing."""
        read = values_read(self.node)
        if operator(self.node) == "If":  # the nodes of its branches read the rest
            read = [read[0], *(each.name for g in subgraphs(self.node) for each in g.output)]
        inputs = tuple(map(self._value, read)) if not self._parts else (self._parts[-1],)
        is_parameter = self.graph.is_parameter(name)
        self._parts.append(Node(self.node, "other", inputs, *self._type(name), is_parameter))
        return self._parts[-1]

    def _value(self, name: str) -> Node:
        if name not in self._values:  # an input or an initializer
            is_parameter = self.graph.is_parameter(name)
            self._values[name] = Node(name, "other", (), *self._type(name), is_parameter)
        return self._values[name]

    def _type(self, name: str) -> tuple[tuple[Hashable, ...] | None, str | None]:
        shape = None
        with suppress(UnknownShape):
            shape = tuple(x[0] if len(set(x)) == 1 else x for x in self.graph.sizes(name))
        return shape, self.graph.dtype(name)


# A rule returns the node's first result, or None if the node is opaque after all.
Rule = Callable[[_Viewer], Node | None]


def _scaled(v: _Viewer, x: Node, factor: float) -> Node:
    return x if factor == 1 else v("mul", x, factor)


def _biased(v: _Viewer, x: Node, position: int) -> Node:
    return v("add", x, v[position]) if v.has(position) else x


def _activated(v: _Viewer, x: Node) -> Node:
    """By the activation of a FusedConv or a FusedGemm."""
    match v.stated.get("activation"):
        case None:
            return x
        case b"Relu":
            return v("relu", x)
        case b"HardSwish":
            return v("hardswish", x)
        case b"Clip":
            return v("clamp", x, *v.stated["activation_params"][:2])
    return v("other", x)


def _convolution(v: _Viewer) -> Node:
    return _activated(v, _biased(v, v.product(bias_at=2), 3))


def _gemm(v: _Viewer) -> Node:
    result, beta = _scaled(v, v.product(), v.stated.get("alpha", 1)), v.stated.get("beta", 1)
    if v.has(2) and beta != 0:
        added = v.tensor(2)
        if beta != 1:
            added = Node(v.node, "mul", (added, beta), added.shape, added.dtype, added.is_parameter)
        is_late = beta != 1 and not added.is_parameter  # no kernel scales its residual
        result = v("other" if is_late else "add", result, added)
    return _activated(v, result)


def _attention(v: _Viewer) -> Node:
    projections = v.product(bias_at=2)
    projections.shape = projections.join_key = None  # only the node itself reads them
    return v("other", projections, *(v.tensor(i) for i in range(3, len(v.node.input)) if v.has(i)))


_PRODUCTS: dict[str, Rule] = {
    "Conv": _convolution,
    "Gemm": _gemm,
    "MatMul": lambda v: v.product(),
    "com.microsoft.Attention": _attention,
    "com.microsoft.DynamicQuantizeMatMul": lambda v: v.product(bias_at=4),
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": lambda v: _scaled(v, v.product(), v.stated.get("alpha", 1)),
    "com.microsoft.MatMulNBits": lambda v: v.product(bias_at=5),
}


def _unary(op: str) -> Rule:
    return lambda v: v(op, v.tensor(0))


def _binary(op: str) -> Rule:
    """Before version 7, an `axis` attribute changed how the operands broadcast."""
    return lambda v: v(op, v[0], v[1]) if len(v.node.input) == 2 and not v.stated else None


def _clip(v: _Viewer) -> Node:
    low = v[1] if v.has(1) else v.stated.get("min", -math.inf)
    high = v[2] if v.has(2) else v.stated.get("max", math.inf)
    return v("clamp", v.tensor(0), low, high)


def _min_or_max(v: _Viewer) -> Node | None:
    if len(v.node.input) != 2:
        return None
    x, bound = (v[0], v[1]) if isinstance(v[0], Node) else (v[1], v[0])
    bounds = (bound, math.inf) if v.node.op_type == "Max" else (-math.inf, bound)
    return v("clamp", x, *bounds)


def _hard_sigmoid(v: _Viewer) -> Node:
    return v("hard_sigmoid", v.tensor(0), v.stated.get("alpha", 0.2), v.stated.get("beta", 0.5))


def _swish(default_alpha: float) -> Rule:
    def rule(v: _Viewer) -> Node:
        x = v.tensor(0)
        return v("mul", x, v("sigmoid", _scaled(v, x, v.stated.get("alpha", default_alpha))))

    return rule


def _gelu(v: _Viewer) -> Node:
    is_tanh = v.node.op_type == "FastGelu" or v.stated.get("approximate") == b"tanh"
    return v("gelu" if is_tanh else "gelu_erf", _biased(v, v.tensor(0), 1))


def _batch_norm(v: _Viewer) -> Node | None:
    if v.stated.get("training_mode") or not v.stated.get("spatial", 1) or any(v.node.output[1:]):
        return None
    return v("batch_norm", *map(v.tensor, range(5)), v.stated.get("epsilon", 1e-5))


def _skip_norm(bias_at: int) -> Rule:
    """It adds a bias and a residual to its input, and then normalises the sum."""

    def rule(v: _Viewer) -> Node:
        total = v("add", _biased(v, v.tensor(0), bias_at), v.tensor(1))
        v.give(3, total)
        return v("other", total, *(v.tensor(i) for i in range(2, bias_at) if v.has(i)))

    return rule


def _copy(v: _Viewer) -> Node | None:
    """A Cast may change nothing, and neither does a Dropout that is not told to train."""
    is_same_type = v.graph.element_type(v.node.input[0]) == v.graph.element_type(v.node.output[0])
    return v("copy", v.tensor(0)) if is_same_type and not v.has(2) else None


def _reshape(v: _Viewer) -> Node:
    return v("reshape", *(v.tensor(i) for i in range(2) if v.has(i)))


_OTHERS: dict[str, Rule] = {
    **{name: _binary(name.lower()) for name in ("Add", "Div", "Mul", "Pow", "Sub")},
    **{
        name: _unary(name.lower())
        for name in ("Erf", "Exp", "HardSwish", "Neg", "Reciprocal", "Relu", "Sigmoid", "Tanh")
    },
    **dict.fromkeys(("Cast", "Dropout", "Identity"), _copy),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "BatchNormalization": _batch_norm,
    "Clip": _clip,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "Max": _min_or_max,
    "Min": _min_or_max,
    "Sum": _binary("add"),
    "Swish": _swish(1),
    "com.microsoft.BiasGelu": _gelu,
    "com.microsoft.FastGelu": _gelu,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.QuickGelu": _swish(1.702),
    "com.microsoft.SkipLayerNormalization": _skip_norm(bias_at=4),
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_norm(bias_at=3),
}
