"""An ONNX graph, with each value's shape over the sizes that were asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from warptune.workloads import Range
from warptune_service.importers.extraction import Unsupported
from warptune_service.importers.onnx_model.axes import weight_inputs
from warptune_service.importers.onnx_model.inference import Inferred
from warptune_service.importers.onnx_model.loading import Model
from warptune_service.importers.options import Size

_DTYPES = {1: "float32", 10: "float16", 16: "bfloat16"}


class UnknownShape(Unsupported):
    def __init__(self) -> None:
        super().__init__("an input's shape is not known before the model runs")


@dataclass(frozen=True)
class Extent:
    """An axis's size where the model's inputs are at their least, and at their greatest."""

    low: int
    high: int

    @property
    def size(self) -> Size:
        low, high = sorted((self.low, self.high))
        return low if low == high else Range(min=low, max=high)


ONE = Extent(1, 1)
Shape = tuple[Extent, ...]


def volume(extents: Iterable[Extent]) -> Extent:
    total = ONE
    for each in extents:
        total = Extent(total.low * each.low, total.high * each.high)
    return total


class Graph:
    def __init__(
        self, model: Model, low: Mapping[str, Inferred], high: Mapping[str, Inferred]
    ) -> None:
        self.nodes: list[Any] = list(model.proto.graph.node)
        self.opsets = {each.domain: each.version for each in model.proto.opset_import}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._low, self._high = low, high
        self._outputs = {each.name for each in model.proto.graph.output}
        self._consumers: dict[str, dict[int, Any]] = defaultdict(dict)
        self._constants = {"", *model.constants}
        self._weights = weight_inputs(model)
        for node in self.nodes:
            for name in _inputs_of(node):
                self._consumers[name][id(node)] = node
            if self._constants.issuperset(_inputs_of(node)):
                self._constants.update(node.output)

    def shape(self, name: str) -> Shape:
        low, high = (each[name].shape if name in each else None for each in (self._low, self._high))
        if low is None or high is None or len(low) != len(high) or min(low + high, default=1) < 1:
            raise UnknownShape
        return tuple(map(Extent, low, high))

    def element_type(self, name: str) -> int | None:
        return self._high[name].element_type

    def dtype(self, name: str) -> str:
        if (element_type := self.element_type(name)) not in _DTYPES:
            raise Unsupported("its type is not float32, float16 or bfloat16")
        return _DTYPES[element_type]

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def is_parameter(self, name: str) -> bool:
        """A constant, or an input of the model that is used as a weight."""
        return name in self._constants or name in self._weights

    def is_folded(self, node: Any) -> bool:
        """Whether its results follow from constants and shapes alone."""
        return all(self.is_constant(name) or self._value(name) is not None for name in node.output)

    def scalar(self, name: str) -> float | None:
        """Its value, if it is one number that is the same at every size."""
        value, at_low = self._value(name), self._low[name].constant if name in self._low else None
        if value is None or at_low is None or value.size != 1 or value != at_low:
            return None
        return float(value.item())

    def consumers(self, name: str) -> list[Any] | None:
        """The nodes that read a value; None if the model's caller does too."""
        return None if name in self._outputs else list(self._consumers[name].values())

    def _value(self, name: str) -> Any:
        return self._high[name].constant if name in self._high else None


def subgraphs(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _inputs_of(node: Any) -> list[str]:
    """With those that its subgraphs read."""
    inner = (name for graph in subgraphs(node) for each in graph.node for name in _inputs_of(each))
    return [*node.input, *inner]
