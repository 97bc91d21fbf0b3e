"""Loads an ONNX model without its weights, of which only the shapes matter."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from onnx import helper

from warptune.errors import InputError

_MOST_KEPT = 1024  # elements of a tensor that may be a shape or an index, and so is kept


@dataclass(frozen=True)
class Model:
    proto: Any
    constants: frozenset[str]  # the initializers, of which the large ones have become inputs

    @property
    def inputs(self) -> list[Any]:
        """Those that the caller gives."""
        return [each for each in self.proto.graph.input if each.name not in self.constants]


def load(path: Path) -> Model:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(str(path), error.strerror or "cannot be read") from None
    except Exception as error:  # protobuf's own
        raise InputError(str(path), f"is not an ONNX model: {error}") from None
    if not proto.graph.node:
        raise InputError(str(path), "is not an ONNX model, or has no nodes")
    constants = frozenset(each.name for each in proto.graph.initializer)
    _drop_weights(proto.graph, constants)
    return Model(
        onnx.inliner.inline_local_functions(proto) if proto.functions else proto, constants
    )


def attributes(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def input_at(node: Any, position: int) -> str | None:
    """An optional input's name."""
    return (node.input[position] or None) if position < len(node.input) else None


def _drop_weights(graph: Any, constants: frozenset[str]) -> None:
    """Shapes are inferred several times, on copies. Weights would make that slow."""
    inputs = [each for each in graph.input if each.name not in constants]
    kept = []
    for each in graph.initializer:
        if math.prod(each.dims) <= _MOST_KEPT and each.data_location != each.EXTERNAL:
            kept.append(each)
        else:
            inputs.append(helper.make_tensor_value_info(each.name, each.data_type, each.dims))
    replace_all(graph.input, inputs)
    replace_all(graph.initializer, kept)


def replace_all(field: Any, messages: list[Any]) -> None:
    """Set a repeated field of a protobuf message."""
    del field[:]
    field.extend(messages)
