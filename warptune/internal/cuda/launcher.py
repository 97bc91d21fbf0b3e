"""Chooses the device, the stream and the workspace of a CUDA call."""

from __future__ import annotations

import sys
import threading
from collections.abc import Mapping, Sequence

from warptune.errors import BundleError, InputError
from warptune.internal.bundle import Code
from warptune.internal.cuda import driver, memory
from warptune.internal.cuda.driver import check, cu
from warptune.internal.cuda.modules import Modules, why_unfit
from warptune.internal.cuda.steps import CudaStep, stream_object
from warptune.internal.plan import Launch
from warptune.internal.route import Caller, Picker, Route, Step
from warptune.internal.tensors import HOST, Layout, Memory, is_torch

_PER_THREAD_STREAM = 2  # one handle that names another stream in each thread


class CudaLauncher:
    def __init__(self, code: Code) -> None:
        self._code = code
        reasons = [why_unfit(code, device) for device in range(driver.device_count())]
        if all(reasons):
            raise BundleError(next(iter(reasons), None) or "this machine has no GPU")
        self._first_fit = reasons.index(None)
        self._modules: dict[int, Modules] = {}
        self._workspaces: dict[object, list[Memory]] = {}
        # Keeps a call's launches together, since calls on one stream share its workspace.
        self._lock = threading.RLock()

    def modules(self, device: int) -> Modules:
        with self._lock:
            if device not in self._modules:
                if reason := why_unfit(self._code, device):
                    raise BundleError(reason)
                self._modules[device] = Modules(self._code, device)
            return self._modules[device]

    def device_for(self, layouts: Mapping[str, Layout]) -> int:
        placed = {name: layout.device for name, layout in layouts.items() if layout.device != HOST}
        first = next(iter(placed), None)
        if first is None:
            current = driver.current_device()
            return self._first_fit if current is None else current
        for name, device in placed.items():
            if device != placed[first]:
                raise InputError(name, f"is on GPU {device}, and {first} is on GPU {placed[first]}")
        return placed[first]

    def step(
        self, device: int, module: str, launch: Launch, sizes: Mapping[str, int], pick: Picker
    ) -> Step:
        return CudaStep(self.modules(device).functions[module, launch.kernel], launch, sizes, pick)

    def allocate(self, layout: Layout) -> Memory:
        return memory.allocate(layout)

    def keep(self, tensor: Memory, device: int) -> Memory:
        if tensor.layout.device == HOST:
            return memory.upload(tensor, device)
        return memory.snapshot(tensor)

    def settle(self, route: Route, workspace: int = 0) -> None:
        with driver.on_device(route.device):
            route.run([], workspace, 0)
            check(cu.cuStreamSynchronize(0))

    def caller(self, route: Route, layouts: Sequence[Layout], like: object) -> Caller:
        call = self._device_caller(route)
        if layouts[-1].device == HOST:
            return _staged(call, route.device, layouts)
        return _as_torch_would(call, route) if is_torch(like) else call

    def _device_caller(self, route: Route) -> Caller:
        context = int(driver.primary_context(route.device))

        def call(pointers: list[int], stream: int | None, workspace: int | None) -> None:
            if int(cu.cuCtxGetCurrent()[1] or 0) != context:
                with driver.on_device(route.device):
                    call(pointers, stream, workspace)
                return
            with self._lock:
                if workspace is None and route.workspace_bytes:
                    workspace = self._workspace(route, stream or 0)
                route.run(pointers, workspace or 0, stream or 0)

        return call

    def _workspace(self, route: Route, stream: int) -> int:
        """One for each stream, and for each graph, which may be replayed on any stream."""
        key: tuple[int, ...] = (route.device, stream)
        if stream == _PER_THREAD_STREAM:
            key += (threading.get_ident(),)
        if stream and check(cu.cuStreamIsCapturing(stream_object(stream))):
            key += (-1, int(cu.cuStreamGetCaptureInfo(stream_object(stream))[2]))
        # Outgrown ones stay, as launches in flight and graphs refer to them. Sizes double.
        held = self._workspaces.setdefault(key, [])
        have = held[-1].layout.shape[0] if held else 0
        if have < route.workspace_bytes:
            size = max(route.workspace_bytes, 2 * have)
            held.append(memory.allocate(Layout((size,), "uint8", route.device)))
        return held[-1].pointer


def _as_torch_would(call: Caller, route: Route) -> Caller:
    """On PyTorch's current stream, with workspace from its allocator."""
    torch = sys.modules["torch"]
    options = {"dtype": torch.uint8, "device": torch.device("cuda", route.device)}
    # The public `current_stream` builds an object, which takes longer than the launch.
    current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
        lambda device: torch.cuda.current_stream(device).cuda_stream
    )

    def with_torch(pointers: list[int], stream: int | None, workspace: int | None) -> None:
        if stream is None:
            stream = current_stream(route.device)
            if workspace is None and route.workspace_bytes:
                borrowed = torch.empty(route.workspace_bytes, **options)
                workspace = borrowed.data_ptr()
        call(pointers, stream, workspace)

    return with_torch


def _staged(call: Caller, device: int, layouts: Sequence[Layout]) -> Caller:
    """Host tensors are copied in, and the result is copied out."""

    def with_copies(pointers: list[int], stream: int | None, workspace: int | None) -> None:
        inputs = zip(pointers[:-1], layouts, strict=False)
        copies = [memory.upload(Memory(pointer, layout), device) for pointer, layout in inputs]
        result = memory.allocate(layouts[-1]._replace(device=device))
        with driver.on_device(device):
            call([copy.pointer for copy in (*copies, result)], stream, workspace)
            check(cu.cuStreamSynchronize(stream or 0))
        memory.download(pointers[-1], result)

    return with_copies
