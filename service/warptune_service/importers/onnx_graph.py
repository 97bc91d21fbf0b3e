"""The convolutions and matrix products of an ONNX graph, as it states them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from warptune.errors import InputError
from warptune.internal.integers import cdiv
from warptune.operators.gemv import MAX_GEMV_ROWS
from warptune_service.importers.extraction import Batch, Extraction

_DTYPES = {1: "float32", 10: "float16", 16: "bfloat16"}
_CONSTANT_MAKERS = ("Constant", "ConstantOfShape")


class _Unsupported(Exception):
    """Says why a node has no workload."""


def extract_onnx(path: Path, dtype: str | None, batch: Batch | None) -> Extraction:
    if not isinstance(batch, int | None):
        raise InputError("batch", "must be one size for an ONNX model")
    graph, found = _shaped(path, batch).graph, Extraction()
    view = _Graph.of(graph)
    for node in graph.node:
        try:
            if node.op_type not in _READERS:
                raise _Unsupported("is not a convolution or a matrix product that warptune has")
            fields = _READERS[node.op_type](
                view, node, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            )
            found.add(node.op_type, {**fields, "dtype": dtype or view.dtype(node.input[0])})
        except _Unsupported as reason:
            found.skip(node.op_type, str(reason))
    return found


def _shaped(path: Path, batch: int | None) -> Any:
    try:
        model = onnx.load(path, load_external_data=False)
    except OSError as error:
        raise InputError(str(path), error.strerror or "cannot be read") from None
    except Exception as error:  # protobuf's own
        raise InputError(str(path), f"is not an ONNX model: {error}") from None
    if not model.graph.node:
        raise InputError(str(path), "is not an ONNX model, or has no nodes")
    weights = {each.name for each in model.graph.initializer}
    for value in (each for each in model.graph.input if each.name not in weights):
        for first in value.type.tensor_type.shape.dim[:1]:
            first.dim_value = batch or first.dim_value or 1
    if batch:
        del model.graph.value_info[:]
        for value in model.graph.output:
            value.type.tensor_type.ClearField("shape")
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


@dataclass(frozen=True)
class _Graph:
    shapes: dict[str, list[int]]
    types: dict[str, int]
    constants: set[str]

    @staticmethod
    def of(graph: Any) -> _Graph:
        typed = {
            v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)
        }
        shapes = {name: [dim.dim_value for dim in each.shape.dim] for name, each in typed.items()}
        types = {name: each.elem_type for name, each in typed.items()}
        for each in graph.initializer:
            shapes[each.name], types[each.name] = list(each.dims), each.data_type
        constants = {each.name for each in graph.initializer}
        for node in graph.node:
            if node.op_type in _CONSTANT_MAKERS or (
                node.input and constants.issuperset(node.input)
            ):
                constants.update(node.output)
        return _Graph(shapes, types, constants)

    def shape(self, name: str) -> list[int]:
        if not (shape := self.shapes.get(name)) or not all(shape):
            raise _Unsupported("an input's shape is not known before the model runs")
        return shape

    def dtype(self, name: str) -> str:
        if self.types.get(name) not in _DTYPES:
            raise _Unsupported("its type is not float32, float16 or bfloat16")
        return _DTYPES[self.types[name]]


def _convolution(graph: _Graph, node: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    x, w = graph.shape(node.input[0]), graph.shape(node.input[1])
    if len(x) != 4:
        raise _Unsupported("is not two-dimensional")
    if attributes.get("group", 1) != 1:
        raise _Unsupported("is grouped or depthwise")
    stride, dilation = attributes.get("strides", [1, 1]), attributes.get("dilations", [1, 1])
    pads = attributes.get("pads", [0] * 4)
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        axes = zip(x[2:], w[2:], stride, dilation, strict=True)
        totals = [
            max(0, (cdiv(size, s) - 1) * s + (taps - 1) * d + 1 - size) for size, taps, s, d in axes
        ]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    if pads[:2] != pads[2:]:
        raise _Unsupported("pads its two sides differently")
    sizes = dict(zip(("batch", "in_channels", "height", "width"), x, strict=True))
    window = {"kernel": w[2:], "stride": stride, "padding": pads[:2], "dilation": dilation}
    return {
        "op": "conv2d",
        "layout": "nchw",
        **sizes,
        "out_channels": w[0],
        **window,
        "bias": _has_third(node),
    }


def _gemm(graph: _Graph, node: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    layout = "".join("t" if attributes.get(name) else "n" for name in ("transA", "transB"))
    a, b = (
        graph.shape(name)[:: -1 if t == "t" else 1]
        for name, t in zip(node.input, layout, strict=False)
    )
    if attributes.get("alpha", 1) != 1 or (_has_third(node) and attributes.get("beta", 1) != 1):
        raise _Unsupported("scales its result")
    if _has_third(node) and graph.shape(node.input[2]) not in ([b[1]], [1, b[1]]):
        raise _Unsupported("adds something other than one value for each column")
    return {
        **_product(1, a[0], b[1], a[1], layout, node.input[1] in graph.constants, _has_third(node))
    }


def _matmul(graph: _Graph, node: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    a, b = (graph.shape(name) for name in node.input)
    weighted = node.input[1] in graph.constants
    if len(b) == 1 or math.prod(b[:-2]) == 1:
        return _product(
            1, math.prod(a[:-1]), b[-1] if len(b) > 1 else 1, a[-1], "nn", weighted, False
        )
    if math.prod(a[:-2]) != math.prod(b[:-2]) or a[:-2][-1:] != b[:-2][-1:]:
        raise _Unsupported("broadcasts one operand over the other's batch")
    return _product(math.prod(a[:-2]), a[-2], b[-1], a[-1], "nn", weighted, False)


def _product(
    batch: int, m: int, n: int, k: int, layout: str, weighted: bool, bias: bool
) -> dict[str, Any]:
    few_rows = layout[0] == "n" and m <= (MAX_GEMV_ROWS if weighted else 1)
    sizes = {"batch": batch, "m": m, "n": n, "k": k, "layout": layout, "bias": bias}
    return {
        "op": "gemv" if few_rows else "batch_matmul",
        **sizes,
        "constants": ["b"] * weighted + ["bias"] * bias,
    }


def _has_third(node: Any) -> bool:
    return len(node.input) > 2 and bool(node.input[2])


_READERS: dict[str, Callable[[_Graph, Any, dict[str, Any]], dict[str, Any]]] = {
    "Conv": _convolution,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
