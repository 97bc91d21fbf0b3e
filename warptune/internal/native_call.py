"""A bound kernel as tables of 64-bit words, which native_call.c runs with no Python in between.

A list is its length and then its items. An expression is an operation and then its operands.

    plan:    its condition; a list of its workspace's buffers' bytes; a list of launches
    launch:  its function; a list of arguments; and on a GPU, what `cuda/native_launch.py` adds

An expression's values are the call's tensors, then its sizes, then the workspace's buffers.
"""

from __future__ import annotations

import ctypes
import math
import os
import subprocess
import tempfile
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, get_args

from warptune._binding import BoundPlan
from warptune.errors import BundleError, DeviceError, WarptuneError
from warptune.internal.cpu import CpuLauncher, load_library
from warptune.internal.plan import KeyArgument, Launch, Operator, Size
from warptune.internal.route import Launcher
from warptune.internal.tensors import DEVICE_ALIGN, HOST, Layout
from warptune.operators.signature import TensorSpec, split_extent
from warptune.workloads import Workload

# As in native_call.c, whose other operations follow in the order of `Operator`.
_NUMBER, _VALUE, _KEY, _FIRST_OPERATOR = range(4)
_MOST_BUFFERS = 32
_OUT_OF_MEMORY = 2
_OPENMP = ("GOMP_teams", "omp_get_thread_limit", "omp_get_max_threads", "omp_get_num_procs")


class Split(NamedTuple):
    """How a size beyond a kernel's range is run: in parts, each of which is within the range."""

    dimension: str
    step: int
    bytes: list[int]  # for each tensor, of one unit of the dimension

    @staticmethod
    def of(workload: Workload, names: Sequence[str], on_gpu: bool) -> Split | None:
        """For calls that bring the tensors of these names.

        Parts need no copies if the dimension is the outermost of every tensor that has it.
        """
        specs = {spec.name: spec for spec in (*workload.inputs, workload.output)}
        for dimension in workload.independent_dimensions:
            span = workload.dynamic.get(dimension)
            units = {name: _unit_bytes(spec, dimension) for name, spec in specs.items()}
            bound = (unit for name, unit in units.items() if name not in names)
            if span is None or span.min > 1 or None in units.values() or any(bound):
                continue
            moves = [units[name] or 0 for name in names]
            multiple = DEVICE_ALIGN // math.gcd(DEVICE_ALIGN, *moves) if on_gpu else 1
            if step := span.max // multiple * multiple:
                return Split(dimension, step, moves)
        return None


def _unit_bytes(spec: TensorSpec, dimension: str) -> int | None:
    """0 if the tensor has no such axis, and None if its parts would not be contiguous."""
    if dimension not in (split_extent(each)[1] for each in spec.shape if isinstance(each, str)):
        return 0
    outermost, *inner = (each for each in spec.shape if each != 1)
    fixed = tuple(each for each in inner if isinstance(each, int))
    is_contiguous = outermost == dimension and len(fixed) == len(inner)
    return Layout(fixed, spec.dtype, HOST).bytes if is_contiguous else None


class NativeCall:
    """A kernel's tables. Callers answer for shapes, alignment, and sizes being in range."""

    def __init__(
        self,
        launcher: Launcher,
        device: int,
        plans: Sequence[BoundPlan],
        tensors: Sequence[str],
        sizes: Sequence[str],
        split: Split | None,
    ) -> None:
        self._plans = plans  # they own the packed weights
        self._tables: list[array[int]] = []
        tables = [self._table(_plan(launcher, device, each, [*tensors, *sizes])) for each in plans]
        parts = [0, 1, 0]
        if split:
            parts = [sizes.index(split.dimension), split.step, self._table(split.bytes)]
        head = [len(tensors), len(sizes), *parts, self._table([*tables, 0])]
        self.address = self._table([*head, *_openmp_words(launcher), *_driver_words(device)])

    def _table(self, words: Iterable[int]) -> int:
        self._tables.append(array("q", words))
        return self._tables[-1].buffer_info()[0]


