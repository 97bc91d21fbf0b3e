"""Repeats a CPU call on NumPy arrays in C, through the entry that is compiled into its bundle.

The entry checks that the arrays are like the first call's. If they are not, it does nothing, and
the call takes the path in Python, which knows every kind of tensor and names what is wrong.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune._binding import BoundPlan
from warptune.internal.cpu import CpuLauncher, thread_workspace
from warptune.internal.native_call import address_of_function
from warptune.internal.plan import SizeArgument
from warptune.internal.route import WORKSPACE_ALIGN, workspace_layout

FastCall = Callable[[dict[str, Any], Any], bool]
"""Takes the inputs by name and `out`, and says whether it has made the call."""

_ENTRY = "warptune_call_1"
_NUMBER, _WORKSPACE, _FIRST_TENSOR = range(3)  # the places in the entry's `bases`

_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object
)(("PyCFunction_NewEx", ctypes.pythonapi))


def decline(inputs: dict[str, Any], out: Any) -> bool:
    return False


def fast_call(
    launcher: CpuLauncher, bound: BoundPlan, sizes: Mapping[str, int], tensors: Mapping[str, Any]
) -> FastCall:
    """For calls on arrays like `tensors`, whose first is `out`. Older bundles have no entry."""
    entry = launcher.symbol(bound.plan.module, _ENTRY)
    if entry is None or any(type(each) is not np.ndarray for each in tensors.values()):
        return decline
    offsets, workspace_bytes = workspace_layout(bound.plan, sizes, bound.ready)
    places = {name: (_WORKSPACE, offset) for name, offset in offsets.items()}
    places |= {name: (_NUMBER, memory.pointer) for name, memory in bound.ready.items()}
    places |= {name: (_FIRST_TENSOR + i, 0) for i, name in enumerate(tensors)}
    words = [object.__basicsize__, id(np.ndarray), *_described(tensors), len(bound.plan.launches)]
    for launch in bound.plan.launches:
        function = launcher.function(bound.plan.module, launch)
        words += address_of_function(function), len(launch.arguments)
        for each in launch.arguments:
            is_size = isinstance(each, SizeArgument)
            words += (_NUMBER, sizes[each.name]) if is_size else places[each.name]
    # The table has the addresses of these, so the function keeps them alive.
    kept = bound, list(tensors), [array.dtype for array in tensors.values()]
    call = _new_function(address_of_function(entry), struct.pack(f"{len(words)}q", *words), kept)
    call = launcher.on_allowed_threads(bound.plan.module, call)

    def with_workspace(inputs: dict[str, Any], out: Any) -> bool:
        start = thread_workspace.at_least(workspace_bytes)
        return bool(call(inputs, out, start + -start % WORKSPACE_ALIGN))

    return with_workspace if workspace_bytes else call


def _described(arrays: Mapping[str, NDArray[Any]]) -> list[int]:
    words = [len(arrays)]
    for name, array in arrays.items():
        words += id(name), array.nbytes, id(array.dtype), array.ndim, *array.shape
    return words
