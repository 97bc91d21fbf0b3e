"""Finds the operators: those that come with warptune, and those of installed packages."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from warptune.errors import WarptuneError

_GROUP = "warptune.operators"
# Not in the project's metadata, so that a checkout that is not installed has them too.
_BUILT_IN = {
    "batch_matmul": "warptune.operators.product:BatchMatmul",
    "gemv": "warptune.operators.product:Gemv",
    "conv2d": "warptune.operators.conv2d:Conv2d",
    "attention": "warptune.operators.attention:Attention",
}


@cache
def operators() -> Mapping[str, Any]:
    """Each operator's `Workload` subclass, by its `op`."""
    built_in = {op: EntryPoint(op, path, _GROUP).load() for op, path in _BUILT_IN.items()}
    installed = load_entry_points(_GROUP)
    for op in installed.keys() & built_in.keys():
        raise WarptuneError(f"an installed package redefines the operator {op}")
    return built_in | installed


def load_entry_points(group: str) -> dict[str, Any]:
    """What installed packages offer in this group, by name."""
    return {each.name: _load(each) for each in sorted(entry_points(group=group))}


def _load(entry: EntryPoint) -> Any:
    try:
        return entry.load()
    except Exception as error:  # importing a package can raise anything
        what = f"{entry.name} = {entry.value} in {entry.group}"
        raise WarptuneError(f"the entry point {what} cannot be loaded: {error!r}") from error