def workspace_bytes(call: int, given: Sequence[int]) -> int:
    """What `run` needs on a GPU."""
    return int(native_library().warptune_workspace_bytes(call, array("q", given).tobytes()))


def run(call: int, given: Sequence[int], workspace: int = 0, stream: int = 0) -> None:
    """`call` is a `NativeCall`'s address. `given` has the tensors' addresses, then the sizes."""
    status = native_library().warptune_run(call, array("q", given).tobytes(), workspace, stream)
    if status == _OUT_OF_MEMORY:
        raise MemoryError("there is no memory for a kernel's workspace")
    if status:
        raise DeviceError(f"a launch failed with status {status}")


def _plan(launcher: Launcher, device: int, bound: BoundPlan, given: Sequence[str]) -> list[int]:
    plan = bound.plan
    buffers = [buffer for buffer in plan.workspace if buffer.name not in bound.ready]
    if len(buffers) > _MOST_BUFFERS:
        raise BundleError(f"a plan's workspace has more than {_MOST_BUFFERS} buffers")
    names = [*given, *(buffer.name for buffer in buffers)]
    known = {name: [_VALUE, i] for i, name in enumerate(names)}
    known |= {name: [_NUMBER, memory.pointer] for name, memory in bound.ready.items()}
    known[KeyArgument().name] = [_KEY]
    return [
        *expression(plan.when, known),
        *listed([expression(buffer.bytes, known) for buffer in buffers]),
        *listed([_launch(launcher, device, plan.module, each, known) for each in plan.launches]),
    ]


def _launch(
    launcher: Any, device: int, module: str, launch: Launch, known: Mapping[str, list[int]]
) -> list[int]:
    arguments = listed([known[each.name] for each in launch.arguments])
    if isinstance(launcher, CpuLauncher):
        return [address_of_function(launcher.function(module, launch)), *arguments]
    from warptune.internal.cuda.native_launch import launch_words

    function = launcher.modules(device).functions[module, launch.kernel]
    return [int(function), *arguments, *launch_words(launch, known)]


def _openmp_words(launcher: Launcher) -> list[int]:
    """The functions that cap a bundle's fixed threads, as `fixed_threads.py` does; or nulls."""
    if not isinstance(launcher, CpuLauncher) or not launcher.fixed_threads:
        return [0] * len(_OPENMP)
    module = min(launcher.fixed_threads)
    return [address_of_function(launcher.symbol(module, name)) for name in _OPENMP]


def _driver_words(device: int) -> list[int]:
    if device == HOST:
        return [0]
    from warptune.internal.cuda.native_launch import driver_words

    return driver_words(device)


def expression(size: Size, known: Mapping[str, list[int]]) -> list[int]:
    if isinstance(size, int):
        return [_NUMBER, size]
    if isinstance(size, str):
        return known[size]
    op, left, right = size
    code = _FIRST_OPERATOR + get_args(Operator).index(op)
    return [code, *expression(left, known), *expression(right, known)]


def listed(items: Sequence[Sequence[int]]) -> list[int]:
    return [len(items), *chain.from_iterable(items)]


def address_of_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def native_library() -> ctypes.CDLL:
    """native_call.c, compiled on first use."""
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".c"), Path(folder, "native_call.so")
        command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-pthread"]
        done = subprocess.run([*command, source, "-o", path], capture_output=True, text=True)
        if done.returncode:
            raise WarptuneError(f"the C compiler failed: {done.stderr}")
        library = load_library(path.read_bytes())
    library.warptune_run.argtypes = [ctypes.c_void_p] * 4
    library.warptune_workspace_bytes.argtypes = [ctypes.c_void_p] * 2
    library.warptune_workspace_bytes.restype = ctypes.c_int64
    return library
