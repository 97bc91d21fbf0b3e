"""Gives a layer's weights as its kernel takes them: folded, joined and perhaps quantized."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from warptune.fusion.graph import Node
from warptune.fusion.layers import Branch, Layer, scale_and_shift
from warptune.operators.conv2d import Conv2d
from warptune.operators.product import ProductWorkload
from warptune.quantization.formats import from_matmul_integer, from_matmul_nbits
from warptune.quantization.quantizing import quantize
from warptune.quantization.weights import Array, QuantizedWeights
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.loading import attributes, input_at, values_read
from warptune_service.optimizer.replacement import Tensors
from warptune_service.optimizer.rewriting import model_like, needed_nodes
from warptune_service.optimizer.sessions import Session


def constant(graph: Graph, name: str) -> Array:
    """The value of an initializer, or of what nodes compute from initializers alone."""
    initializers = graph.model.initializers
    if name in initializers:
        return np.asarray(numpy_helper.to_array(initializers[name]))
    nodes = needed_nodes(graph.producers, [name])
    read = {each for node in nodes for each in values_read(node)} & initializers.keys()
    result = helper.make_empty_tensor_value_info(name)
    part = helper.make_graph(nodes, "constant", [], [result], [initializers[x] for x in read])
    return np.asarray(Session(model_like(graph.model, part).SerializeToString()).run({})[name])


class Weights:
    """`names` has the ONNX name of each of the fuser's nodes that has one."""

    def __init__(self, graph: Graph, names: Mapping[Node, str], layer: Layer) -> None:
        self._graph, self._names, self._layer = graph, names, layer

    def can_fold(self, operand: Node | float) -> bool:
        """Whether it is a constant. A parameter may also be an input of the model."""
        if not isinstance(operand, Node):
            return True
        if operand in self._names:
            return self._graph.is_constant(self._names[operand])
        return operand.op == "mul" and all(map(self.can_fold, operand.inputs))

    def of_convolution(self, workload: Conv2d) -> Tensors:
        filters = self._input(self._layer.first, 1)
        filters = filters.reshape(*filters.shape[:2], *workload.kernel).transpose(2, 3, 1, 0)
        scale, bias = self._folded(self._layer.first, workload.out_channels)
        return {"w": filters * scale, "bias": bias}

    def of_product(self, workload: ProductWorkload, stored: ProductWorkload) -> Tensors:
        """`stored` is the workload with the weights as the model has them."""
        branches = self._layer.branches
        if stored.quant:
            parts, biases = zip(*map(self._codes, branches), strict=True)
            signed = [_signed(each, stored) if stored.quant.bits == 8 else each for each in parts]
            inputs = QuantizedWeights.joined(signed).inputs_for(workload)
            return inputs | {"bias": np.concatenate(biases)}
        matrices = (self._matrix(each, stored.layout) for each in branches)
        matrix, bias = map(np.concatenate, zip(*matrices, strict=True))
        if workload.quant:
            return quantize(matrix, workload.quant).inputs_for(workload) | {"bias": bias}
        return {"b": matrix if workload.layout == "nt" else matrix.T, "bias": bias}

    def _matrix(self, branch: Branch, layout: str) -> tuple[Array, Array]:
        """The weights as [n, k], and the bias."""
        matrix = self._input(branch, 1) if layout == "nt" else self._input(branch, 1).T
        scale, bias = self._folded(branch, len(matrix))
        return matrix * scale[:, None], bias

    def _codes(self, branch: Branch) -> tuple[QuantizedWeights, Array]:
        """The weights of a MatMulNBits or a DynamicQuantizeMatMul, and the bias."""
        node, stated = branch.product.source, attributes(branch.product.source)
        b, scales = self._input(branch, 1), self._input(branch, 2)
        zeros = self._input(branch, 3) if input_at(node, 3) else None
        if node.op_type == "MatMulNBits":
            sizes = {"n": stated["N"], "k": stated["K"], "block_size": stated["block_size"]}
            groups = self._input(branch, 4) if input_at(node, 4) else None
            weights = from_matmul_nbits(
                b, scales, zeros, groups, bits=stated.get("bits", 4), **sizes
            )
        else:
            weights = from_matmul_integer(b, scales, zeros)
        scale, bias = self._folded(branch, len(weights.codes))
        return weights.scaled(scale), bias

    def _folded(self, branch: Branch, channels: int) -> tuple[Array, Array]:
        """The factor for each channel's weights, and its bias."""
        steps = ((op, tuple(map(self._value, operands))) for op, operands in branch.steps)
        scale, shift = scale_and_shift(steps)
        factors, bias = (np.broadcast_to(x, channels) for x in (scale / self._layer.alpha, shift))
        return factors.astype(np.float32), bias.astype(np.float32)

    def _value(self, operand: Node | float) -> Any:
        if not isinstance(operand, Node):
            return operand
        if operand not in self._names:  # a Gemm's C times its beta
            return self._value(operand.inputs[0]) * self._value(operand.inputs[1])
        return constant(self._graph, self._names[operand]).astype(np.float64).reshape(-1)

    def _input(self, branch: Branch, position: int) -> Array:
        return constant(self._graph, branch.product.source.input[position])


def _signed(weights: QuantizedWeights, stored: ProductWorkload) -> QuantizedWeights:
    """8-bit weights without zero points. They are rounded again only if no shift will do."""
    assert stored.quant is not None
    middle = 128 if weights.codes.dtype == np.uint8 else 0
    if (weights.zeros != middle).any():
        return quantize(weights.dense(stored.group_size), stored.quant)
    return QuantizedWeights.of(
        (weights.codes.astype(np.int16) - middle).astype(np.int8), weights.scales
    )
