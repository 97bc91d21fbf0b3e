"""Checks tensors against a workload, and reads its dynamic dimensions off them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from warptune.errors import InputError
from warptune.internal.tensors import Layout
from warptune.workloads import Conv2d, TensorSpec, Workload


def check_names(given: Iterable[str], allowed: Iterable[str], bound: Iterable[str]) -> None:
    for name in given:
        if name in bound:
            raise InputError(name, "is already bound")
        if name not in allowed:
            raise InputError(name, f"is not an input; this kernel takes {', '.join(allowed)}")


def read_sizes(workload: Workload, layouts: Mapping[str, Layout]) -> dict[str, int]:
    """The dynamic dimensions that these tensors fix."""
    sizes: dict[str, int] = {}
    for spec in (*workload.inputs, workload.output):
        if spec.name in layouts:
            _check_dtype(spec, layouts[spec.name].dtype)
            _match_shape(workload, spec, layouts[spec.name].shape, sizes)
    check_ranges(workload, sizes)
    return sizes


def check_ranges(workload: Workload, sizes: Mapping[str, int]) -> None:
    spans = workload.dynamic
    for name, size in sizes.items():
        if name not in spans:
            raise InputError(name, "is not a dynamic dimension of this kernel")
        if not spans[name].min <= size <= spans[name].max:
            raise InputError(name, f"is {size}, outside this kernel's range of {spans[name]}")


def result_shape(workload: Workload, rank: int, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """`rank` is the first input's, which the result follows in leaving the batch out."""
    shape = tuple(sizes[size] if isinstance(size, str) else size for size in workload.output.shape)
    return shape[-rank:]


def _check_dtype(spec: TensorSpec, dtype: str) -> None:
    if dtype != spec.dtype and (spec.dtype, dtype) != ("int32", "uint32"):
        raise InputError(spec.name, f"must be {spec.dtype}, not {dtype}")


def _match_shape(
    workload: Workload, spec: TensorSpec, shape: tuple[int, ...], sizes: dict[str, int]
) -> None:
    batchless = not isinstance(workload, Conv2d) and (len(spec.shape), len(shape)) == (3, 2)
    full = (1, *shape) if batchless else shape
    known = [sizes.get(size, size) if isinstance(size, str) else size for size in spec.shape]
    pairs = list(zip(known, full, strict=False))
    if len(full) != len(known) or any(isinstance(a, int) and a != b for a, b in pairs):
        wanted = ", ".join(map(str, known))
        raise InputError(spec.name, f"must have the shape [{wanted}], not {list(shape)}")
    sizes.update((name, size) for name, size in pairs if isinstance(name, str))
