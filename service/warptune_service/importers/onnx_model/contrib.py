"""The shapes that ONNX Runtime's own operators give, which ONNX's inference does not know.

A session that saves its optimised model writes these operators, and so do its model builders.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from warptune_service.importers.onnx_model.loading import attributes, domain_of, operator

Shape = tuple[int, ...]
Rule = Callable[..., list[Shape | None]]  # of the attributes, and then the inputs' shapes
Size = TypeVar("Size")

_STANDARD = {"com.microsoft.FusedConv": "Conv", "com.microsoft.FusedGemm": "Gemm"}
_TYPED_BY_THIRD_INPUT = ("EmbedLayerNormalization", "MatMulIntegerToFloat")


def standard_node(node: Any) -> Any:
    """A standard node whose result has the same shape, or else the node itself."""
    if operator(node) not in _STANDARD:
        return node
    kept = {k: v for k, v in attributes(node).items() if not k.startswith("activation")}
    return helper.make_node(_STANDARD[operator(node)], node.input[:3], node.output, **kept)


def results(node: Any, shapes: Sequence[Shape | None]) -> list[Shape | None] | None:
    """The shapes of its first results, if it has a rule and the shapes that the rule needs.

    An input whose shape is not known has None, and one that is left out has ().
    """
    if (rule := _RULES.get(operator(node))) and shapes and shapes[0] is not None:
        with suppress(TypeError, ValueError):  # another shape is None, or they do not fit
            return rule(attributes(node), *shapes)
    return None


def is_known(node: Any) -> bool:
    """Whether it is a standard operator, or one of those in this module."""
    return not domain_of(node) or operator(node) in _STANDARD or operator(node) in _RULES


def typed_input(node: Any) -> int:
    """The position of an input that has the result's element type."""
    return 2 if node.op_type in _TYPED_BY_THIRD_INPUT else 0


def as_multiplied(shape: tuple[Size, ...], stated: dict[str, Any], name: str) -> tuple[Size, ...]:
    """The shape of a FusedMatMul's operand A or B, once its attributes have transposed it."""
    if stated.get(f"transBatch{name}"):
        shape = (*shape[1:-1], shape[0], shape[-1])
    if stated.get(f"trans{name}") and len(shape) > 1:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return shape


def _same(stated: Any, x: Shape, *_: Any) -> list[Shape | None]:
    return [x]


def _skip_norm(stated: Any, x: Shape, *_: Any) -> list[Shape | None]:
    return [x, None, None, x]


def _embeddings(
    stated: Any, ids: Shape, segments: Any, words: Shape, *_: Any
) -> list[Shape | None]:
    return [(*ids, words[1]), None, (*ids, words[1])]


def _matmul(stated: Any, a: Shape, b: Shape, *_: Any) -> list[Shape | None]:
    a, b = as_multiplied(a, stated, "A"), as_multiplied(b, stated, "B")
    columns = b[-1:] if len(b) > 1 else ()
    return [(*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns)]


def _matmul_nbits(stated: Any, a: Shape, *_: Any) -> list[Shape | None]:
    return [(*a[:-1], stated["N"])]


def _attention(stated: Any, x: Shape, weights: Shape, *_: Any) -> list[Shape | None]:
    """It projects its input to q, k and v itself."""
    return [(*x[:-1], stated.get("qkv_hidden_sizes", [weights[1] // 3])[-1])]


def _multi_head(stated: Any, q: Shape, k: Any = (), v: Any = (), *_: Any) -> list[Shape | None]:
    if len(q) == 5:  # q, k and v are packed
        return [(*q[:2], q[2] * q[4])]
    width = (v[2] if len(v) == 3 else v[1] * v[3]) if len(v) else q[2]
    return [(*q[:2], width)]


def _group_query(stated: Any, q: Shape, k: Any = (), *_: Any) -> list[Shape | None]:
    heads, shared = stated["num_heads"], stated["kv_num_heads"]
    return [q if len(k) else (*q[:2], q[2] // (heads + 2 * shared) * heads)]  # or k and v are in q


def _for(rule: Rule, *names: str) -> dict[str, Rule]:
    return {f"com.microsoft.{name}": rule for name in names}


_RULES: dict[str, Rule] = {
    # ONNX Runtime files these two under the standard domain, in any version.
    "LayerNormalization": _same,
    "SimplifiedLayerNormalization": _same,
    **_for(_same, "BiasGelu", "FastGelu", "Gelu", "QuickGelu"),
    **_for(_same, "BiasSoftmax", "GroupNorm", "RotaryEmbedding"),
    **_for(_skip_norm, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    **_for(_embeddings, "EmbedLayerNormalization"),
    **_for(_matmul, "DynamicQuantizeMatMul", "FusedMatMul", "MatMulIntegerToFloat"),
    **_for(_matmul_nbits, "MatMulNBits"),
    **_for(_attention, "Attention", "QAttention"),
    **_for(_multi_head, "MultiHeadAttention"),
    **_for(_group_query, "GroupQueryAttention"),
}
