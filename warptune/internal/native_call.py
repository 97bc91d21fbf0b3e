"""A bound CPU kernel as tables, which a C function runs with no Python in between.

It serves a layer: one input, perhaps a residual, and at most one dynamic dimension.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warptune._binding import BoundPlan
from warptune.errors import WarptuneError
from warptune.internal.bundle import Manifest
from warptune.internal.cpu import CpuLauncher, load_library
from warptune.internal.integers import round_up
from warptune.internal.plan import SizeArgument, evaluate
from warptune.internal.route import WORKSPACE_ALIGN
from warptune.internal.tensors import address_of
from warptune.operators.fields import ends

_NUMBER, _INPUT, _RESIDUAL, _OUT, _SIZE, _WORKSPACE = range(6)  # as in native_call.c's `bases`


class Dispatch(NamedTuple):
    """What all bindings of one kernel share. It takes a pass over every size to find."""

    plan_by_size: list[int]
    workspace_bytes: list[dict[str, int]]  # of each plan's pieces, at their largest

    @staticmethod
    def of(manifest: Manifest, dimension: str) -> Dispatch:
        """`dimension` names the kernel's one size, which may be fixed."""
        plans, (low, high) = manifest.plans, ends(getattr(manifest.workload, dimension))
        found = Dispatch([0] * low, [{} for _ in plans])
        for size in range(low, high + 1):
            sizes = {dimension: size}
            index = next(i for i, plan in enumerate(plans) if evaluate(plan.when, sizes))
            found.plan_by_size.append(index)
            largest = found.workspace_bytes[index]
            for piece in plans[index].workspace:
                largest[piece.name] = max(largest.get(piece.name, 0), evaluate(piece.bytes, sizes))
        return found


class NativeCall:
    """The caller answers for the tensors' shapes, and for the size being in range."""

    def __init__(
        self, launcher: CpuLauncher, plans: Sequence[BoundPlan], dispatch: Dispatch, input: str
    ) -> None:
        self._plans = plans  # they own the packed weights
        self._routes = [
            np.array(_route(launcher, plan, pieces, input), np.int64)
            for plan, pieces in zip(plans, dispatch.workspace_bytes, strict=True)
        ]
        self._table = np.array(list(map(address_of, self._routes)))[dispatch.plan_by_size]
        self.address = address_of(self._table)

    def __call__(self, x: int, residual: int | None, out: int, size: int) -> None:
        if runner()(self.address, x, residual, out, size):
            raise MemoryError("there is no memory for a kernel's workspace")


def _route(
    launcher: CpuLauncher, bound: BoundPlan, pieces: Mapping[str, int], input: str
) -> list[int]:
    places = {input: (_INPUT, 0), "residual": (_RESIDUAL, 0), "out": (_OUT, 0)}
    places |= {name: (_NUMBER, memory.pointer) for name, memory in bound.ready.items()}
    end = 0
    for piece in bound.plan.workspace:
        if piece.name not in places:
            places[piece.name] = _WORKSPACE, end
            end += round_up(pieces.get(piece.name, 0), WORKSPACE_ALIGN)
    words = [end, len(bound.plan.launches)]
    for launch in bound.plan.launches:
        words += [
            address_of_function(launcher.function(bound.plan.module, launch)),
            len(launch.arguments),
        ]
        for each in launch.arguments:
            words += (_SIZE, 0) if isinstance(each, SizeArgument) else places[each.name]
    return words


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def runner() -> Any:
    """native_call.c's function, compiled on first use."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), Path(folder, "native_call.so")
        command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-pthread"]
        done = subprocess.run([*command, source, "-o", library], capture_output=True, text=True)
        if done.returncode:
            raise WarptuneError(f"the C compiler failed: {done.stderr}")
        function = load_library(library.read_bytes()).warptune_run
    function.argtypes = [*[ctypes.c_void_p] * 4, ctypes.c_int64]
    return function
