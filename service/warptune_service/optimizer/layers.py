"""Replaces the fuser's layers: products and convolutions, with what was fused into them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from warptune.errors import InputError
from warptune.fusion.graph import Node, Unsupported
from warptune.fusion.layers import Branch, Layer
from warptune.operators.conv2d import Conv2d
from warptune.operators.product import ProductWorkload
from warptune.quantization.quantizing import Precision, quantized_workload
from warptune.workloads import Workload, parse_workload
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.layers import find_layers
from warptune_service.importers.onnx_model.loading import attributes
from warptune_service.optimizer.replacement import Call, Names, Replacement, Writer, fixed_sizes
from warptune_service.optimizer.rewriting import needed_nodes
from warptune_service.optimizer.weights import Weights

_ROUNDING_TOLERANCE = 0.03  # two ways to round the same activations differ by this at most
_QUANTIZING_TOLERANCES = {8: 0.1, 4: 0.4}  # by bits; far more than is lost, far less than a fault


class Layers:
    """`left` lists the products that cannot be replaced, each with the reason.

    `packed` lists values that attention reads side by side, so that their products are joined in
    that order. `precision` is what float32 products are rounded to.
    """

    def __init__(
        self, graph: Graph, names: Names, packed: Sequence[list[str]], precision: Precision | None
    ) -> None:
        self._graph, self._names, self._packed = graph, names, packed
        self._precision = precision
        self._fused = find_layers(graph, may_round=precision is not None)
        self.replacements: list[Replacement] = []
        self.left: list[tuple[Any, str]] = [
            (node, self._fused.reasons[id(node)])
            for node in graph.nodes
            if id(node) in self._fused.reasons
        ]
        for layer, workload in self._fused.workloads.items():
            try:
                self.replacements.append(self._replacement(layer, workload))
            except (Unsupported, InputError) as reason:
                self.left += [(each.product.source, str(reason)) for each in layer.branches]

    def _replacement(self, layer: Layer, workload: Workload) -> Replacement:
        weights = Weights(self._graph, self._fused.names, layer)
        self._check_operands(layer, workload, weights)
        replaced = self._replaced(layer)
        for order in self._packed:
            if Counter(order) == Counter(self._fused.names.get(x.result) for x in layer.branches):
                layer.branches.sort(key=lambda each: order.index(self._name(each.result)))
        giving = layer.branches[:1] if layer.is_gated else layer.branches
        results = [self._name(each.result) for each in giving]
        write = Writer(self._names, results[0], self._graph.model.opsets.get("", 1))
        if isinstance(workload, Conv2d):
            call = self._convolution(layer, workload, weights, write)
            return Replacement(call, write.nodes, replaced, results)
        assert isinstance(workload, ProductWorkload)
        call = self._product(layer, workload, weights, write)
        self._give_results(giving, call.node, workload.terms, write)
        found = Replacement(call, write.nodes, replaced, results)
        quant = getattr(call.workload, "quant", None)
        if quant and self._precision:
            found.tolerance = _QUANTIZING_TOLERANCES[quant.bits]
        elif quant and quant.rounds_activations:
            found.tolerance = _ROUNDING_TOLERANCE
        return found

    def _check_operands(self, layer: Layer, workload: Workload, weights: Weights) -> None:
        if workload.dtype != "float32":
            raise Unsupported(f"it is {workload.dtype}, and only float32 layers are replaced")
        last = 4 if getattr(workload, "quant", None) else 1  # scales and zero points come after
        for branch in layer.branches:
            stored = filter(None, branch.product.source.input[1 : last + 1])
            operands = (each for _, operands in branch.steps for each in operands)
            if not all([*map(self._graph.is_constant, stored), *map(weights.can_fold, operands)]):
                raise Unsupported("its weights are not constants")

    def _replaced(self, layer: Layer) -> list[Any]:
        covered = [node for each in layer.branches for node in (each.product, *each.nodes)]
        nodes = list({id(each.source): each.source for each in covered}.values())
        if not all(set(covered).issuperset(self._fused.parts[id(each)]) for each in nodes):
            raise Unsupported("a kernel would do only a part of one node's work")
        if len({self._graph.branch(each) for each in nodes}) > 1:
            raise Unsupported("what follows it is inside a branch of an If")
        shapes = [name for x in covered if x.op == "reshape" for name in x.source.input[1:]]
        if set(map(id, nodes)) & set(map(id, needed_nodes(self._graph.producers, shapes))):
            raise Unsupported("the shape of one of its results is read from another")
        return nodes

    def _convolution(self, layer: Layer, stored: Conv2d, weights: Weights, write: Writer) -> Call:
        node = layer.first.product.source
        fields = {"layout": "nhwc", "pack_once": bool(stored.dynamic)}
        workload = parse_workload(stored.to_json() | fields)
        rank = len(self._graph.shape(node.output[0]))
        pads = stored.pads[:2], stored.pads[2:]
        window = stored.kernel, stored.stride, stored.dilation, *pads
        height, width = zip((stored.height, stored.width), *window, strict=True)
        if None in fixed_sizes(self._graph.sizes(node.input[0]))[2:]:
            _check_other_sizes(node, height, width)
        spatial = list(range(2, rank))
        inputs = (
            write("Transpose", x, perm=[0, *spatial, 1]) for x in self._inputs(layer, node.input[0])
        )
        ours = write.ours("Convolution", *inputs)
        back = [0, spatial[-1], *(axis - 1 for axis in spatial)]
        write("Transpose", ours.output[0], result=self._name(layer.first.result), perm=back)
        parameters = _parameters(layer, stored.in_channels, stored.out_channels)
        parameters |= {"height": height, "width": width}
        fold = partial(weights.of_convolution, stored)
        return Call(ours, [rank], parameters, workload, ("batch",), fold)

    def _product(
        self, layer: Layer, stored: ProductWorkload, weights: Weights, write: Writer
    ) -> Call:
        node = layer.first.product.source
        is_matrix = stored.quant or len(self._graph.shape(node.input[1])) == 2
        if stored.layout[0] == "t" or not is_matrix:
            raise Unsupported("it is not a product of rows and one matrix")
        workload = parse_workload(stored.to_json() | {"pack_once": True})
        if self._precision:
            workload = quantized_workload(workload, self._precision)
        assert isinstance(workload, ProductWorkload)
        _, _, n, k = workload.largest
        ours = write.ours("Product", *self._inputs(layer, self._rows(layer.first, k, write)))
        rank = len(self._graph.shape(self._name(layer.first.result)))
        fold = partial(weights.of_product, workload, stored)
        return Call(ours, [rank], _parameters(layer, k, n), workload, ("m",), fold)

    def _rows(self, branch: Branch, k: int, write: Writer) -> str:
        """The product's input, with the reshapes that were fused after the product."""
        x: str = branch.product.source.input[0]
        for node in (each.source for each in branch.nodes if each.op == "reshape"):
            others = node.input[1:]
            if node.op_type == "Reshape":
                leading = write.constant(range(len(self._graph.shape(node.output[0])) - 1))
                kept = write("Gather", node.input[1], leading)
                others = [write("Concat", kept, write.constant([k]), axis=0)]
            x = write(node.op_type, x, *others, **attributes(node))
        return x

    def _give_results(self, branches: list[Branch], ours: Any, k: int, write: Writer) -> None:
        """Splits a joined product. A branch may have its rows in another shape than the first."""
        results = [self._name(each.result) for each in branches]
        parts = list(ours.output)
        if len(branches) > 1:
            parts = [self._names.after(each, "part") for each in results]
            write.split(ours.output[0], [self._graph.shape(x)[-1].high for x in results], parts)
        for branch, part, result in zip(branches, parts, results, strict=True):
            rows = ours.input[0] if branch is branches[0] else self._rows(branch, k, write)
            if rows == ours.input[0]:
                write("Identity", part, result=result)
                continue
            *leading, width = self._graph.shape(result)
            kept = write("Gather", write("Shape", rows), write.constant(range(len(leading))))
            shape = write("Concat", kept, write.constant([width.high]), axis=0)
            write("Reshape", part, shape, result=result)

    def _inputs(self, layer: Layer, x: str) -> list[str]:
        return [x, self._name(layer.residual)] if layer.residual else [x]

    def _name(self, node: Node) -> str:
        if node not in self._fused.names:
            raise Unsupported("it needs a value from inside another node")
        return self._fused.names[node]


def _parameters(layer: Layer, in_channels: int, out_channels: int) -> dict[str, Any]:
    channels = {"in_channels": in_channels, "out_channels": out_channels}
    return channels | {"has_residual": layer.residual is not None}


def _check_other_sizes(node: Any, *axes: tuple[int, ...]) -> None:
    """The library convolves an image of another size in tiles of the size that was tuned."""
    is_automatic = attributes(node).get("auto_pad", b"").startswith(b"SAME")
    for size, taps, stride, dilation, before, _ in axes:
        if is_automatic and stride > 1:
            raise Unsupported("its padding depends on the image's size, which is open")
        if -before % stride + dilation * (taps - 1) >= size:
            raise Unsupported("its window is larger than its image, whose size is open")
