"""Finds attention that is written out in standard operators, and replaces it.

It is `MatMul(Softmax(scale * MatMul(q, k) + mask), v)`. Exporters reach q, k and v through various
reshapes and transposes, so those are followed back to values that a kernel can read in place.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from warptune.errors import InputError
from warptune.fusion.formulas import is_moderate
from warptune.fusion.graph import Unsupported
from warptune.operators.attention import Attention
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.loading import attributes, operator, values_read
from warptune_service.optimizer.replacement import Call, Names, Replacement, Writer
from warptune_service.optimizer.weights import constant

_Size = tuple[int, ...]  # an axis's size at each of the model's sizes that were tried
SWAP_HEADS = [0, 2, 1, 3]  # between bhld and blhd
_FLOAT32_ROUNDING = 3e-7
DIMENSIONS = ("batch", "q_length", "kv_length")


class _Operand(NamedTuple):
    """A value that holds q, k or v in that layout, but for a factor. `nodes` lead from it."""

    name: str
    layout: str
    factor: float
    nodes: list[Any]


def parameters_of(workload: Attention) -> dict[str, Any]:
    """The fields of the library's `wt_attention`."""
    has_mask = workload.mask != "none"
    return {
        "heads": workload.heads,
        "kv_heads": workload.key_heads,
        "head_dim": workload.head_dim,
        "window": workload.window or 0,
        "scale": workload.score_scale,
        "is_causal": workload.causal,
        "is_packed": workload.layout == "packed",
        "q_is_bhld": workload.layout == "bhld",
        "kv_is_bhld": workload.key_layout == "bhld",
        "mask_has_batch": has_mask and "b" in workload.mask_axes,
        "mask_has_heads": has_mask and "h" in workload.mask_axes,
        "mask_has_queries": has_mask and "q" in workload.mask_axes,
    }


