"""Reads one Conv, Gemm, MatMul or MatMulNBits node as a workload's fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from warptune.errors import InputError
from warptune.internal.integers import cdiv
from warptune.operators.gemv import MAX_GEMV_ROWS
from warptune_service.importers.extraction import Unsupported
from warptune_service.importers.onnx_model.graph import ONE, Extent, Graph, volume
from warptune_service.importers.onnx_model.loading import attributes, input_at

Fields = dict[str, Any]

_UINT8 = 2
# Quantized products that have no workload; the convolutions with the position of their weights.
_INTEGER_MATMULS = ("MatMulInteger", "QLinearMatMul")
_INTEGER_CONVOLUTIONS = {"ConvInteger": 1, "QLinearConv": 3}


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
    channels = {
        "in_channels": x[1].high,
        "out_channels": w[0].high,
        "groups": stated.get("group", 1),
    }
    window = {"kernel": taps, "stride": stride, "padding": pads, "dilation": dilation}
    bias = input_at(node, 2) is not None
    return {"op": "conv2d", "layout": "nchw", **sizes, **channels, **window, "bias": bias}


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


def _gemm(graph: Graph, node: Any) -> Fields:
    stated = attributes(node)
    layout = "".join("t" if stated.get(name) else "n" for name in ("transA", "transB"))
    m, k = graph.shape(node.input[0])[:: -1 if layout[0] == "t" else 1]
    rows, n = _weight_shape(graph, node)[:: -1 if layout[1] == "t" else 1]
    _check_depth(node, k, rows)
    fields = _product(ONE, m, n, k, layout, graph.is_constant(node.input[1]))
    fields["alpha"] = stated.get("alpha", 1)
    added, beta = input_at(node, 2), stated.get("beta", 1)
    if added is None or beta == 0:
        return fields
    if beta != 1 and not graph.is_constant(added):
        raise Unsupported("scales what it adds, which is not a constant")
    if (shape := graph.shape(added)) in ((n,), (ONE, n)) or volume(shape) == ONE:
        return fields | {"bias": True}
    if shape == (m, n):
        return fields | {"residual": "before_activation"}
    raise Unsupported("adds one value for each row")


def _matmul(graph: Graph, node: Any) -> Fields:
    a, b = graph.shape(node.input[0]), _weight_shape(graph, node)
    has_weights = graph.is_constant(node.input[1])
    rows, n = (b[0], ONE) if len(b) == 1 else b[-2:]
    _check_depth(node, a[-1], rows)
    if volume(b[:-2]) == ONE:
        return _product(ONE, volume(a[:-1]), n, rows, "nn", has_weights)
    if volume(a[:-2]) != volume(b[:-2]) or volume(a[:-2]) != volume(
        graph.shape(node.output[0])[:-2]
    ):
        raise Unsupported("broadcasts one operand over the other's batch")
    return _product(volume(a[:-2]), a[-2], n, rows, "nn", has_weights)


def _matmul_nbits(graph: Graph, node: Any) -> Fields:
    """Its codes and zero points, 8 unless stated, are those of gptq_v2 in another order."""
    stated, zero_points = attributes(node), input_at(node, 3)
    if (bits := stated.get("bits", 4)) != 4:
        raise Unsupported(f"its weights have {bits} bits, and warptune runs 4")
    if zero_points and graph.element_type(zero_points) != _UINT8:
        raise Unsupported("its zero points are not integers")
    n, k = (Extent(stated[name], stated[name]) for name in "NK")
    fields = _product(ONE, volume(graph.shape(node.input[0])[:-1]), n, k, "nt", has_weights=True)
    act_order = input_at(node, 4) is not None
    quant = {"format": "gptq_v2", "group_size": stated["block_size"], "act_order": act_order}
    return fields | {"quant": quant, "bias": input_at(node, 5) is not None}


def _product(
    batch: Extent, m: Extent, n: Extent, k: Extent, layout: str, has_weights: bool
) -> Fields:
    few_rows = layout[0] == "n" and m.high <= (MAX_GEMV_ROWS if has_weights else 1)
    sizes = {"batch": batch.size, "m": m.size, "n": n.size, "k": k.size}
    op = "gemv" if few_rows and batch.low == batch.high else "batch_matmul"
    return {"op": op, **sizes, "layout": layout, "bias": False}


def _weight_shape(graph: Graph, node: Any) -> tuple[Extent, ...]:
    if getattr(graph.producers.get(node.input[1]), "op_type", None) == "DequantizeLinear":
        raise Unsupported("its weights are quantized in a form that warptune does not run")
    return graph.shape(node.input[1])


def _check_depth(node: Any, columns: Extent, rows: Extent) -> None:
    if columns != rows:
        cause = f"{node.output[0]} would be {columns.size} columns times {rows.size} rows"
        raise InputError("model", f"does not work at these sizes: {cause}")


READERS: dict[str, Callable[[Graph, Any], Fields]] = {
    "Conv": _convolution,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulNBits": _matmul_nbits,
}


def multiply_adds(graph: Graph, node: Any) -> int | None:
    """At the largest sizes; None for an operator whose count is not known here."""

    def sizes(name: str) -> list[int]:
        return [each.high for each in graph.shape(name)]

    if node.op_type in ("MatMul", "MatMulNBits", *_INTEGER_MATMULS):
        return math.prod(sizes(node.output[0])) * sizes(node.input[0])[-1]
    if node.op_type == "Gemm":
        return math.prod(sizes(node.input[0])) * sizes(node.output[0])[1]
    if node.op_type == "ConvTranspose":
        return math.prod(sizes(node.input[0]) + sizes(node.input[1])[1:])
    if node.op_type in ("Conv", *_INTEGER_CONVOLUTIONS):
        weights = node.input[_INTEGER_CONVOLUTIONS.get(node.op_type, 1)]
        return math.prod(sizes(node.output[0]) + sizes(weights)[1:])
    return None
