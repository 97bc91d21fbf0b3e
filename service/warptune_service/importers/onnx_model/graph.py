"""An ONNX graph, with each value's shape over the sizes that were asked for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from warptune.errors import InputError
from warptune.fusion.graph import Unsupported
from warptune.internal.dtypes import DATA_TYPES, WORKLOAD_TYPES
from warptune.operators.fields import ends
from warptune.workloads import Range
from warptune_service.importers.onnx_model.axes import Axes, weight_inputs
from warptune_service.importers.onnx_model.inference import UNKNOWN, Inferred, infer, is_random
from warptune_service.importers.onnx_model.loading import Model, operator, subgraphs, values_read
from warptune_service.importers.options import Size

_DTYPES = {DATA_TYPES[name].onnx: name for name in WORKLOAD_TYPES}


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
    """What it says of shapes and numbers holds at the sizes of `axes`, and may not at others.

    With `at_any_size`, each open axis is also varied by itself. Sizes and numbers that are equal
    only by chance, such as two axes that are both given as 1, are then told apart.
    """

    def __init__(self, model: Model, axes: Axes, at_any_size: bool = False) -> None:
        self.model, self.axes = model, axes
        low, high = ({name: ends(size)[end] for name, size in axes.sizes.items()} for end in (0, 1))
        with malformed_as_error("its shapes cannot be inferred"):
            self._low = infer(model, axes, low)
            self._high = self._low if low == high else infer(model, axes, high)
            self.ends = [self._high] if low == high else [self._low, self._high]
            """What is known of each value at the least sizes and at the greatest."""
            self._runs = [*self.ends, *(self._varied(high) if at_any_size else ())]
        self.nodes: list[Any] = []
        """In the order in which they run. An If follows the nodes of its branches."""
        self._branches: dict[int, object] = {}
        self._add_nodes(model.proto.graph, None)
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._weights = weight_inputs(model)
        self._constants = set(model.initializers)
        for node in self.nodes:
            if self._constants.issuperset(values_read(node)) and not is_random(node):
                self._constants.update(node.output)

    def shape(self, name: str) -> Shape:
        low, high = (_at(each, name).shape for each in (self._low, self._high))
        if low is None or high is None or len(low) != len(high) or min(low + high, default=1) < 1:
            raise UnknownShape
        return tuple(map(Extent, low, high))

    def sizes(self, name: str) -> tuple[tuple[int, ...], ...]:
        """Each axis's size, at each of the model's sizes that were tried."""
        shapes = [_at(each, name).shape or () for each in self._runs]
        if set(map(len, shapes)) != {len(self.shape(name))}:
            raise UnknownShape
        return tuple(zip(*shapes, strict=True))

    def element_type(self, name: str) -> int:
        return _at(self._high, name).element_type

    def dtype(self, name: str) -> str | None:
        """Its element type, if a workload can have that."""
        return _DTYPES.get(self.element_type(name))

    def branch(self, node: Any) -> object:
        """What the nodes of one branch of an If have in common. Outside any If it is None."""
        return self._branches[id(node)]

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def is_parameter(self, name: str) -> bool:
        """Whether it is a constant, or an input of the model that is used as a weight."""
        return name in self._constants or name in self._weights

    def is_folded(self, node: Any) -> bool:
        """Whether its results follow from constants and shapes alone."""
        return all(
            self.is_constant(name) or _at(self._high, name).constant is not None
            for name in node.output
        )

    def scalar(self, name: str) -> float | None:
        """Its value, if it is one real number that is the same at every size."""
        arrays = (_at(each, name).constant for each in self._runs)
        first, *rest = (x.item() if x is not None and x.size == 1 else None for x in arrays)
        if not isinstance(first, int | float) or math.isnan(first):
            return None
        return float(first) if all(each == first for each in rest) else None

    def _varied(self, sizes: Mapping[str, int]) -> list[dict[str, Inferred]]:
        """The values with each axis changed alone, then with those that change only together."""
        alone = {axis: self._vary(sizes, [axis]) for axis in sizes}
        linked = [axis for axis, values in alone.items() if values is None]
        together = self._vary(sizes, linked) if len(linked) > 1 else None
        return [each for each in (*alone.values(), together) if each]

    def _vary(self, sizes: Mapping[str, int], axes: list[str]) -> dict[str, Inferred] | None:
        """The values at other sizes of those axes, if the model still works at some nearby."""
        known = [name for name, each in self._high.items() if each.shape and all(each.shape)]
        nearby = ((sizes[x] - 1, sizes[x] // 2, 2 * sizes[x], 1) for x in axes)
        for others in dict.fromkeys(zip(*nearby, strict=True)):
            changed = {**sizes, **dict(zip(axes, others, strict=True))}
            if all(others) and changed != sizes:
                values = infer(self.model, self.axes, changed)
                if all(name not in values or values[name].shape for name in known):
                    return values
        return None

    def _add_nodes(self, graph: Any, branch: object) -> None:
        for node in graph.node:
            if operator(node) == "If":
                for each in subgraphs(node):
                    self._add_nodes(each, object())
            if any(name and (name in self._low or name in self._high) for name in node.output):
                self.nodes.append(node)
                self._branches[id(node)] = branch


@contextmanager
def malformed_as_error(what: str) -> Iterator[None]:
    """A node that lacks an input or an attribute raises one of Python's own errors when read."""
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise InputError("model", f"{what}: {type(error).__name__}: {error}") from error


def _at(values: Mapping[str, Inferred], name: str) -> Inferred:
    return values.get(name, UNKNOWN)
