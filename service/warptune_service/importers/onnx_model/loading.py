"""Loads an ONNX model, and reads its nodes. Weights in other files are not loaded."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import helper

from warptune.errors import InputError

_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class Model:
    """A model in which no two values share a name, even in different subgraphs."""

    proto: Any

    @cached_property
    def initializers(self) -> dict[str, Any]:
        graphs = graphs_in(self.proto.graph)
        return {each.name: each for graph in graphs for each in graph.initializer}

    @property
    def inputs(self) -> list[Any]:
        """The inputs that the caller must give."""
        return [each for each in self.proto.graph.input if each.name not in self.initializers]

    @cached_property
    def opsets(self) -> dict[str, int]:
        """The version of each domain. The standard one is called ""."""
        return {domain_of(each): each.version for each in self.proto.opset_import}


def load(path: Path) -> Model:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto)
    except OSError as error:
        raise InputError(str(path), error.strerror or "cannot be read") from None
    except Exception as error:  # protobuf's own, or the inliner's
        raise InputError(str(path), f"is not an ONNX model: {error}") from None
    if not proto.graph.node:
        raise InputError(str(path), "is not an ONNX model, or has no nodes")
    _make_names_unique(proto.graph, {}, set())
    return Model(proto)


def operator(node: Any) -> str:
    """Its name, such as `Conv`, or `com.microsoft.FusedConv` outside the standard domain."""
    return f"{domain}.{node.op_type}" if (domain := domain_of(node)) else str(node.op_type)


def domain_of(message: Any) -> str:
    return "" if message.domain in _STANDARD_DOMAINS else str(message.domain)


def attributes(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def input_at(node: Any, position: int) -> str | None:
    """An optional input's name."""
    return (node.input[position] or None) if position < len(node.input) else None


def subgraphs(node: Any) -> list[Any]:
    """The branches of an If, or the body of a loop."""
    return [each.g for each in node.attribute if each.HasField("g")]


def graphs_in(graph: Any) -> Iterator[Any]:
    """The graph itself, and its subgraphs at any depth."""
    yield graph
    for node in graph.node:
        for each in subgraphs(node):
            yield from graphs_in(each)


def values_read(node: Any) -> list[str]:
    """Its inputs, and whatever its subgraphs read from outside themselves."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        inner = [name for each in graph.node for name in values_read(each)]
        defined = set(_defined_in(graph))
        names += [n for n in (*inner, *(each.name for each in graph.output)) if n not in defined]
    return names


def _defined_in(graph: Any) -> list[str]:
    given = (each.name for each in (*graph.input, *graph.initializer))
    return [*given, *(name for node in graph.node for name in node.output if name)]


def _make_names_unique(graph: Any, outer: dict[str, str], taken: set[str]) -> None:
    """The two branches of a merged decoder use the same names for different values."""
    renamed = dict(outer)
    for name in dict.fromkeys(_defined_in(graph)):
        renamed[name] = name
        while renamed[name] in taken:
            renamed[name] += f"_{len(taken)}"
        taken.add(renamed[name])
    for value in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
        value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for each in subgraphs(node):
            _make_names_unique(each, renamed, taken)
