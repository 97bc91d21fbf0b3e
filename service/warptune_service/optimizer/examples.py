"""The inputs on which two models are compared: those of a file, or random ones."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from warptune.errors import InputError
from warptune.operators.fields import ends
from warptune.workloads import Range
from warptune_service.importers.onnx_model.axes import Axes, choose_axes
from warptune_service.importers.onnx_model.loading import Model, graphs_in
from warptune_service.importers.options import ModelOptions, Size
from warptune_service.optimizer.replacement import Tensors

Examples = dict[str, Tensors]
"""By a label for people."""


def read_example(path: Path, model: Model) -> Tensors:
    """An array for each of the model's inputs, in that input's type."""
    try:
        with zipfile.ZipFile(path), np.load(path) as file:  # a lone array would load too
            arrays = dict(file)
    except OSError as error:
        raise InputError(str(path), error.strerror or "cannot be read") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(str(path), f"is not an .npz file of plain arrays: {error}") from None
    names = [each.name for each in model.inputs]
    if missing := [name for name in names if name not in arrays]:
        cause = f"has no array named {missing[0]}; the model's inputs are {', '.join(names)}"
        raise InputError(str(path), cause)
    try:
        return {x.name: arrays[x.name].astype(_dtype(x), casting="same_kind") for x in model.inputs}
    except TypeError as error:
        raise InputError(
            str(path), f"has an array of another kind than its input: {error}"
        ) from None


def axes_for(model: Model, options: ModelOptions, example: Tensors) -> Axes:
    """An axis that is left open goes up to the example's size. An image keeps its size."""
    axes = choose_axes(model, options)
    if axes.exported_batch:
        raise InputError("batch", "the model's batch is fixed; export it with a dynamic batch axis")
    batches = choose_axes(model, replace(options, dim={})).sizes.keys() - options.dim.keys()
    sizes = dict(axes.sizes)
    for name, array in example.items():
        shape = axes.shapes.get(name, array.shape)
        if len(shape) != array.ndim:
            raise InputError("example", f"{name} has {array.ndim} axes, and needs {len(shape)}")
        is_signal = array.dtype.kind == "f" and _has_convolutions(model)
        for axis, size in zip(shape, array.shape, strict=True):
            is_open = axis not in axes.sizes or (axis in batches and not options.batch)
            if isinstance(axis, str) and is_open:
                sizes[axis] = size if is_signal and axis not in batches else _up_to(size)
    found = Axes(axes.shapes, sizes)
    found.require_all_set()
    return found


def random_examples(model: Model, axes: Axes) -> Examples:
    """At the least sizes, and at the greatest."""
    points = ({name: ends(size)[end] for name, size in axes.sizes.items()} for end in (0, 1))
    return {
        ", ".join(f"{name}={size}" for name, size in sizes.items()) or "random inputs": (
            random_inputs(model, axes, sizes)
        )
        for sizes in points
    }


def random_inputs(model: Model, axes: Axes, sizes: Mapping[str, int]) -> Tensors:
    """Masks hide nothing, and indices stay within the tables that they index."""
    rng, inputs = np.random.default_rng(0), {}
    for each in model.inputs:
        dtype = _dtype(each)
        if each.name not in axes.shapes or dtype.kind not in "fiub":
            raise InputError("example", f"is needed, since {each.name} cannot be drawn at random")
        shape = [sizes[x] if isinstance(x, str) else x for x in axes.shapes[each.name]]
        rows = min(_table_rows(model, each.name), default=0)
        if dtype.kind == "f" and "mask" not in each.name.lower():
            inputs[each.name] = rng.standard_normal(shape).astype(dtype)
        elif rows:
            inputs[each.name] = rng.integers(rows, size=shape).astype(dtype)
        else:
            inputs[each.name] = np.ones(shape, dtype)
    return inputs


def _table_rows(model: Model, indices: str) -> Iterator[int]:
    for node in (each for graph in graphs_in(model.proto.graph) for each in graph.node):
        is_lookup = node.op_type == "Gather" and node.input[1] == indices
        if is_lookup and node.input[0] in model.initializers:
            yield model.initializers[node.input[0]].dims[0]


def _has_convolutions(model: Model) -> bool:
    graphs = graphs_in(model.proto.graph)
    return any(node.op_type.endswith("Conv") for graph in graphs for node in graph.node)


def _up_to(size: int) -> Size:
    return Range(min=1, max=size) if size > 1 else 1


def _dtype(value: Any) -> np.dtype[Any]:
    if not value.type.tensor_type.elem_type:
        raise InputError("model", f"its input {value.name} is not a tensor")
    dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    return dtype
