"""What takes the place of some of a graph's nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from warptune.workloads import Workload
from warptune_service.importers.onnx_model.loading import Model, graphs_in

Tensors = Mapping[str, NDArray[Any]]

OUR_DOMAIN = "warptune"
"""The domain of our nodes, until their library has been built and has named its own."""


@dataclass(eq=False)
class Call:
    """A node that the library runs. `parameters` are fields of the library's `wt_layer`."""

    node: Any
    ranks: list[int]  # of its results
    parameters: Mapping[str, Any]
    workload: Workload | None = None
    dimensions: tuple[str, ...] = ()  # the workload's fields that each run gives
    weights: Callable[[], Tensors] = dict  # computed on demand, since they are large


@dataclass(eq=False)
class Replacement:
    """`nodes` give the values `results`, which `replaced` gave. One of them is the call's."""

    call: Call
    nodes: list[Any]
    replaced: list[Any]
    results: list[str]
    tolerance: float = 1e-3  # of the relative error, against the nodes that it replaces
    examples: Sequence[Tensors] = ()  # inputs to time it on, where random ones would not do

    @property
    def description(self) -> str:
        if self.call.workload:
            return self.call.workload.describe()
        return f"{self.replaced[-1].op_type} {self.call.parameters['in_channels']}"

    @property
    def kind(self) -> Hashable:
        """Replacements of one kind are equally fast, and so are the nodes that they replace."""
        return self.description, *(each.op_type for each in self.replaced)


@dataclass
class Names:
    """Gives names that no value of the model has."""

    taken: set[str]

    @staticmethod
    def of(model: Model) -> Names:
        graphs = list(graphs_in(model.proto.graph))
        made = {name for graph in graphs for node in graph.node for name in node.output}
        return Names({*made, *model.initializers, *(x.name for g in graphs for x in g.input)})

    def after(self, stem: str, suffix: str) -> str:
        name = f"{stem}/{suffix}"
        while name in self.taken:
            name += f"_{len(self.taken)}"
        self.taken.add(name)
        return name


@dataclass
class Writer:
    """Makes nodes, whose results are named after `stem`."""

    names: Names
    stem: str
    opset: int
    nodes: list[Any] = field(default_factory=list)

    def __call__(self, op: str, *inputs: str, result: str | None = None, **attributes: Any) -> str:
        """Adds a node with one result, and gives that result's name."""
        result = result or self.names.after(self.stem, op)
        self.add(op, inputs, [result], **attributes)
        return result

    def add(self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> Any:
        name = self.names.after(self.stem, f"warptune_{op}")
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return self.nodes[-1]

    def ours(self, op: str, *inputs: str) -> Any:
        """Adds a node of the library's, with one result."""
        return self.add(op, inputs, [self.names.after(self.stem, op)], domain=OUR_DOMAIN)

    def constant(self, value: object, dtype: type = np.int64) -> str:
        return self("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def split(self, x: str, widths: list[int], parts: Sequence[str]) -> None:
        """Along the last axis."""
        if self.opset < 13:
            self.add("Split", [x], parts, axis=-1, split=widths)
        else:
            self.add("Split", [x, self.constant(widths)], parts, axis=-1)


def fixed_sizes(sizes: Sequence[Sequence[int]]) -> list[int | None]:
    """From `Graph.sizes` to a shape, with None for each size that varies."""
    return [each[0] if len(set(each)) == 1 else None for each in sizes]
