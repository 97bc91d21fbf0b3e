"""Reads the product in an ONNX node as a workload's fields, and counts a node's multiply-adds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from warptune.errors import InputError
from warptune.fusion.graph import Unsupported
from warptune.internal.integers import cdiv
from warptune_service.importers.onnx_model.contrib import as_multiplied
from warptune_service.importers.onnx_model.graph import ONE, Extent, Graph, Shape, volume
from warptune_service.importers.onnx_model.loading import attributes, input_at, operator

Fields = dict[str, Any]

_INT8_LEVEL = 4  # MatMulNBits's `accuracy_level`
_MATMULS = (
    "MatMul", "FusedMatMul", "MatMulNBits", "MatMulInteger", "QLinearMatMul",
    "DynamicQuantizeMatMul", "MatMulIntegerToFloat",
)  # fmt: skip
# With the position of their weights.
_CONVOLUTIONS = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}


def _convolution(graph: Graph, node: Any) -> Fields:
    x, w, stated = graph.shape(node.input[0]), _weight_shape(graph, node), attributes(node)
    if (rank := len(x) - 2) > 2:
        raise Unsupported("is three-dimensional")
    if any(each.low != each.high for each in x[1:]):
        raise Unsupported("only its batch may be a range; give its image one size")
    sides, taps = [each.high for each in x[2:]], [each.high for each in w[2:]]
    stride, dilation = stated.get("strides", [1] * rank), stated.get("dilations", [1] * rank)
    pads = stated.get("pads", [0] * 2 * rank)
    if (auto_pad := stated.get("auto_pad", b"NOTSET")) != b"NOTSET":
        pads = _automatic_pads(auto_pad, sides, taps, stride, dilation)
    if rank == 1:  # an image of one row
        sides, taps, stride, dilation = ([1, *each] for each in (sides, taps, stride, dilation))
        pads = [0, pads[0], 0, pads[1]]
    sizes = {"batch": x[0].size, "height": sides[0], "width": sides[1]}
    channels = {"in_channels": x[1].high, "out_channels": w[0].high}
    window = {"kernel": taps, "stride": stride, "padding": pads, "dilation": dilation}
    groups = stated.get("group", 1)
    return {"op": "conv2d", "layout": "nchw", **sizes, **channels, **window, "groups": groups}


def _automatic_pads(mode: bytes, *axes: Sequence[int]) -> list[int]:
    """The starts of the axes, then their ends. SAME_UPPER puts an odd one at the end."""
    totals = [
        0
        if mode == b"VALID"
        else max(0, (cdiv(side, stride) - 1) * stride + (taps - 1) * dilation + 1 - side)
        for side, taps, stride, dilation in zip(*axes, strict=True)
    ]
    less, more = [each // 2 for each in totals], [cdiv(each, 2) for each in totals]
    return more + less if mode == b"SAME_LOWER" else less + more


def _blocked_convolution(graph: Graph, node: Any) -> Fields:
    raise Unsupported(
        "ONNX Runtime has reordered its weights for one CPU; "
        "read the original model, or one that was saved with ORT_ENABLE_EXTENDED"
    )


def _matmul(graph: Graph, node: Any) -> Fields:
    """Also a Gemm or a FusedMatMul, which may transpose either operand."""
    stated = attributes(node)
    if stated.get("transBatchA") or stated.get("transBatchB"):
        raise Unsupported("moves the batch axis of an operand")
    layout = "".join("t" if stated.get(name) else "n" for name in ("transA", "transB"))
    a = as_multiplied(graph.shape(node.input[0]), stated, "A")
    b = as_multiplied(_weight_shape(graph, node), stated, "B")
    k, n = (b[0], ONE) if len(b) == 1 else b[-2:]
    _check_depth(graph, node, a[-1], k)
    batch = volume(b[:-2])
    if batch == ONE and (layout[0] == "n" or volume(a[:-2]) == ONE):
        return _product(ONE, volume(a[:-1]), n, k, layout)
    if volume(a[:-2]) != batch or volume(graph.shape(node.output[0])[:-2]) != batch:
        raise Unsupported("broadcasts one operand over the other's batch")
    return _product(batch, a[-2], n, k, layout)


def _matmul_nbits(graph: Graph, node: Any) -> Fields:
    """At accuracy level 4, ONNX Runtime rounds the activations exactly as warptune does."""
    stated, zero_points = attributes(node), input_at(node, 3)
    if (bits := stated.get("bits", 4)) not in (4, 8):
        raise Unsupported(f"its weights have {bits} bits, and warptune runs 4 and 8")
    if zero_points and graph.element_type(zero_points) != TensorProto.UINT8:
        raise Unsupported("its zero points are not integers")
    if stated.get("weight_prepacked"):
        raise Unsupported("ONNX Runtime has reordered its weights for one device")
    act_order = input_at(node, 4) is not None
    rounds = stated.get("accuracy_level") == _INT8_LEVEL and not act_order
    form = "int8" if bits == 8 else "mlc" if rounds and not zero_points else "gptq_v2"
    quant = {"format": form, "group_size": stated["block_size"], "act_order": act_order}
    quant["activations"] = "int8" if rounds else "none"
    n, k = (Extent(stated[name], stated[name]) for name in "NK")
    return _product(ONE, volume(graph.shape(node.input[0])[:-1]), n, k, "nt") | {"quant": quant}


def _dynamic_matmul(graph: Graph, node: Any) -> Fields:
    if len(graph.shape(node.input[1])) != 2 or not graph.is_constant(node.input[1]):
        raise Unsupported("its weights are not one constant matrix")
    quant = {"format": "int8", "group_size": -1, "activations": "int8"}
    return _matmul(graph, node) | {"layout": "nt", "quant": quant}


def _integer_matmul(graph: Graph, node: Any) -> Fields:
    """Those that `join_dynamic_products` has left."""
    raise Unsupported("its input comes as integers, and warptune's products take real numbers")


def why_arithmetic_differs(graph: Graph, node: Any) -> str | None:
    """How a quantized product computes, if warptune's kernels do otherwise."""
    name = operator(node).removeprefix("com.microsoft.")
    rounding = getattr(graph.producers.get(input_at(node, 0) or ""), "op_type", None)
    is_dynamic = name.startswith("MatMulInteger") and rounding == "DynamicQuantizeLinear"
    if is_dynamic or name == "DynamicQuantizeMatMul":
        return "rounds all of its input with one scale and a zero point"
    if name == "MatMulNBits" and attributes(node).get("bits") == 8 and input_at(node, 3):
        return "gives 8-bit weights zero points"
    return None


