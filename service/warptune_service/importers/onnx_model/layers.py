"""The fused layers of an ONNX graph, each with its workload."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from warptune.errors import InputError
from warptune.fusion.fusing import fuse
from warptune.fusion.graph import Node, Product, Unsupported
from warptune.fusion.layers import Layer
from warptune.operators.product import product_workload
from warptune.workloads import Workload, parse_workload
from warptune_service.importers.onnx_model.graph import Graph, UnknownShape, malformed_as_error
from warptune_service.importers.onnx_model.loading import operator
from warptune_service.importers.onnx_model.products import READERS, Fields, why_arithmetic_differs
from warptune_service.importers.onnx_model.view import view
from warptune_service.importers.options import other_arithmetic


@dataclass
class FusedGraph:
    """The `source` of each of the fuser's nodes is an ONNX node, or the name of a given value."""

    workloads: dict[Layer, Workload] = field(default_factory=dict)
    names: dict[Node, str] = field(default_factory=dict)  # of the nodes that are ONNX values
    # These two go by an ONNX node's id.
    parts: dict[int, list[Node]] = field(default_factory=dict)  # the fuser's nodes for it
    reasons: dict[int, str] = field(default_factory=dict)  # why its product has no workload


def find_layers(
    graph: Graph, dtype: str | None = None, join: bool = True, may_round: bool = False
) -> FusedGraph:
    """`dtype` takes the place of the graph's types in the workloads. `join` is as for `fuse`.

    `may_round` allows quantized products whose arithmetic is not quite ours.
    """
    found = FusedGraph()
    fields, found.reasons = _read_products(graph, dtype, may_round)
    found.parts, values = view(graph, fields)
    found.names = {node: name for name, node in values.items() if name}
    products = [each for p in found.parts.values() for each in p if isinstance(each, Product)]
    for layer in fuse(products, join):
        nodes = [each.product.source for each in layer.branches]
        try:
            found.workloads[layer] = _workload(graph, layer, [fields[id(each)] for each in nodes])
        except InputError as error:
            found.reasons |= dict.fromkeys(map(id, nodes), str(error))
    return found


def _read_products(
    graph: Graph, dtype: str | None, may_round: bool
) -> tuple[dict[int, Fields], dict[int, str]]:
    """By each node's id: the fields of its product, or why it has none."""
    fields, reasons = {}, {}
    for node in graph.nodes:
        if operator(node) in READERS and not graph.is_folded(node):
            try:
                if not may_round and (how := why_arithmetic_differs(graph, node)):
                    raise other_arithmetic(how)
                fields[id(node)] = _read_product(graph, node, dtype)
            except Unsupported as reason:
                if isinstance(reason, UnknownShape):
                    graph.axes.require_all_set()
                reasons[id(node)] = str(reason)
    return fields, reasons


def _read_product(graph: Graph, node: Any, dtype: str | None) -> Fields:
    with malformed_as_error(f"{node.op_type} {node.output[0]} is malformed"):
        fields = READERS[operator(node)](graph, node)
    if (dtype := dtype or graph.dtype(node.input[0])) is None:
        raise Unsupported("its type is not float32, float16 or bfloat16")
    return fields | {"dtype": dtype}


def _workload(graph: Graph, layer: Layer, branches: list[Fields]) -> Workload:
    fields = branches[0] | layer.epilogue | {"bias": layer.has_bias}
    if fields.get("op") == "conv2d":
        return parse_workload(fields)
    if len(branches) > 1:
        fields["n"] = layer.columns(each["n"] for each in branches)
    return product_workload(fields, graph.is_constant(layer.first.product.source.input[1]))