class WrittenAttention:
    """`packed` lists each q, k and v that a replacement reads side by side."""

    def __init__(self, graph: Graph, names: Names) -> None:
        self._graph, self._names = graph, names
        self._readers = defaultdict(list)
        for node in graph.nodes:
            for name in set(values_read(node)):
                self._readers[name].append(node)
        self.replacements: list[Replacement] = []
        self.packed: list[list[str]] = []
        for softmax in (each for each in graph.nodes if operator(each) == "Softmax"):
            with suppress(Unsupported, InputError):
                self.replacements.append(self._replacement(softmax))

    def _replacement(self, softmax: Any) -> Replacement:
        graph, scores = self._graph, softmax.input[0]
        axis = attributes(softmax).get("axis", -1 if graph.model.opsets[""] >= 13 else 1)
        _require(graph.dtype(scores) == "float32" and len(graph.sizes(scores)) == 4)
        _require(axis in (-1, 3))
        before, factor, mask = self._scores(scores)
        if mask and graph.is_constant(mask) and not constant(graph, mask).any():
            mask = None  # an exporter writes zeros for a model that has no mask
        after = self._weighted_sum(softmax.output[0])
        batch, heads, queries, keys = graph.sizes(scores)
        head_dim = graph.sizes(before[0].input[0])[-1]
        of_q = {"b": batch, "h": heads, "l": queries, "d": head_dim}
        q = self._operand(before[0].input[0], "bhld", of_q)
        k = self._operand(before[0].input[1], "bhdl", of_q | {"l": keys})
        v = self._operand(after[-1].input[1], "bhld", of_q | {"l": keys})
        _require(k.layout == v.layout and v.factor == 1)
        replaced = [*q.nodes, *k.nodes, *v.nodes, *before, softmax, *after]
        _require(len({graph.branch(each) for each in replaced}) == 1)

        fields = self._fields(scores, _fixed(head_dim), factor * q.factor * k.factor, mask)
        call, nodes = self._call(fields, [q, k, v], scores, mask, after[-1].output[0])
        return Replacement(call, nodes, replaced, [after[-1].output[0]])

    def _fields(self, scores: str, head_dim: int, scale: float, mask: str | None) -> dict[str, Any]:
        """Those of the workload, but for its layouts and its keys."""
        batch, _, queries, _ = self._graph.shape(scores)
        # An exporter may round the root of the default scale, and apply that twice.
        is_default = math.isclose(scale, head_dim**-0.5, rel_tol=_FLOAT32_ROUNDING)
        return {
            "batch": batch.size,
            "heads": _fixed(self._graph.sizes(scores)[1]),
            "q_length": queries.size,
            "head_dim": head_dim,
            "scale": None if is_default else scale,
            "dtype": "float32",
            **self._mask_fields(mask, scores),
        }

    def _call(
        self,
        fields: dict[str, Any],
        qkv: list[_Operand],
        scores: str,
        mask: str | None,
        result: str,
    ) -> tuple[Call, list[Any]]:
        """Our call, and all of the nodes that give `result`."""
        (q, k, _), inputs = qkv, [each.name for each in qkv]
        batch, _, queries, keys = self._graph.sizes(scores)
        write = Writer(self._names, result, self._graph.model.opsets[""])
        if queries == keys and self._are_projections(qkv, (batch, queries)):
            workload = Attention.model_validate(fields | {"layout": "packed"})
            self.packed.append(inputs)
            inputs = [write("Concat", *inputs, axis=self._joined_axis(q.name)), "", ""]
        else:
            layouts = {"layout": q.layout, "kv_layout": k.layout}
            length = {"kv_length": self._graph.shape(scores)[3].size}
            workload = Attention.model_validate(fields | layouts | length)
        ours = write.ours("Attention", *inputs, mask or "")
        if q.layout == "bhld":
            write("Identity", ours.output[0], result=result)
        else:
            write("Transpose", ours.output[0], result=result, perm=SWAP_HEADS)
        dimensions = DIMENSIONS if workload.kv_length else DIMENSIONS[:2]
        parameters = {"attention": parameters_of(workload)}
        return Call(ours, [4], parameters, workload, dimensions), write.nodes

    def _scores(self, name: str) -> tuple[list[Any], float, str | None]:
        """The nodes from the first MatMul on, their factor, and the mask that they add."""
        node = self._graph.producers.get(name)
        if node is None or operator(node) != "Add":
            return (*self._scaled_product(name), None)
        with suppress(Unsupported):
            nodes, factor = self._scaled_product(node.input[0])
            return [*nodes, node], factor, node.input[1]
        nodes, factor = self._scaled_product(node.input[1])
        return [*nodes, node], factor, node.input[0]

    def _scaled_product(self, name: str) -> tuple[list[Any], float]:
        nodes, factor = list[Any](), 1.0
        while scaling := self._scaling(name):
            nodes.insert(0, self._graph.producers[name])
            name, factor = scaling[0], factor * scaling[1]
        product = self._graph.producers.get(name)
        _require(product is not None and operator(product) == "MatMul")
        return [product, *nodes], factor

    def _scaling(self, name: str) -> tuple[str, float] | None:
        """The value that this one is a multiple or a copy of, and the factor."""
        graph, node = self._graph, self._graph.producers.get(name)
        if node is None:
            return None
        op = operator(node)
        if op in ("Identity", "Cast") and graph.dtype(node.input[0]) == graph.dtype(name):
            return node.input[0], 1.0
        orders = {"Mul": [(0, 1), (1, 0)], "Div": [(0, 1)]}.get(op, [])
        for x, number in ((node.input[i], graph.scalar(node.input[j])) for i, j in orders):
            if number and is_moderate(number) and graph.sizes(x) == graph.sizes(name):
                return x, number if op == "Mul" else 1 / number
        return None

    def _weighted_sum(self, weights: str) -> list[Any]:
        """The nodes from the Softmax to the second MatMul."""
        for node in self._readers[weights]:
            if operator(node) == "MatMul" and node.input[0] == weights:
                return [node]
            if self._scaling(node.output[0]) == (weights, 1):
                return [node, *self._weighted_sum(node.output[0])]
            # PyTorch gives zeros for a query that sees no key, as our kernels do.
            if operator(node) == "Where" and self._graph.scalar(node.input[1]) == 0:
                test = self._graph.producers.get(node.input[0])
                if test and operator(test) == "IsNaN" and test.input[0] == weights:
                    return [test, node, *self._weighted_sum(node.output[0])]
        raise Unsupported

    def _operand(self, name: str, axes: str, sizes: dict[str, _Size]) -> _Operand:
        """The earliest value, on the way to `name`, that a kernel can read."""
        _require(self._graph.sizes(name) == tuple(sizes[each] for each in axes))
        real = {axis: size for axis, size in sizes.items() if set(size) != {1}}
        readable = [
            _Operand(value, layout, factor, nodes)
            for value, order, factor, nodes in self._earlier(name, axes, real)
            for layout in ("bhld", "blhd")
            if order == "".join(filter(real.__contains__, layout))
            and self._graph.sizes(value)[0] == sizes["b"]
        ]
        _require(bool(readable))
        return readable[-1]

    def _earlier(
        self, name: str, axes: str, sizes: dict[str, _Size]
    ) -> Iterator[tuple[str, str, float, list[Any]]]:
        """Each value that `name` is a rearrangement of, with the order of its axes in memory."""
        groups: list[str] | None = [axis if axis in sizes else "" for axis in axes]
        factor, nodes = 1.0, list[Any]()
        while groups is not None:
            yield name, "".join(groups), factor, nodes
            if (node := self._graph.producers.get(name)) is None:
                return
            if scaling := self._scaling(name):
                factor *= scaling[1]
            elif operator(node) == "Transpose" and "perm" in attributes(node):
                groups = [x for _, x in sorted(zip(attributes(node)["perm"], groups, strict=True))]
            elif operator(node) == "Reshape":
                groups = _grouped("".join(groups), sizes, self._graph.sizes(node.input[0]))
            else:
                return
            name, nodes = scaling[0] if scaling else node.input[0], [node, *nodes]

    def _are_projections(self, operands: list[_Operand], rows: tuple[_Size, _Size]) -> bool:
        """Whether each is [batch, length, heads * head_dim], as the parts of one product are."""
        return len({each.name for each in operands}) == len(operands) and all(
            each.layout == "blhd" and self._graph.sizes(each.name)[:-1] == rows for each in operands
        )

    def _joined_axis(self, name: str) -> int:
        """The last axis, spelled as in the Split that gave this value, so that the two cancel."""
        node = self._graph.producers.get(name)
        return 2 if node and operator(node) == "Split" and attributes(node).get("axis") == 2 else -1

    def _mask_fields(self, mask: str | None, scores: str) -> dict[str, Any]:
        if mask is None:
            return {}
        own, full = self._graph.sizes(mask), self._graph.sizes(scores)
        _require(bool(own) and own[-1] == full[-1])
        axes = zip("qhb", reversed(own[:-1]), strict=False)
        present = [axis for axis, size in axes if set(size) != {1}]
        return {"mask": "additive", "mask_axes": "".join(reversed(present)) + "k"}


def _grouped(order: str, sizes: dict[str, _Size], shape: tuple[_Size, ...]) -> list[str] | None:
    """Shares the axes in `order` among those of `shape`, if no axis needs to be cut for that."""
    groups = []
    for extent in shape:
        volumes = (
            tuple(
                map(
                    math.prod,
                    zip([1] * len(extent), *map(sizes.__getitem__, order[:count]), strict=True),
                )
            )
            for count in range(len(order) + 1)
        )
        count = next((i for i, volume in enumerate(volumes) if volume == extent), None)
        if count is None:
            return None
        groups.append(order[:count])
        order = order[count:]
    return None if order else groups


def _fixed(size: _Size) -> int:
    _require(len(set(size)) == 1)
    return size[0]


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported
