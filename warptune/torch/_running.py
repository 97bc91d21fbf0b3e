"""Runs a model's regions: from the graphs that were prepared, or else at once in eager mode."""

from __future__ import annotations

import functools
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.nn import Module
from torch.nn.modules.module import _has_any_global_hook
from torch.utils._pytree import tree_leaves

from warptune.fusion.regions import kind_of
from warptune.torch import _caches
from warptune.torch._backend import Backend
from warptune.torch._proxy import Forward
from warptune.torch._watching import require_originals

_MOST_GRAPHS = 512  # of one function. Dynamo's own limit would stop at blocks that cannot share.


def _call(module: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return module.forward(*arguments, **keywords)


class _Entry:
    """Where Dynamo enters one kind of region.

    Dynamo keeps graphs by code object, and the sizes that have varied by its name. So each entry
    has a code object and a name of its own.
    """

    def __init__(self) -> None:
        code = _call.__code__.replace(co_name=f"region_{uuid.uuid4().hex}")
        self.function = FunctionType(code, globals())

    def prepared(self, *inputs: Any) -> Any:
        """Runs the graphs whose guards hold, and all else in eager mode. It compiles nothing."""
        before = set_eval_frame(False)
        try:
            return self.function(*inputs)
        finally:
            set_eval_frame(before)


class Runner:
    """The state of one optimized model."""

    def __init__(self, model: Module, regions: Mapping[Module, str], backend: Backend) -> None:
        self.model, self.regions, self.backend = model, regions, backend
        self.why_off: str | None = None
        self.has_dropped = False
        self.image_sizes: set[Hashable] = set()  # of the examples so far
        self.times_us: list[float] = []  # of the example, before and after
        self.unprepared: Counter[str] = Counter()  # calls that ran in eager, by the region's name
        self._entries: dict[Hashable, _Entry] = {}
        self._compile: Callable[[Any], Any] | None = None
        self._preparing_thread: int | None = None
        weakref.finalize(self, backend.release).atexit = False

    def forward_of(self, module: Module) -> Forward:
        entry = self._entries.setdefault(kind_of(module), _Entry())
        return functools.partial(self._run, module, entry, _caches.layer_index(module))

    @contextmanager
    def preparing(self, dynamic: bool) -> Iterator[None]:
        """Within this, the calling thread's calls compile the graphs that they lack."""
        compile = functools.partial(
            torch.compile, backend=self.backend.for_one_model, dynamic=dynamic or None
        )
        sources = filter(None, (torch.compiler.config.dynamic_sources, _caches.SYMBOLIC_SOURCES))
        self._compile, self._preparing_thread = functools.cache(compile), threading.get_ident()
        try:
            with (
                torch._dynamo.config.patch(
                    specialize_float=True,  # or Dynamo traces twice
                    skip_nnmodule_hook_guards=False,  # or a hook that is added later never runs
                    record_runtime_overhead=False,  # it would cost each block tens of microseconds
                    recompile_limit=_MOST_GRAPHS,
                    accumulated_recompile_limit=8 * _MOST_GRAPHS,
                ),
                torch.compiler.config.patch(dynamic_sources=",".join(sources)),
                shape_config.patch(use_duck_shape=False),  # sizes may be equal by chance
            ):
                yield
        finally:
            self._compile = self._preparing_thread = None

    def _run(
        self, module: Module, entry: _Entry, index: int | None, /, *arguments: Any, **keywords: Any
    ) -> Any:
        if torch.compiler.is_compiling() or self._needs_pytorch(module, (arguments, keywords)):
            self._require_originals(module)
            return module.forward(*arguments, **keywords)
        run: Forward = entry.prepared
        if self._compile and self._preparing_thread == threading.get_ident():
            run, self.backend.name = self._compile(entry.function), self.regions[module]
        calls = self.backend.thread_calls
        graphs_run, was_in_model = calls.count, calls.is_in_model
        focused = [] if index is None else _caches.focus((*arguments, *keywords.values()), index)
        calls.is_in_model = True
        try:
            # With these keys, a graph's guards do not tell inference mode from `no_grad`.
            with (
                torch.set_grad_enabled(False),
                torch._C._AutoDispatchBelowAutograd(),
                torch._C._IncludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView),
            ):
                result = run(module, arguments, keywords)
        finally:
            calls.is_in_model = was_in_model
            for each in focused:
                each.restore()
        if calls.count == graphs_run:
            self.unprepared[self.regions[module]] += 1
            self._require_originals(module)
        return result

    def _needs_pytorch(self, module: Module, inputs: Any) -> bool:
        if self.why_off or self.model.training or module.training or _is_traced():
            return True
        if _has_any_global_hook():  # Dynamo has no guard for these
            return True
        if not torch.is_grad_enabled():
            return False
        values = (*module.parameters(), *tree_leaves(inputs))
        return any(isinstance(each, torch.Tensor) and each.requires_grad for each in values)

    def _require_originals(self, module: Module) -> None:
        if self.has_dropped:
            require_originals(module.parameters())


def _is_traced() -> bool:
    """Whether something records or transforms operators. It would not see our kernels."""
    return bool(
        torch.jit.is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    )
