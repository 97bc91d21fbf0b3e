"""Folds the scale, batch norm, bias, activation and residual that follow a product into it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from warptune_service.importers.onnx_model.activations import find_activation
from warptune_service.importers.onnx_model.graph import ONE, Graph, UnknownShape, volume
from warptune_service.importers.onnx_model.loading import attributes
from warptune_service.importers.onnx_model.products import Fields


class Fusion:
    """A product's fields, and the nodes after it that they include."""

    def __init__(self, graph: Graph, product: Any, fields: Fields, taken: set[int]) -> None:
        self.fields, self.nodes = dict(fields), list[Any]()
        self._graph, self._taken, self._result = graph, taken, product.output[0]
        self._is_convolution = product.op_type == "Conv"
        self._has_weights = graph.is_parameter(product.input[1])
        self._has_columns = len(graph.shape(product.input[1])) > 1  # a vector's axis is dropped
        with suppress(UnknownShape):
            while self._fold_activation() or self._fold_next():
                pass

    def _fold_activation(self) -> bool:
        if "activation" in self.fields:
            return False
        if match := find_activation(self._graph, self._result):
            self._fold(match.nodes, activation=match.activation)
        return match is not None

    def _fold_next(self) -> bool:
        consumers = self._graph.consumers(self._result) or []
        if len(consumers) != 1 or id(node := consumers[0]) in self._taken:
            return False
        others = [name for name in node.input if name != self._result]
        is_linear = not self.fields.keys() & {"activation", "residual"}
        changes = self._linear_changes(node, others) if is_linear else None
        if changes is None:
            changes = self._residual_changes(node, others)
        if changes is None or self._graph.shape(node.output[0]) != self._graph.shape(self._result):
            return False
        self._fold([node], **changes)
        return True

    def _fold(self, nodes: list[Any], **changes: Any) -> None:
        self.nodes += nodes
        self.fields |= changes
        self._result = nodes[-1].output[0]

    def _linear_changes(self, node: Any, others: list[str]) -> Fields | None:
        """For a node that scales or shifts each channel."""
        graph, is_first = self._graph, node.input[0] == self._result
        if not others or not all(map(graph.is_parameter, others)) or not self._has_columns:
            return None
        if node.op_type == "BatchNormalization":
            normalises_channels = self._is_convolution or len(graph.shape(self._result)) == 2
            is_fixed = is_first and not attributes(node).get("training_mode")
            return (
                {"bias": True} if normalises_channels and is_fixed and self._has_weights else None
            )
        if len(others) != 1 or not self._is_per_channel(others[0]):
            return None
        if node.op_type == "Add" or (node.op_type == "Sub" and is_first):
            return {"bias": True}
        if node.op_type == "Mul" or (node.op_type == "Div" and is_first):
            if factor := graph.scalar(others[0]):
                factor = factor if node.op_type == "Mul" else 1 / factor
                return {"alpha": self.fields.get("alpha", 1) * factor}
            return {} if self._has_weights else None  # it goes into the weights
        return None

    def _residual_changes(self, node: Any, others: list[str]) -> Fields | None:
        if "residual" in self.fields or node.op_type not in ("Add", "Sum"):
            return None
        if len(node.input) != 2 or len(others) != 1:
            return None
        if self._graph.shape(others[0]) != self._graph.shape(self._result):
            return None
        is_activated = "activation" in self.fields
        return {"residual": "after_activation" if is_activated else "before_activation"}

    def _is_per_channel(self, name: str) -> bool:
        """Whether it broadcasts along every axis of the result but the channels'."""
        shape, result = self._graph.shape(name), self._graph.shape(self._result)
        from_end = len(result) - 1 if self._is_convolution else 1
        channels = shape[-from_end] if len(shape) >= from_end else ONE
        return volume(shape) == channels
