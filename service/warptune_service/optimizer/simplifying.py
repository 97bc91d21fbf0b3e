"""Removes the copies between replacements, so that images stay channels-last between layers.

Each replacement reads and gives values as the original graph had them. ONNX Runtime itself moves a
Transpose through elementwise operators and Concat. It cannot move one through a pooling.
"""

from __future__ import annotations

from typing import Any

from warptune_service.importers.onnx_model.loading import Model, attributes, graphs_in, operator
from warptune_service.optimizer.replacement import OUR_DOMAIN, Call, Names, Writer
from warptune_service.optimizer.rewriting import producers_of, rewritten

_TO_CHANNELS_FIRST = [0, 3, 1, 2]


def simplified(model: Model, names: Names) -> tuple[Model, list[Call]]:
    """Also gives the calls that it has added."""
    simplifier = _Simplifier(model, names)
    groups = [simplifier.visit(x) for graph in graphs_in(model.proto.graph) for x in graph.node]
    return rewritten(model, groups), simplifier.calls


class _Simplifier:
    def __init__(self, model: Model, names: Names) -> None:
        self._names, self._opset = names, model.opsets.get("", 1)
        self._producers = producers_of(x for g in graphs_in(model.proto.graph) for x in g.node)
        self.calls: list[Call] = []

    def visit(self, node: Any) -> list[Any]:
        """The nodes that take its place, if any."""
        rules = {
            "Concat": self._concat,
            "GlobalAveragePool": self._average,
            "MaxPool": self._max_pool,
            "Transpose": self._transpose,
        }
        write = Writer(self._names, node.output[0], self._opset)
        if rule := rules.get(operator(node)):
            rule(node, write)
        self._producers |= producers_of(write.nodes)
        return write.nodes

    def _transpose(self, node: Any, write: Writer) -> None:
        if (first := self._producer(node.input[0], "Transpose")) is None:
            return
        inner, outer = (attributes(each).get("perm", ()) for each in (first, node))
        if inner and [inner[axis] for axis in outer] == sorted(inner):
            write("Identity", first.input[0], result=node.output[0])

    def _concat(self, node: Any, write: Writer) -> None:
        """Packed attention puts together the q, k and v that a joined product has split."""
        if (split := self._producer(node.input[0], "Split")) is None:
            return
        is_same_axis = attributes(split).get("axis", 0) == attributes(node)["axis"]
        if is_same_axis and list(map(self._source, node.input)) == list(split.output):
            write("Identity", split.input[0], result=node.output[0])

    def _average(self, node: Any, write: Writer) -> None:
        if image := self._channels_last(node.input[0]):
            if self._opset < 18:
                mean = write("ReduceMean", image, axes=[1, 2])
            else:
                mean = write("ReduceMean", image, write.constant([1, 2]))
            write("Transpose", mean, result=node.output[0], perm=_TO_CHANNELS_FIRST)

    def _max_pool(self, node: Any, write: Writer) -> None:
        image, stated = self._channels_last(node.input[0]), attributes(node)
        is_plain = not stated.get("ceil_mode") and stated.get("auto_pad", b"NOTSET") == b"NOTSET"
        if not image or not is_plain or any(node.output[1:]):
            return
        pads = stated.get("pads", [0] * 4)
        window = stated["kernel_shape"], *(stated.get(x, [1, 1]) for x in ("strides", "dilations"))
        height, width = zip((0, 0), *window, pads[:2], pads[2:], strict=True)
        pool = write.ours("MaxPool", image)
        self.calls.append(Call(pool, [4], {"height": height, "width": width}))
        write("Transpose", pool.output[0], result=node.output[0], perm=_TO_CHANNELS_FIRST)

    def _channels_last(self, name: str) -> str | None:
        """The image that this value is the transpose of, if one of our nodes gave it."""
        transpose = self._producer(name, "Transpose")
        if transpose is None or attributes(transpose).get("perm") != _TO_CHANNELS_FIRST:
            return None
        maker = self._producers.get(self._source(transpose.input[0]))
        return transpose.input[0] if maker and maker.domain == OUR_DOMAIN else None

    def _producer(self, name: str, op: str) -> Any:
        node = self._producers.get(self._source(name))
        return node if node and operator(node) == op else None

    def _source(self, name: str) -> str:
        while name in self._producers and operator(self._producers[name]) == "Identity":
            name = self._producers[name].input[0]
        return name
