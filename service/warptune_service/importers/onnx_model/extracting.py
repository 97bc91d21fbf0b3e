"""From an ONNX file to workloads, with every node accounted for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from warptune.errors import InputError
from warptune.fusion.graph import Node, Product, Unsupported
from warptune.operators.fields import ends
from warptune.quantization.quantizing import quantized_workload
from warptune.workloads import Workload
from warptune_service.importers.extraction import Extraction
from warptune_service.importers.onnx_model import attention as attention_nodes
from warptune_service.importers.onnx_model.axes import FIXED_BATCH, Axes, choose_axes
from warptune_service.importers.onnx_model.contrib import is_known
from warptune_service.importers.onnx_model.dynamic_quantization import join_dynamic_products
from warptune_service.importers.onnx_model.graph import (
    Graph,
    UnknownShape,
    malformed_as_error,
    volume,
)
from warptune_service.importers.onnx_model.layers import FusedGraph, find_layers
from warptune_service.importers.onnx_model.loading import load, operator, subgraphs
from warptune_service.importers.onnx_model.products import multiply_adds
from warptune_service.importers.options import ModelOptions

_MULTIPLIES = re.compile(r"Conv|Gemm|MatMul|Attention|Einsum|LSTM|GRU|RNN|MoE")  # operators' names
_EXPORT_AGAIN = "export the model at these sizes, or with dynamic axes"


def extract_onnx(path: Path, options: ModelOptions) -> Extraction:
    model = load(path)
    if options.quantize:
        join_dynamic_products(model)
    graph = Graph(model, choose_axes(model, options))
    with malformed_as_error("a node is malformed"):
        _check_reshapes(graph)
        if graph.axes.exported_batch:
            _check_whole_graph_is_resized(graph, graph.axes.exported_batch)
        work = {id(node): _work(graph, node) for node in graph.nodes}
        attention, reasons = _read_attention(graph, options.dtype)
    fused = find_layers(graph, options.dtype, options.fuse, may_round=bool(options.quantize))
    if precision := options.quantize:
        fused.workloads = {x: quantized_workload(y, precision) for x, y in fused.workloads.items()}
    fused.reasons |= reasons
    found = _listing(graph, fused, attention)
    for node in (each for each in graph.nodes if id(each) in attention):
        work[id(node)] = _with_projection(graph, node, attention[id(node)])
    found.multiply_adds = sum(filter(None, work.values()))
    found.uncounted = {node.op_type for node in graph.nodes if work[id(node)] is None}
    return found


def _read_attention(graph: Graph, dtype: str | None) -> tuple[dict[int, Workload], dict[int, str]]:
    """By each attention node's id: its workload, or why it has none."""
    workloads, reasons = {}, {}
    for node in (each for each in graph.nodes if operator(each) in attention_nodes.READERS):
        try:
            workloads[id(node)] = attention_nodes.attention_workload(graph, node, dtype)
        except Unsupported as reason:
            reasons[id(node)] = str(reason)
    return workloads, reasons


def _listing(graph: Graph, fused: FusedGraph, attention: Mapping[int, Workload]) -> Extraction:
    found = Extraction()
    found.counts.update([*fused.workloads.values(), *attention.values()])
    branches = [each for layer in fused.workloads for each in layer.branches]
    covered = {node for each in branches for node in (each.product, *each.nodes)}
    for node in graph.nodes:
        parts = fused.parts[id(node)]
        if graph.is_folded(node):
            found.folded[node.op_type] += 1
        elif operator(node) == "If":
            continue  # the nodes of its branches stand for it
        elif id(node) in attention and id(node) not in fused.reasons:
            continue
        elif not covered.issuperset(parts):
            found.skip(node.op_type, fused.reasons.get(id(node)) or _why_left(parts, covered))
        elif not any(isinstance(each, Product) for each in parts):
            found.folded[node.op_type] += 1
    return found


def _why_left(parts: list[Node], covered: set[Node]) -> str:
    if covered.isdisjoint(parts):
        return "is not a convolution or a matrix product that warptune has"
    return "a workload does only the first part of its work"


def _work(graph: Graph, node: Any) -> int | None:
    """Its multiply-adds at the largest sizes, or None if it has some that cannot be counted."""
    if graph.is_folded(node) or operator(node) == "If":
        return 0
    with suppress(UnknownShape):
        if (count := multiply_adds(graph, node)) is not None:
            return count
    return None if _may_multiply(node) else 0


def _with_projection(graph: Graph, node: Any, attention: Workload) -> int:
    """The multiply-adds of an attention node. ONNX Runtime's Attention also projects its input."""
    count = attention.flops // 2
    if operator(node) == "com.microsoft.Attention":
        count += volume(graph.shape(node.input[0])).high * graph.shape(node.input[1])[1].high
    return count


def _may_multiply(node: Any) -> bool:
    inner = (each for graph in subgraphs(node) for each in graph.node)
    if _MULTIPLIES.search(node.op_type) or not is_known(node):
        return True
    return any(map(_may_multiply, inner))


def _check_reshapes(graph: Graph) -> None:
    """Shape inference believes a Reshape's stated shape, even if its input does not fit it."""
    for node in graph.nodes:
        if operator(node) != "Reshape" or graph.branch(node):
            continue
        with suppress(UnknownShape):
            given, made = (volume(graph.shape(name)) for name in (node.input[0], node.output[0]))
            if given != made:
                cause = f"Reshape {node.output[0]} would make {made.size} elements of {given.size}"
                raise InputError("model", f"has other sizes built in: {cause}; {_EXPORT_AGAIN}")


def _check_whole_graph_is_resized(graph: Graph, exported: int) -> None:
    """Each product's work must grow with the batch, or some node has the old size built in."""
    sizes = {name: ends(size)[1] for name, size in graph.axes.sizes.items()}
    before = Graph(graph.model, Axes(graph.axes.shapes, sizes | {FIXED_BATCH: exported}))
    for node in graph.nodes:
        old, new = _work(before, node), _work(graph, node)
        if old and (new or 0) * exported != old * sizes[FIXED_BATCH]:
            cause = f"would not reach {node.op_type} {node.output[0]}; {_EXPORT_AGAIN}"
            raise InputError("batch", cause)
