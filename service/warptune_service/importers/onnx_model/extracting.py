"""From an ONNX file to workloads, with every node accounted for."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from warptune.errors import InputError
from warptune.operators.fields import ends
from warptune_service.importers.extraction import Extraction, Unsupported
from warptune_service.importers.onnx_model.axes import FIXED_BATCH, Axes, choose_axes
from warptune_service.importers.onnx_model.fusing import Fusion
from warptune_service.importers.onnx_model.graph import Graph, UnknownShape, subgraphs, volume
from warptune_service.importers.onnx_model.inference import infer
from warptune_service.importers.onnx_model.loading import Model, load
from warptune_service.importers.onnx_model.products import READERS, Fields, multiply_adds
from warptune_service.importers.options import ModelOptions

_MULTIPLIES = re.compile(r"Conv|Gemm|MatMul|Attention|Einsum|LSTM|GRU|RNN|MoE")  # operators' names
_EXPORT_AGAIN = "export the model at these sizes, or with dynamic axes"


def extract_onnx(path: Path, options: ModelOptions) -> Extraction:
    model = load(path)
    axes = choose_axes(model, options)
    graph = _graph(model, axes)
    _check_reshapes(graph)
    if axes.exported_batch:
        _check_whole_graph_is_resized(model, axes, graph)
    fusions = _fusions(graph, axes, options.dtype)
    found, folded = Extraction(), set[int]()
    for node in graph.nodes:
        if id(node) in folded or graph.is_folded(node):
            found.folded[node.op_type] += 1
            continue
        _count(found, graph, node)
        fusion = fusions.get(id(node), "is not a convolution or a matrix product that warptune has")
        if isinstance(fusion, str):
            found.skip(node.op_type, fusion)
        elif found.add(node.op_type, _with_constants(graph, node, fusion.fields)):
            folded.update(map(id, fusion.nodes))
    return found


def _graph(model: Model, axes: Axes) -> Graph:
    low, high = ({name: ends(size)[end] for name, size in axes.sizes.items()} for end in (0, 1))
    try:
        at_low = infer(model, axes, low)
        return Graph(model, at_low, at_low if low == high else infer(model, axes, high))
    except Exception as error:  # the libraries raise anything on a malformed graph
        raise InputError("model", f"its shapes cannot be inferred: {error}") from error


def _fusions(graph: Graph, axes: Axes, dtype: str | None) -> dict[int, Fusion | str]:
    """For each product, by its node's id: what it becomes, or why it has no workload."""
    fusions: dict[int, Fusion | str] = {}
    taken: set[int] = set()
    # Of two products that feed one Add, the later must take it: only then is the other one ready.
    for node in reversed(graph.nodes):
        if node.op_type not in READERS or graph.is_folded(node):
            continue
        try:
            fields = READERS[node.op_type](graph, node)
            fields["dtype"] = dtype or graph.dtype(node.input[0])
            fusions[id(node)] = fusion = Fusion(graph, node, fields, taken)
            taken.update(map(id, fusion.nodes))
        except Unsupported as reason:
            if isinstance(reason, UnknownShape) and axes.unset:
                example = f"--dim {axes.unset[0]}=128, or --dim {axes.unset[0]}=1..512"
                cause = f"the model leaves {', '.join(axes.unset)} open; set each, as in {example}"
                raise InputError("dim", cause) from None
            fusions[id(node)] = str(reason)
    return fusions


def _with_constants(graph: Graph, node: Any, fields: Fields) -> Fields:
    if node.op_type not in ("Gemm", "MatMul"):
        return fields  # the weights are constants by default
    held = {"b": graph.is_constant(node.input[1]), "bias": fields["bias"]}
    return fields | {"constants": [name for name in held if held[name]]}


def _count(found: Extraction, graph: Graph, node: Any) -> None:
    with suppress(UnknownShape):
        if (count := multiply_adds(graph, node)) is not None:
            found.multiply_adds += count
            return
    if _multiplies(node):
        found.uncounted.add(node.op_type)


def _multiplies(node: Any) -> bool:
    inner = (each for graph in subgraphs(node) for each in graph.node)
    return bool(_MULTIPLIES.search(node.op_type)) or any(map(_multiplies, inner))


def _check_reshapes(graph: Graph) -> None:
    """Shape inference believes a Reshape's stated shape, even if its input does not fit it."""
    for node in (each for each in graph.nodes if each.op_type == "Reshape"):
        with suppress(UnknownShape):
            given, made = (volume(graph.shape(name)) for name in (node.input[0], node.output[0]))
            if given != made:
                cause = f"Reshape {node.output[0]} would make {made.size} elements of {given.size}"
                raise InputError("model", f"has other sizes built in: {cause}; {_EXPORT_AGAIN}")


def _check_whole_graph_is_resized(model: Model, axes: Axes, graph: Graph) -> None:
    """Each product's work must grow with the batch, or some node has the old size built in."""
    assert axes.exported_batch
    sizes = {name: ends(size)[1] for name, size in axes.sizes.items()}
    before = _graph(model, Axes(axes.shapes, sizes | {FIXED_BATCH: axes.exported_batch}))
    for node in graph.nodes:
        old, new = _known_work(before, node), _known_work(graph, node)
        if old and (new or 0) * axes.exported_batch != old * sizes[FIXED_BATCH]:
            cause = f"would not reach {node.op_type} {node.output[0]}; {_EXPORT_AGAIN}"
            raise InputError("batch", cause)


def _known_work(graph: Graph, node: Any) -> int | None:
    with suppress(UnknownShape):
        return None if graph.is_folded(node) else multiply_adds(graph, node)
    return None
