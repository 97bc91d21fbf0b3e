"""Joins the nodes that ONNX Runtime's `quantize_dynamic` writes for a product into one.

ONNX Runtime does the same when it loads a model, so the results do not change.
"""

from __future__ import annotations

from typing import Any

from onnx import helper

from warptune_service.importers.onnx_model.loading import (
    Model,
    input_at,
    operator,
    subgraphs,
    values_read,
)

_CONTRIB = "com.microsoft"


def join_dynamic_products(model: Model) -> None:
    """A MatMulInteger or MatMulIntegerToFloat of rounded inputs becomes DynamicQuantizeMatMul."""
    opsets = model.proto.opset_import
    if _join_in(model.proto.graph) and all(each.domain != _CONTRIB for each in opsets):
        opsets.append(helper.make_opsetid(_CONTRIB, 1))


def _join_in(graph: Any) -> bool:
    """Whether it or a subgraph has changed."""
    inner = [_join_in(each) for node in graph.node for each in subgraphs(node)]
    producers = {name: node for node in graph.node for name in node.output}
    replaced: set[str] = set()  # values that the joined nodes have stopped reading
    for node in graph.node:
        if joined := _joined(node, producers):
            replaced.update(node.input)
            node.CopyFrom(joined)
    used = {each.name for each in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        if replaced.intersection(node.output) and used.isdisjoint(node.output):
            replaced.update(node.input)
            del graph.node[position]
        else:
            used.update(values_read(node))
    return bool(replaced) or any(inner)


def _joined(node: Any, producers: dict[str, Any]) -> Any:
    """The node that takes the place of the last of such a product's nodes, or None."""

    def made_by(name: str | None, op: str) -> Any:
        found = producers.get(name or "")
        return found if found is not None and operator(found) == op else None

    def product(a: list[str | None], weights: list[str | None]) -> Any:
        rounding = made_by(a[0], "DynamicQuantizeLinear")
        if rounding is None or a != list(rounding.output):
            return None
        inputs = [rounding.input[0], *(each or "" for each in weights)]
        return helper.make_node("DynamicQuantizeMatMul", inputs, node.output, domain=_CONTRIB)

    if operator(node) == f"{_CONTRIB}.MatMulIntegerToFloat":
        return product(*([input_at(node, i) for i in each] for each in ((0, 2, 4), (1, 3, 5, 6))))
    for sums, scale in _both_orders(node if operator(node) == "Mul" else None):
        cast = made_by(sums, "Cast")
        integer = cast and made_by(input_at(cast, 0), "MatMulInteger")
        for a_scale, b_scale in _both_orders(integer and made_by(scale, "Mul")):
            a, b, a_zero, b_zero = (input_at(integer, i) for i in range(4))
            if joined := product([a, a_scale, a_zero], [b, b_scale, b_zero]):
                return joined
    return None


def _both_orders(node: Any) -> list[list[str]]:
    """Of a Mul's two operands."""
    operands = list(node.input) if node else []
    return [operands, operands[::-1]] if len(operands) == 2 else []
