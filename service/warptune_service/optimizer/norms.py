"""Replaces layer norms and RMS norms, which take much of the time that our products leave."""

from __future__ import annotations

from typing import Any

from warptune.fusion.graph import Unsupported
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.loading import attributes
from warptune_service.optimizer.replacement import Call, Names, Replacement, Writer, fixed_sizes

NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def replace_norm(graph: Graph, node: Any, names: Names) -> Replacement:
    stated, shape = attributes(node), fixed_sizes(graph.sizes(node.input[0]))
    vectors = [fixed_sizes(graph.sizes(name)) for name in node.input[1:] if name]
    is_along_rows = stated.get("axis", -1) in (-1, len(shape) - 1) and shape[-1] is not None
    if not is_along_rows or any(each != shape[-1:] for each in vectors) or any(node.output[1:]):
        raise Unsupported("it is not a plain norm of each row")
    if any(graph.dtype(name) != "float32" for name in filter(None, node.input)):
        raise Unsupported("only float32 layers are replaced")
    write = Writer(names, node.output[0], graph.model.opsets[""])
    ours = write.ours("Normalization", *node.input)
    write("Identity", ours.output[0], result=node.output[0])
    parameters = {
        "in_channels": shape[-1],
        "epsilon": stated.get("epsilon", 1e-5),
        "is_centred": node.op_type == "LayerNormalization",
    }
    return Replacement(Call(ours, [len(shape)], parameters), write.nodes, [node], [node.output[0]])
