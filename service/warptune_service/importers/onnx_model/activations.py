"""Recognises an activation by what it computes, since each exporter spells it with other nodes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from warptune.operators.fused import Activation
from warptune.operators.recognizing import SAMPLES, recognize_activation
from warptune_service.importers.onnx_model.graph import Graph

_ELEMENTWISE = (
    "Add", "Sub", "Mul", "Div", "Pow", "Neg", "Exp", "Erf", "Tanh", "Sigmoid", "Min", "Max", "Clip",
    "Relu", "HardSigmoid", "HardSwish", "Gelu", "Swish",
)  # fmt: skip
_RUNTIME_OPERATORS: dict[str, Activation] = {"Gelu": "gelu_erf", "FastGelu": "gelu"}
_TOLERANCE = 2e-3  # for constants that were rounded to float16


class Match(NamedTuple):
    activation: Activation
    nodes: list[Any]  # the last one gives the result


def find_activation(graph: Graph, source: str) -> Match | None:
    """The most nodes that compute an activation of `source`, which no other node then needs."""
    nodes = graph.consumers(source) or []
    if len(nodes) == 1 and nodes[0].domain == "com.microsoft" and len(nodes[0].input) == 1:
        name = _RUNTIME_OPERATORS.get(nodes[0].op_type)
        return Match(name, nodes) if name else None
    values, nodes = _evaluate_from(graph, source)
    for count in range(len(nodes), 0, -1):
        name = recognize_activation(values[nodes[count - 1].output[0]], _TOLERANCE)
        if name and _is_closed(graph, source, nodes[:count]):
            return Match(name, nodes[:count])
    return None


def _evaluate_from(graph: Graph, source: str) -> tuple[dict[str, NDArray[Any]], list[Any]]:
    """Runs the elementwise nodes that need only `source` and numbers, on the samples."""
    values, nodes, names = {source: SAMPLES}, [], [source]
    for name in names:  # which grows
        for node in graph.consumers(name) or ():
            if node.output[0] not in values and (inputs := _inputs(graph, node, values)):
                with np.errstate(all="ignore"):
                    evaluator = ReferenceEvaluator(node, opsets={"": graph.opsets.get("", 20)})
                    (values[node.output[0]],) = evaluator.run(None, inputs)
                nodes.append(node)
                names.append(node.output[0])
    return values, nodes


def _inputs(graph: Graph, node: Any, values: dict[str, NDArray[Any]]) -> dict[str, Any] | None:
    if node.domain or node.op_type not in _ELEMENTWISE:
        return None
    inputs = {name: values.get(name, graph.scalar(name)) for name in node.input if name}
    if any(value is None for value in inputs.values()):
        return None
    return {name: np.asarray(value, np.float32) for name, value in inputs.items()}


def _is_closed(graph: Graph, source: str, nodes: list[Any]) -> bool:
    inside = {id(each) for each in nodes}
    readers = [graph.consumers(name) for name in (source, *(each.output[0] for each in nodes[:-1]))]
    return all(found is not None and inside.issuperset(map(id, found)) for found in readers)
