"""Finds every value's shape at given sizes, node by node.

Small values that follow from constants and shapes are computed, since later shapes depend on them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from warptune_service.importers.onnx_model import contrib
from warptune_service.importers.onnx_model.axes import FIXED_BATCH, Axes
from warptune_service.importers.onnx_model.loading import (
    Model,
    attributes,
    domain_of,
    graphs_in,
    operator,
    values_read,
)

_MOST_COMPUTED = 1024  # elements of a tensor that may be a shape or an index
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")  # the starts of operators' names


@dataclass(frozen=True)
class Inferred:
    """What is known of one value."""

    type: Any = None  # a TypeProto
    constant: NDArray[Any] | None = None

    @staticmethod
    def tensor(element_type: int, shape: Sequence[int | None] | None) -> Inferred:
        return Inferred(helper.make_tensor_type_proto(element_type, shape))

    @staticmethod
    def of(array: NDArray[Any]) -> Inferred:
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        return Inferred(helper.make_tensor_type_proto(element_type, array.shape), array)

    @property
    def element_type(self) -> int:
        """Its number in TensorProto, which is 0 if it is not known."""
        return int(self.type.tensor_type.elem_type) if self.type else 0

    @property
    def sizes(self) -> list[int | None] | None:
        """Its shape, with None for each size that is not known."""
        if not self.type or not self.type.tensor_type.HasField("shape"):
            return None
        dims = self.type.tensor_type.shape.dim
        return [each.dim_value if each.HasField("dim_value") else None for each in dims]

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Its shape, if all of it is known."""
        known = tuple(size for size in self.sizes or () if size is not None)
        return known if list(known) == self.sizes else None

    @property
    def is_small(self) -> bool:
        return self.shape is not None and math.prod(self.shape) <= _MOST_COMPUTED


UNKNOWN = Inferred()


def infer(model: Model, axes: Axes, sizes: Mapping[str, int]) -> dict[str, Inferred]:
    """By each value's name. The values of a branch that is never taken are left out."""
    inference = _Inference(model, axes, sizes)
    inference.visit(model.proto.graph)
    return inference.values


def is_random(node: Any) -> bool:
    return bool(node.op_type.startswith(_RANDOM))


