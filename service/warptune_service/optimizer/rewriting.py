"""Writes a model's graph anew, with some nodes replaced and those that nothing reads left out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any

from onnx import TensorProto, helper

from warptune_service.importers.onnx_model.loading import Model, graphs_in, subgraphs, values_read
from warptune_service.optimizer.replacement import OUR_DOMAIN, Call

_LEAST_IR_VERSION = 4  # before it, every initializer had to be an input too


def rewritten(model: Model, new_nodes: Iterable[Sequence[Any]]) -> Model:
    """A copy with those groups of nodes. Each takes the place of what gave its values before."""
    groups = {name: group for group in new_nodes for node in group for name in node.output}
    proto = model_like(model, _graph(model.proto.graph, groups))
    for name in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        setattr(proto, name, getattr(model.proto, name))
    proto.metadata_props.extend(model.proto.metadata_props)
    return Model(proto)


def model_like(model: Model, graph: Any) -> Any:
    version = max(model.proto.ir_version, _LEAST_IR_VERSION)
    return helper.make_model(graph, ir_version=version, opset_imports=model.proto.opset_import)


def needed_nodes(producers: Mapping[str, Any], results: Iterable[str]) -> list[Any]:
    """The nodes that those values need, in an order in which they can run."""
    reads: dict[str, list[str]] = {}
    waiting = list(results)
    while waiting:
        if (name := waiting.pop()) in producers and name not in reads:
            reads[name] = values_read(producers[name])
            waiting += reads[name]
    order = (name for name in TopologicalSorter(reads).static_order() if name in reads)
    return list({id(producers[name]): producers[name] for name in order}.values())


def producers_of(nodes: Iterable[Any]) -> dict[str, Any]:
    """Of two nodes that give one value, the later counts."""
    return {name: node for node in nodes for name in node.output if name}


def calls_in(model: Model, calls: Iterable[Call]) -> list[Call]:
    """Those of the calls whose nodes the model has."""
    names = {node.name for graph in graphs_in(model.proto.graph) for node in graph.node}
    return [each for each in calls if each.node.name in names]


def link(proto: Any, calls: Sequence[Call], domain: str) -> None:
    """Points our nodes at the layers of their library, and states the ranks of their results.

    It states no size. ONNX Runtime would take that for a constant, at any size of the inputs.
    """
    positions = {each.node.name: i for i, each in enumerate(calls)}
    proto.opset_import.append(helper.make_opsetid(domain, 1))
    for graph in graphs_in(proto.graph):
        for node in (each for each in graph.node if each.domain == OUR_DOMAIN):
            call = calls[positions[node.name]]
            node.domain = domain
            node.doc_string = call.workload.describe() if call.workload else ""
            node.attribute.append(helper.make_attribute("layer", positions[node.name]))
            stated = {each.name for each in (*graph.output, *graph.value_info)}
            graph.value_info.extend(
                helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)
                for name, rank in zip(node.output, call.ranks, strict=True)
                if name not in stated
            )


def _graph(graph: Any, groups: Mapping[str, Sequence[Any]]) -> Any:
    old = [_with_subgraphs(node, groups) for node in graph.node]
    producers = producers_of(old)
    producers |= producers_of(node for name in producers for node in groups.get(name, ()))
    results = [each.name for each in graph.output]
    nodes = needed_nodes(producers, results)
    read = {*results, *(name for node in nodes for name in values_read(node))}
    constants, made = {each.name for each in graph.initializer}, producers_of(nodes)
    return helper.make_graph(
        nodes,
        graph.name,
        # An initializer that has been folded into a layer can no longer be overridden.
        [each for each in graph.input if each.name not in constants],
        graph.output,
        [each for each in graph.initializer if each.name in read],
        graph.doc_string,
        [each for each in graph.value_info if each.name in made],
        graph.sparse_initializer,
    )


def _with_subgraphs(node: Any, groups: Mapping[str, Sequence[Any]]) -> Any:
    if not subgraphs(node):
        return node
    copy = helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain)
    copy.attribute.extend(
        helper.make_attribute(each.name, _graph(each.g, groups)) if each.HasField("g") else each
        for each in node.attribute
    )
    return copy
