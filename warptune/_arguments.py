"""Checks a call's tensors against a signature, and reads the dynamic dimensions off them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from warptune.errors import InputError
from warptune.internal.launchers import copy_to_host
from warptune.internal.tensors import Layout, Memory, address_of
from warptune.operators.signature import Signature, TensorSpec, split_extent


def check_names(given: Iterable[str], allowed: Iterable[str], bound: Iterable[str]) -> None:
    for name in given:
        if name in bound:
            raise InputError(name, "is already bound")
        if name not in allowed:
            raise InputError(name, f"is not an input; this kernel takes {', '.join(allowed)}")


def read_sizes(signature: Signature, layouts: Mapping[str, Layout]) -> dict[str, int]:
    """The dynamic dimensions that these tensors fix."""
    sizes: dict[str, int] = {}
    for spec in (*signature.inputs, signature.output):
        if spec.name in layouts:
            _check_dtype(spec, layouts[spec.name].dtype)
            _match_shape(signature, spec, layouts[spec.name].shape, sizes)
    check_ranges(signature, sizes)
    return sizes


def check_ranges(signature: Signature, sizes: Mapping[str, int]) -> None:
    spans = signature.dynamic
    for name, size in sizes.items():
        if name not in spans:
            raise InputError(name, "is not a dynamic dimension of this kernel")
        if not spans[name].min <= size <= spans[name].max:
            raise InputError(name, f"is {size}, outside this kernel's range of {spans[name]}")


def check_group_indices(name: str, tensor: Memory, group_size: int) -> None:
    """A kernel sorts the rows by these, and counts on every group having its size."""
    indices = np.empty(tensor.layout.shape, np.int32)
    copy_to_host(address_of(indices), tensor)
    if not np.array_equal(np.sort(indices), np.arange(indices.size) // group_size):
        expected = f"arange({indices.size}) // {group_size}"
        raise InputError(name, f"must be a rearrangement of {expected}")


def sizes_in(signature: Signature, shapes: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """The dynamic dimensions. Nothing is checked, so the sizes may be a tracer's symbols."""
    sizes: dict[str, Any] = {}
    for spec in signature.inputs:
        if spec.name in shapes:
            sizes |= _dimensions(spec, _with_batch(signature, spec, shapes[spec.name]))
    return sizes


def result_shape(signature: Signature, shapes: Mapping[str, Sequence[Any]]) -> tuple[Any, ...]:
    """From the shapes of the first input and of any others. They too may be symbols."""
    first = signature.inputs[0]
    left_out = len(first.shape) - len(shapes[first.name])  # the result follows it in that
    return signature.output.shape_at(sizes_in(signature, shapes))[left_out:]


def _check_dtype(spec: TensorSpec, dtype: str) -> None:
    if dtype != spec.dtype and (spec.dtype, dtype) != ("int32", "uint32"):
        raise InputError(spec.name, f"must be {spec.dtype}, not {dtype}")


def _match_shape(
    signature: Signature, spec: TensorSpec, shape: tuple[int, ...], sizes: dict[str, int]
) -> None:
    full = _with_batch(signature, spec, shape)
    found = _dimensions(spec, full) | sizes
    if len(full) != len(spec.shape) or spec.shape_at(found) != full:
        wanted = ", ".join(str(_known_extent(extent, sizes)) for extent in spec.shape)
        raise InputError(spec.name, f"must have the shape [{wanted}], not {list(shape)}")
    sizes.update(found)


def _with_batch(signature: Signature, spec: TensorSpec, shape: Sequence[Any]) -> tuple[Any, ...]:
    is_left_out = signature.batch_is_optional and (len(spec.shape), len(shape)) == (3, 2)
    return (1, *shape) if is_left_out else tuple(shape)


def _dimensions(spec: TensorSpec, shape: Sequence[Any]) -> dict[str, Any]:
    sizes = {}
    for extent, size in zip(spec.shape, shape, strict=False):
        if isinstance(extent, str):
            factor, name = split_extent(extent)
            sizes[name] = size if factor == 1 else size // factor
    return sizes


def _known_extent(extent: int | str, sizes: Mapping[str, int]) -> int | str:
    if isinstance(extent, int):
        return extent
    factor, name = split_extent(extent)
    return factor * sizes[name] if name in sizes else extent
