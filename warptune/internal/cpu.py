"""Runs a CPU bundle."""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ParamSpec, TypeVar

from warptune.errors import BundleError, InputError
from warptune.internal.bundle import Code
from warptune.internal.fixed_threads import capped, has_fixed_threads
from warptune.internal.host import host_cpu, lacking
from warptune.internal.large_pages import weight_memory
from warptune.internal.plan import Launch
from warptune.internal.route import Caller, Picker, Route, Step
from warptune.internal.tensors import HOST, Layout, Memory, host_memory

P = ParamSpec("P")
R = TypeVar("R")


class _Workspace(threading.local):
    """One for each thread. All kernels share it, which keeps it in the cache."""

    memory = host_memory(Layout((0,), "uint8", HOST))

    def at_least(self, size: int) -> int:
        if self.memory.layout.shape[0] < size:
            self.memory = host_memory(Layout((size,), "uint8", HOST))
        return self.memory.pointer


thread_workspace = _Workspace()
_loads = itertools.count()
_pauses: dict[int | None, Any] = {}  # one for each OpenMP runtime that a kernel has loaded
_OMP_PAUSE_SOFT = 1


class CpuLauncher:
    def __init__(self, code: Code) -> None:
        if isa := lacking(code.target):
            have = host_cpu()
            raise BundleError(f"the bundle needs {isa}, and this CPU ({have.model}) has {have.isa}")
        plans = code.plans
        self._libraries = {p.module: load_library(code.files[f"{p.module}.so"]) for p in plans}
        self.fixed_threads = {
            plan.module for plan in plans if has_fixed_threads(self._libraries[plan.module], plan)
        }

    def device_for(self, layouts: Mapping[str, Layout]) -> int:
        for name, layout in layouts.items():
            if layout.device != HOST:
                raise InputError(name, "is on a GPU, and this is a CPU kernel")
        return HOST

    def function(self, module: str, launch: Launch) -> Any:
        function = self._libraries[module][launch.kernel]
        function.restype = None
        return function

    def symbol(self, module: str, name: str) -> Any:
        """None if the module's code has no such thing."""
        return getattr(self._libraries[module], name, None)

    def on_allowed_threads(self, module: str, run: Callable[P, R]) -> Callable[P, R]:
        """`run`, which calls the module's kernels, held to the threads that the host allows."""
        return capped(self._libraries[module], run) if module in self.fixed_threads else run

    def step(
        self, device: int, module: str, launch: Launch, sizes: Mapping[str, int], pick: Picker
    ) -> Step:
        function = self.on_allowed_threads(module, self.function(module, launch))
        pack = struct.Struct(f"{len(launch.arguments)}q").pack
        return lambda words, stream: function(pack(*pick(words)))

    def allocate(self, layout: Layout) -> Memory:
        return weight_memory(layout)

    def keep(self, tensor: Memory, device: int) -> Memory:
        copy = host_memory(tensor.layout)
        ctypes.memmove(copy.pointer, tensor.pointer, tensor.layout.bytes)
        return copy

    def settle(self, route: Route, workspace: int = 0) -> None:
        route.run([], workspace, 0)

    def caller(self, route: Route, layouts: Sequence[Layout], like: object) -> Caller:
        torch = sys.modules.get("torch")

        def call(pointers: list[int], stream: int | None, workspace: int | None) -> None:
            if stream is not None:
                raise InputError("stream", "a CPU kernel takes none")
            if torch:  # asking makes PyTorch apply `set_num_threads` to this thread's OpenMP
                torch.get_num_threads()
            route.run(pointers, workspace or thread_workspace.at_least(route.workspace_bytes), 0)

        return call


@cache
def load_library(image: bytes) -> ctypes.CDLL:
    """Never unloaded: that could take OpenMP's runtime from under its own threads."""
    descriptor = os.memfd_create("warptune-kernel")
    try:
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            file.write(image)
        # The loader knows a library by its path, and descriptors are reused: vary the spelling.
        detour = f"{next(_loads):b}".replace("0", "//").replace("1", "/.")
        library = ctypes.CDLL(f"/proc/self/fd{detour}/{descriptor}")
    except OSError as error:
        raise BundleError(f"this machine cannot load the bundle's code: {error}") from None
    finally:
        os.close(descriptor)
    if pause := getattr(library, "omp_pause_resource_all", None):
        _pauses[ctypes.cast(pause, ctypes.c_void_p).value] = pause
    return library


def _end_openmp_threads() -> None:
    """A forked child has none of OpenMP's threads, and would wait for them for ever."""
    for pause in _pauses.values():
        pause(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_end_openmp_threads)