def _product(batch: Extent, m: Extent, n: Extent, k: Extent, layout: str) -> Fields:
    return {"batch": batch.size, "m": m.size, "n": n.size, "k": k.size, "layout": layout}


def _weight_shape(graph: Graph, node: Any) -> Shape:
    if getattr(graph.producers.get(node.input[1]), "op_type", None) == "DequantizeLinear":
        raise Unsupported("its weights are quantized in a form that warptune does not run")
    return graph.shape(node.input[1])


def _check_depth(graph: Graph, node: Any, columns: Extent, rows: Extent) -> None:
    """A branch that does not work at these sizes is meant for other calls."""
    if columns != rows:
        cause = f"{node.output[0]} would be {columns.size} columns times {rows.size} rows"
        if graph.branch(node):
            raise Unsupported("its branch does not work at these sizes")
        raise InputError("model", f"does not work at these sizes: {cause}")


READERS: dict[str, Callable[[Graph, Any], Fields]] = {
    "Conv": _convolution,
    "Gemm": _matmul,
    "MatMul": _matmul,
    "MatMulInteger": _integer_matmul,
    "com.microsoft.Attention": _matmul,  # its projection to q, k and v
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.FusedConv": _convolution,
    "com.microsoft.FusedGemm": _matmul,
    "com.microsoft.FusedMatMul": _matmul,
    "com.microsoft.MatMulIntegerToFloat": _integer_matmul,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    "com.microsoft.nchwc.Conv": _blocked_convolution,
}
"""Each gives the fields of the node's product alone, without its type, bias or scale."""


def multiply_adds(graph: Graph, node: Any) -> int | None:
    """At the largest sizes; None for an operator whose count is not known here."""

    def sizes(name: str) -> tuple[int, ...]:
        return tuple(each.high for each in graph.shape(name))

    name = operator(node).removeprefix("com.microsoft.")
    if name in (*_MATMULS, "Gemm", "FusedGemm"):
        depth = as_multiplied(sizes(node.input[0]), attributes(node), "A")[-1]
        return math.prod(sizes(node.output[0])) * depth
    if name == "ConvTranspose":
        return math.prod(sizes(node.input[0]) + sizes(node.input[1])[1:])
    if name in _CONVOLUTIONS:
        return math.prod(sizes(node.output[0]) + sizes(node.input[_CONVOLUTIONS[name]])[1:])
    return None