class _Inference:
    def __init__(self, model: Model, axes: Axes, sizes: Mapping[str, int]) -> None:
        self._model, self._axes, self._sizes = model, axes, sizes
        self.values = {name: _initializer(each) for name, each in model.initializers.items()}
        self.values |= {each.name: self._input(each) for each in model.inputs}
        graphs = list(graphs_in(model.proto.graph))
        self._stated = {each.name: each for graph in graphs for each in graph.value_info}
        self._resized = {name for name, shape in axes.shapes.items() if FIXED_BATCH in shape}
        self._from_inputs = {each.name for each in model.inputs}

    def visit(self, graph: Any) -> None:
        for node in graph.node:
            results = self._branches(node) if operator(node) == "If" else self._results(node)
            for i, name in enumerate(node.output):
                self.values[name] = results[i] if i < len(results) else UNKNOWN
            self._follow_inputs(node)

    def _input(self, value: Any) -> Inferred:
        if value.name not in self._axes.shapes:
            return Inferred(value.type)
        return self._sized(value, self._axes.shapes[value.name])

    def _sized(self, value: Any, axes: Sequence[int | str]) -> Inferred:
        shape = [self._sizes.get(axis) if isinstance(axis, str) else axis for axis in axes]
        return Inferred.tensor(value.type.tensor_type.elem_type, shape)

    def _branches(self, node: Any) -> list[Inferred]:
        """An If's results: what the branches that may be taken agree on."""
        stated, condition = attributes(node), self._at(node.input[0]).constant
        branches = [stated["then_branch"], stated["else_branch"]]
        if condition is not None:
            branches = branches[:1] if condition.all() else branches[1:]
        for each in branches:
            self.visit(each)
        first, last = ([self._at(v.name) for v in branches[i].output] for i in (0, -1))
        return [_common(a, b) for a, b in zip(first, last, strict=True)]

    def _results(self, node: Any) -> list[Inferred]:
        inputs = {name: self._at(name) for name in values_read(node)}
        if operator(node) == "Reshape" and len(node.input) == 2:
            inputs[node.input[1]] = self._new_shape(*node.input)
        shapes = [inputs[name].shape if name else () for name in node.input]
        if known := contrib.results(node, shapes):
            element_type = self._at(node.input[contrib.typed_input(node)]).element_type
            return [Inferred.tensor(element_type, shape) for shape in known]
        if results := self._inferred(contrib.standard_node(node), inputs):
            return self._computed(node, inputs, results) or results
        return [self._as_stated(node, name) for name in node.output]

    def _inferred(self, node: Any, inputs: dict[str, Inferred]) -> list[Inferred] | None:
        """By ONNX's own rule, if it has one and the inputs allow it."""
        if not all(each.type for each in inputs.values()):
            return None
        types = {name: each.type for name, each in inputs.items()}
        data = {
            name: numpy_helper.from_array(each.constant)
            for name, each in inputs.items()
            if each.constant is not None
        }
        domain, opsets = domain_of(node), self._model.proto.opset_import
        with suppress(Exception):  # it raises many kinds for inputs that do not fit the node
            schema = onnx.defs.get_schema(node.op_type, self._model.opsets[domain], domain)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opsets)
            return [Inferred(found.get(name)) for name in node.output]
        return None

    def _computed(
        self, node: Any, inputs: dict[str, Inferred], results: list[Inferred]
    ) -> list[Inferred] | None:
        """The results with their values, if those are small and known before the model runs."""
        if operator(node) in ("Shape", "Size"):
            return _measured(node, inputs[node.input[0]])
        arrays = {name: each.constant for name, each in inputs.items()}
        if any(each is None for each in arrays.values()) or is_random(node):
            return None
        if node.op_type in ("Loop", "Scan") or not all(each.is_small for each in results):
            return None
        # Given a bare node, the evaluator would take it to be of the newest version.
        outputs = map(helper.make_empty_tensor_value_info, node.output)
        graph = helper.make_graph([node], "node", [], list(outputs))
        with suppress(Exception), np.errstate(all="ignore"):  # it lacks some old operators
            values = ReferenceEvaluator(graph, opsets=self._model.opsets).run(None, arrays)
            return [Inferred.of(np.asarray(each)) for each in values]
        return None

    def _as_stated(self, node: Any, name: str) -> Inferred:
        """The file's shapes may be for other sizes, so only operators with no rule get them."""
        value = self._stated.get(name)
        if value is None or not domain_of(node) or self._axes.exported_batch:
            return UNKNOWN
        if not value.type.tensor_type.HasField("shape"):
            return Inferred(value.type)
        dims = value.type.tensor_type.shape.dim
        return self._sized(value, [each.dim_value or each.dim_param for each in dims])

    def _new_shape(self, data: str, shape: str) -> Inferred:
        """A Reshape's target. An export at one batch size has that size written into it."""
        target = self._at(shape)
        if target.constant is None or data not in self._resized or shape in self._from_inputs:
            return target
        if target.constant[:1].tolist() != [self._axes.exported_batch]:
            return target
        return Inferred.of(np.array([self._sizes[FIXED_BATCH], *target.constant[1:]], np.int64))

    def _follow_inputs(self, node: Any) -> None:
        """Notes which results depend on the model's inputs, and which grow with a new batch."""
        read = values_read(node)
        if not self._from_inputs.isdisjoint(read):
            self._from_inputs.update(node.output)
        if not self._resized.isdisjoint(read) and operator(node) not in ("Shape", "Size"):
            self._resized.update(node.output)

    def _at(self, name: str) -> Inferred:
        return self.values.get(name, UNKNOWN)


def _initializer(tensor: Any) -> Inferred:
    typed = Inferred.tensor(tensor.data_type, tensor.dims)
    is_read = typed.is_small and tensor.data_location != tensor.EXTERNAL
    return Inferred(typed.type, numpy_helper.to_array(tensor)) if is_read else typed


def _measured(node: Any, value: Inferred) -> list[Inferred] | None:
    """The result of a Shape or a Size."""
    if value.sizes is None:
        return None
    stated = attributes(node)
    sizes = value.sizes[stated.get("start") : stated.get("end")]
    if None in sizes:
        return None
    shape = np.array(sizes, np.int64)
    return [Inferred.of(shape if node.op_type == "Shape" else np.array(shape.prod()))]


def _common(first: Inferred, second: Inferred) -> Inferred:
    if first is second:
        return first
    if first.sizes == second.sizes:
        return Inferred(first.type)
    return Inferred.tensor(first.element_type, None)
