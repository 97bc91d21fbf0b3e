"""Finds every value's shape at given sizes, by shape inference and constant folding."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper
from onnx_ir.passes.common import ShapeInferencePass
from onnxscript.optimizer import fold_constants

from warptune_service.importers.onnx_model.axes import FIXED_BATCH, Axes
from warptune_service.importers.onnx_model.loading import Model, attributes, replace_all

# ONNX Runtime's own operators, which shape inference does not know, and whose results (those at
# these positions) have their first input's shape.
_SAME_SHAPE = {
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding"), (0,)),
    **dict.fromkeys(("SimplifiedLayerNormalization", "LayerNormalization"), (0,)),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (0, 3)),
}

for _library in ("onnx_ir", "onnxscript"):  # what they fail to infer is reported node by node
    logging.getLogger(_library).setLevel(logging.ERROR)


class Inferred(NamedTuple):
    shape: tuple[int, ...] | None
    element_type: int | None
    constant: NDArray[Any] | None


def infer(model: Model, axes: Axes, sizes: Mapping[str, int]) -> dict[str, Inferred]:
    """By each value's name."""
    proto = deepcopy(model.proto)
    _set_sizes(proto.graph, axes, sizes)
    replace_all(
        proto.graph.node, [each for node in proto.graph.node for each in _stand_ins(proto, node)]
    )
    # As outputs, values keep their names through the folding.
    names = [name for node in proto.graph.node for name in node.output if name]
    stated = {each.name: each for each in proto.graph.value_info}
    replace_all(
        proto.graph.output, [stated.get(n) or helper.make_empty_tensor_value_info(n) for n in names]
    )
    folded = ir.from_proto(proto)
    if axes.exported_batch:
        _resize_reshapes(folded.graph, axes.exported_batch, sizes[FIXED_BATCH])
    given = {
        each.name: each for each in (*folded.graph.inputs, *folded.graph.initializers.values())
    }
    fold_constants(folded, onnx_shape_inference=True)
    ShapeInferencePass(check_type=False, strict_mode=False)(folded)
    values = given | dict(zip(names, folded.graph.outputs, strict=True))
    return {str(name): _inferred(value) for name, value in values.items()}


def _set_sizes(graph: Any, axes: Axes, sizes: Mapping[str, int]) -> None:
    for value in graph.input:
        for dim, axis in zip(
            value.type.tensor_type.shape.dim, axes.shapes.get(value.name, ()), strict=False
        ):
            if isinstance(axis, str):
                _set_dim(dim, axis, sizes)
    # The file's other shapes are for other sizes. Only where inference has no rule are they kept.
    foreign = {
        name for node in graph.node if node.domain not in ("", "ai.onnx") for name in node.output
    }
    kept = [each for each in graph.value_info if each.name in foreign and not axes.exported_batch]
    for value in kept:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                _set_dim(dim, dim.dim_param, sizes)
    replace_all(graph.value_info, kept)


def _set_dim(dim: Any, name: str, sizes: Mapping[str, int]) -> None:
    if name in sizes:
        dim.dim_value = sizes[name]
    else:
        dim.dim_param = name


def _stand_ins(proto: Any, node: Any) -> list[Any]:
    """Standard nodes whose results have the same shapes as this node's."""
    if node.op_type == "MatMulNBits":
        stated, weights = attributes(node), f"{node.output[0]} weights"
        scales = next(
            each
            for each in (*proto.graph.input, *proto.graph.initializer)
            if each.name == node.input[2]
        )
        kind = (
            scales.data_type if hasattr(scales, "data_type") else scales.type.tensor_type.elem_type
        )
        proto.graph.input.append(
            helper.make_tensor_value_info(weights, kind, (stated["K"], stated["N"]))
        )
        return [helper.make_node("MatMul", [node.input[0], weights], node.output)]
    if node.op_type in _SAME_SHAPE:
        results = (name for i, name in enumerate(node.output) if i in _SAME_SHAPE[node.op_type])
        return [helper.make_node("Identity", node.input[:1], [name]) for name in results if name]
    return [node]


def _resize_reshapes(graph: ir.Graph, exported: int, batch: int) -> None:
    """An export at one batch size has that size written into its Reshape nodes."""
    varying = {each for each in graph.inputs if each.shape and each.shape[0] == batch}
    for node in list(graph):
        if node.op_type in ("Shape", "Size") or varying.isdisjoint(node.inputs):
            continue
        varying.update(node.outputs)
        target = node.inputs[1] if node.op_type == "Reshape" else None
        stated = target and ir.convenience.get_const_tensor(target)
        if stated is not None and stated.numpy()[:1].tolist() == [exported]:
            shape = [batch, *stated.numpy()[1:].tolist()]
            resized = ir.node("Constant", [], {"value": ir.tensor(shape, ir.DataType.INT64)})
            graph.insert_before(node, resized)
            node.replace_input_with(1, resized.outputs[0])


def _inferred(value: ir.Value) -> Inferred:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is not None:
        return Inferred(tuple(tensor.shape.numpy()), int(tensor.dtype), tensor.numpy())
    is_known = value.shape is not None and value.shape.is_static()
    shape = value.shape.numpy() if value.shape is not None and is_known else None
    return Inferred(shape, None if value.dtype is None else int(value.dtype), None)
