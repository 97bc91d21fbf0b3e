"""A loaded bundle, as a function of tensors."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from warptune import _arguments as arguments
from warptune._binding import BoundPlan, bind_plans
from warptune.errors import BundleError, InputError
from warptune.internal.bundle import Bundle, Manifest
from warptune.internal.cpu import CpuLauncher
from warptune.internal.fast_call import FastCall, decline, fast_call
from warptune.internal.launchers import open_launcher
from warptune.internal.native_call import NativeCall, Split
from warptune.internal.plan import evaluate
from warptune.internal.route import Caller, Launcher, make_route, workspace_layout
from warptune.internal.tensors import (
    DEVICE_ALIGN,
    HOST,
    READERS,
    Layout,
    Memory,
    RawLayout,
    plain_layout,
    result_maker,
)
from warptune.operators.signature import Signature
from warptune.workloads import Workload

_MOST_CASES = 1024


class _Case(NamedTuple):
    """All that follows from the layouts of a call's tensors."""

    call: Caller
    make_result: Callable[[], Any] | None
    bytes: tuple[int, ...]  # of each tensor, the result last
    aligns: tuple[int, ...]
    workspace_bytes: int
    device: int  # of the tensors
    repeat: FastCall


class Kernel:
    """What `load` returns. Call it with its inputs by name. It is safe from several threads."""

    def __init__(
        self,
        manifest: Manifest,
        launcher: Launcher,
        plans: Sequence[BoundPlan],
        bound: Mapping[str, Layout],
    ) -> None:
        self._manifest, self._signature = manifest, manifest.signature
        self._launcher, self._plans, self._bound = launcher, plans, bound
        self._names = tuple(spec.name for spec in self._signature.inputs if spec.name not in bound)
        self._takes_indices = any(name in self._names for name in self._signature.group_indices)
        self._cases: dict[tuple[RawLayout, ...], _Case] = {}
        self._repeat: FastCall = decline  # that of the last call's case

    @property
    def workload(self) -> Workload:
        """Unlike the rest of a kernel, this needs its operator to be installed."""
        return self._manifest.workload

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensors that a call still needs."""
        return self._names

    @property
    def signature(self) -> Signature:
        """All of its tensors, bound or not, and its dynamic dimensions."""
        return self._signature

    @property
    def uses_tf32(self) -> bool:
        """Whether it rounds float32 operands to TF32."""
        return self._manifest.traits.tf32

    @property
    def bound_bytes(self) -> int:
        """The memory that its bound inputs take. What several buckets share counts once."""
        held = (memory for plan in self._plans for memory in plan.ready.values())
        return sum({memory.pointer: memory.layout.bytes for memory in held}.values())

    def __repr__(self) -> str:
        return (
            f"<Kernel {self._signature.description}, taking {', '.join(self._names) or 'nothing'}>"
        )

    def __call__(
        self, *, out: Any = None, stream: Any = None, workspace: Any = None, **inputs: Any
    ) -> Any:
        """Compute the result, into `out` if that is given, and return it."""
        if stream is None and workspace is None and self._repeat(inputs, out):
            return out
        if len(inputs) != len(self._names):
            self._refuse_names(inputs)
        handle = None if stream is None else _stream_handle(stream)
        pointers, layouts = [], []
        for name in self._names:
            if (tensor := inputs.get(name)) is None:
                self._refuse_names(inputs)
            pointer, layout = READERS[type(tensor)](name, tensor, handle or 0)
            pointers.append(pointer)
            layouts.append(layout)
        if out is not None:
            pointer, layout = READERS[type(out)]("out", out, handle or 0)
            layouts.append(layout)
        case = self._cases.get(key := tuple(layouts)) or self._new_case(key, inputs, out)
        if out is None:
            if case.make_result is None:
                raise InputError("out", "is required with DLPack device tensors")
            out = case.make_result()
            pointer = READERS[type(out)]("out", out, 0)[0]
        elif isinstance(out, np.ndarray) and not out.flags.writeable:
            raise InputError("out", "is read-only")
        pointers.append(pointer)
        self._check_addresses(case, pointers)
        if self._takes_indices:
            self._check_group_indices(inputs)
        self._repeat = case.repeat
        case.call(pointers, handle, None if workspace is None else _workspace(case, workspace))
        return out

    def bind(self, **tensors: Any) -> Kernel:
        """A kernel with these inputs fixed: uploaded, packed or transformed now, and only now.

        The tensors are copied, so later changes to them do not reach the kernel.
        """
        arguments.check_names(tensors, self._names, self._bound)
        given = {name: _as_memory(name, tensor) for name, tensor in tensors.items()}
        layouts = {**self._bound, **{name: memory.layout for name, memory in given.items()}}
        sizes = arguments.read_sizes(self._signature, layouts)
        device = self._launcher.device_for(layouts)
        self._check_group_indices(given)
        kept = {name: self._launcher.keep(memory, device) for name, memory in given.items()}
        plans = bind_plans(self._launcher, device, self._plans, kept, sizes)
        bound = {name: layout._replace(device=device) for name, layout in layouts.items()}
        return Kernel(self._manifest, self._launcher, plans, bound)

    def workspace_bytes(self, **sizes: int) -> int:
        """The size that `workspace=` must have, given the dynamic dimensions."""
        arguments.check_ranges(self._signature, sizes)
        sizes |= arguments.read_sizes(self._signature, self._bound)
        for name in self._signature.dynamic.keys() - sizes.keys():
            raise InputError(name, "is required, since the workspace may depend on it")
        chosen = self._plan_for(sizes)
        return workspace_layout(chosen.plan, sizes, chosen.ready)[1]

    def result_shape(self, shapes: Mapping[str, Sequence[Any]]) -> tuple[Any, ...]:
        """From its inputs' shapes. Nothing is checked, so the sizes may be a tracer's symbols."""
        bound = {name: layout.shape for name, layout in self._bound.items()}
        return arguments.result_shape(self._signature, {**bound, **shapes})

    def native_call(self) -> NativeCall:
        """For hosts that call it from C, with its remaining inputs, its result and its sizes."""
        names, device = (*self._names, "out"), self._launcher.device_for(self._bound)
        split = Split.of(self.workload, names, on_gpu=device != HOST)
        sizes = list(self._signature.dynamic)
        return NativeCall(self._launcher, device, self._plans, names, sizes, split)

    def _check_group_indices(self, tensors: Mapping[str, Any]) -> None:
        for name, group_size in self._signature.group_indices.items():
            if name in tensors:
                arguments.check_group_indices(name, _as_memory(name, tensors[name]), group_size)

    def _plan_for(self, sizes: Mapping[str, int]) -> BoundPlan:
        for each in self._plans:
            if evaluate(each.plan.when, sizes):
                return each
        raise BundleError(f"the bundle is damaged: it has no launch plan for {dict(sizes)}")

    def _refuse_names(self, inputs: Mapping[str, Any]) -> None:
        arguments.check_names(inputs, self._names, self._bound)
        missing = next(name for name in self._names if inputs.get(name) is None)
        raise InputError(missing, "is required")

    def _new_case(self, key: tuple[RawLayout, ...], inputs: Mapping[str, Any], out: Any) -> _Case:
        names = (*self._names, "out")
        passed = {name: plain_layout(name, raw) for name, raw in zip(names, key, strict=False)}
        home = _common_device(passed)
        layouts = {**self._bound, **passed}
        sizes = arguments.read_sizes(self._signature, layouts)
        shape = self.result_shape({name: layout.shape for name, layout in passed.items()})
        result = passed.setdefault("out", Layout(shape, self._signature.output.dtype, home))
        chosen, device = self._plan_for(sizes), self._launcher.device_for(layouts)
        route = make_route(self._launcher, device, chosen.plan, sizes, names, chosen.ready)
        like = next((inputs[name] for name in self._names), out)
        case = _Case(
            self._launcher.caller(route, list(passed.values()), like),
            result_maker(like, result),
            tuple(layout.bytes for layout in passed.values()),
            tuple(
                layout.item_bytes if home == HOST else DEVICE_ALIGN for layout in passed.values()
            ),
            route.workspace_bytes,
            device,
            self._fast_call(chosen, sizes, {"out": out, **inputs}),
        )
        if len(self._cases) >= _MOST_CASES:
            self._cases.clear()
        self._cases[key] = case
        return case

    def _fast_call(
        self, plan: BoundPlan, sizes: Mapping[str, int], tensors: Mapping[str, Any]
    ) -> FastCall:
        if self._takes_indices or not isinstance(self._launcher, CpuLauncher):
            return decline
        return fast_call(self._launcher, plan, sizes, tensors)

    def _check_addresses(self, case: _Case, pointers: Sequence[int]) -> None:
        start = pointers[-1]
        end = start + case.bytes[-1]
        if start % case.aligns[-1]:
            raise InputError("out", f"must be aligned to {case.aligns[-1]} bytes")
        for name, pointer, size, align in zip(
            self._names, pointers, case.bytes, case.aligns, strict=False
        ):
            if pointer % align:
                raise InputError(name, f"must be aligned to {align} bytes")
            if pointer < end and start < pointer + size:
                raise InputError("out", f"overlaps {name}")


def load(source: bytes | str | os.PathLike[str]) -> Kernel:
    """Load a bundle from a path or from its bytes. A bundle is code: trust its source."""
    bundle = Bundle.read(bytes(source) if isinstance(source, bytearray | memoryview) else source)
    plans = [BoundPlan(plan, {}) for plan in bundle.manifest.plans]
    return Kernel(bundle.manifest, open_launcher(bundle.code), plans, {})


def _stream_handle(stream: Any) -> int:
    """From a handle, or from the stream object of PyTorch, CuPy or cuda-python."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    try:
        return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    except (TypeError, ValueError):
        raise InputError("stream", f"{type(stream).__name__} is not a CUDA stream") from None


def _as_memory(name: str, tensor: Any) -> Memory:
    pointer, raw = READERS[type(tensor)](name, tensor, 0)
    return Memory(pointer, plain_layout(name, raw), tensor)


def _workspace(case: _Case, tensor: Any) -> int:
    memory = _as_memory("workspace", tensor)
    if memory.layout.dtype != "uint8" or memory.layout.bytes < case.workspace_bytes:
        raise InputError("workspace", f"must be uint8, of at least {case.workspace_bytes} bytes")
    if memory.layout.device != case.device:
        raise InputError("workspace", "must be on the device that the kernel runs on")
    if case.device != HOST and memory.pointer % DEVICE_ALIGN:
        raise InputError("workspace", f"must be aligned to {DEVICE_ALIGN} bytes")
    if isinstance(tensor, np.ndarray) and not tensor.flags.writeable:
        raise InputError("workspace", "is read-only")
    return memory.pointer


def _common_device(layouts: Mapping[str, Layout]) -> int:
    first = next(iter(layouts), None)
    for name, layout in layouts.items():
        if first is not None and layout.device != layouts[first].device:
            raise InputError(name, f"is not on the same device as {first}")
    return HOST if first is None else layouts[first].device
