"""Writes out, in simple operators, the compound ones whose work our kernels can share.

One whose parts are all left to ONNX Runtime is put back as it was.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto

from warptune_service.importers.onnx_model.axes import Axes
from warptune_service.importers.onnx_model.graph import Graph, UnknownShape
from warptune_service.importers.onnx_model.loading import (
    Model,
    attributes,
    graphs_in,
    input_at,
    operator,
)
from warptune_service.optimizer.attention import SWAP_HEADS
from warptune_service.optimizer.replacement import Names, Writer
from warptune_service.optimizer.rewriting import rewritten

_IMPLIED = ("scale", "q_num_heads", "kv_num_heads")  # attributes that switch on no feature
_MASKED_SCORE = -10000.0  # ONNX Runtime's default `mask_filter_value`


class Lowering:
    """`model` is the result."""

    def __init__(self, model: Model, axes: Axes, names: Names) -> None:
        self._graph = cache(lambda: Graph(model, axes))  # most models need no shapes here
        self._groups: list[tuple[Any, list[Any]]] = []  # an original, and its parts
        rules = {
            "Attention": self._standard_attention,
            "com.microsoft.Attention": self._projected_attention,
            "com.microsoft.MultiHeadAttention": self._multi_head_attention,
            "com.microsoft.SkipLayerNormalization": _skip_norm,
            "com.microsoft.SkipSimplifiedLayerNormalization": _skip_norm,
        }
        for node in (each for graph in graphs_in(model.proto.graph) for each in graph.node):
            write = Writer(names, node.output[0], model.opsets.get("", 1))
            with suppress(UnknownShape):
                if operator(node) in rules and rules[operator(node)](node, write):
                    self._groups.append((node, write.nodes))
        self.model = rewritten(model, (parts for _, parts in self._groups))

    def originals(self, replaced: Iterable[Any]) -> list[list[Any]]:
        """The nodes to put back, since no part of theirs is among those that were replaced."""
        gone = {each.name for each in replaced}
        return [[node] for node, parts in self._groups if gone.isdisjoint(x.name for x in parts)]

    def restored_nodes(self, nodes: Sequence[Any]) -> list[Any]:
        """Those nodes, and after them each original of which they have all parts."""
        present = {each.name for each in nodes}
        whole = (x for x, parts in self._groups if present.issuperset(each.name for each in parts))
        return [*nodes, *whole]

    def _standard_attention(self, node: Any, write: Writer) -> bool:
        """Its inputs are q, k and v by head, and a mask that is either added or boolean."""
        q, k = (self._graph().shape(each) for each in node.input[:2])
        stated, mask = attributes(node), input_at(node, 3)
        has_more = any(node.input[4:]) or any(node.output[1:])
        is_set = (value not in (0, -1) for name, value in stated.items() if name not in _IMPLIED)
        if has_more or any(is_set) or len(q) != 4 or q[1] != k[1]:
            return False
        if self._graph().dtype(node.input[0]) != "float32":
            return False
        if mask and self._graph().shape(mask)[-1:] != k[2:3]:  # the operator would pad it
            return False
        zero = write.constant(0, np.float32)
        keys = write("Transpose", node.input[1], perm=[0, 1, 3, 2])
        scale = write.constant(stated.get("scale", q[3].high ** -0.5), np.float32)
        scores = write("Mul", write("MatMul", node.input[0], keys), scale)
        if mask and self._graph().element_type(mask) == TensorProto.BOOL:
            mask = write("Where", mask, zero, write.constant(-np.inf, np.float32))
        weights = write("Softmax", _biased(write, scores, mask), axis=3)
        weights = write("Where", write("IsNaN", weights), zero, weights)
        write("MatMul", weights, node.input[2], result=node.output[0])
        return True

    def _projected_attention(self, node: Any, write: Writer) -> bool:
        """Its inputs are x, the joined weights and bias, and a mask of the keys."""
        weights = self._graph().shape(node.input[1])
        widths = attributes(node).get("qkv_hidden_sizes")
        if len(set(widths or ())) > 1 or not self._is_plain(node, mask_at=3):
            return False
        joined = _biased(write, write("MatMul", *node.input[:2]), input_at(node, 2))
        parts = [write.names.after(joined, each) for each in "qkv"]
        write.split(joined, [weights[1].high // 3] * 3, parts)
        _attend(node, parts, input_at(node, 3), weights[1].high // 3, write)
        return True

    def _multi_head_attention(self, node: Any, write: Writer) -> bool:
        """Its inputs are q, k and v, their joined bias, and a mask of the keys."""
        shapes = [self._graph().shape(each) for each in node.input[:3] if each]
        is_alike = list(map(len, shapes)) == [3] * 3 and len({each[2] for each in shapes}) == 1
        if not is_alike or not self._is_plain(node, mask_at=4):
            return False
        parts, width = list(node.input[:3]), shapes[0][2].high
        if bias := input_at(node, 3):
            biases = [write.names.after(bias, each) for each in "qkv"]
            write.split(bias, [width] * 3, biases)
            parts = [write("Add", *pair) for pair in zip(parts, biases, strict=True)]
        _attend(node, parts, input_at(node, 4), width, write)
        return True

    def _is_plain(self, node: Any, mask_at: int) -> bool:
        """Whether it has no cache, and no mask but one of [batch, keys]."""
        stated, mask = attributes(node), input_at(node, mask_at)
        has_more = any(node.input[mask_at + 1 :]) or any(node.output[1:])
        if self._graph().dtype(node.input[0]) != "float32":
            return False
        if has_more or stated.get("unidirectional") or stated.get("do_rotary"):
            return False
        return mask is None or len(self._graph().shape(mask)) == 2


def _attend(node: Any, qkv: list[str], mask: str | None, width: int, write: Writer) -> None:
    stated = attributes(node)
    head_dim = width // stated["num_heads"]
    by_head = write.constant([0, 0, stated["num_heads"], head_dim])
    q, k, v = (
        write("Transpose", write("Reshape", each, by_head), perm=perm)
        for each, perm in zip(qkv, (SWAP_HEADS, [0, 2, 3, 1], SWAP_HEADS), strict=True)
    )
    scale = write.constant(stated.get("scale") or head_dim**-0.5, np.float32)
    scores = write("Mul", write("MatMul", q, k), scale)
    if mask:
        keys = write("Reshape", mask, write.constant([0, 1, 1, -1]))
        is_seen = write(
            "Greater", write("Cast", keys, to=TensorProto.FLOAT), write.constant(0, np.float32)
        )
        hidden = write.constant(stated.get("mask_filter_value", _MASKED_SCORE), np.float32)
        scores = write(
            "Add", scores, write("Where", is_seen, write.constant(0, np.float32), hidden)
        )
    heads = write("MatMul", write("Softmax", scores, axis=3), v)
    rows = write("Transpose", heads, perm=SWAP_HEADS)
    write("Reshape", rows, write.constant([0, 0, width]), result=node.output[0])


def _skip_norm(node: Any, write: Writer) -> bool:
    """Its inputs are x, the residual, the gain, an offset unless it is simplified, and a bias."""
    if any(node.output[1:3]):
        return False
    bias_at = 3 if "Simplified" in node.op_type else 4
    x = _biased(write, node.input[0], input_at(node, bias_at))
    total = write("Add", x, node.input[1], result=node.output[3] if any(node.output[3:]) else None)
    epsilon = attributes(node).get("epsilon", 1e-12)
    norm = node.op_type.removeprefix("Skip")
    write(norm, total, *node.input[2:bias_at], result=node.output[0], axis=-1, epsilon=epsilon)
    return True


def _biased(write: Writer, x: str, bias: str | None) -> str:
    return write("Add", x, bias) if bias else x
