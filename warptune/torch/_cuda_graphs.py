"""Replays compiled code as one CUDA graph, which is what `mode="reduce-overhead"` asks for.

Inductor's own capture cannot be used: it knows nothing of the packed weights, whose addresses a
graph holds. The graphs here belong to one set of packed weights, and go when those do.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch

from warptune.torch._memory import elements_of

Code = Callable[..., Any]

_MOST_GRAPHS = 16  # each keeps its own inputs and intermediate results
_MOST_REMEMBERED = 1024


def can_capture(graph: torch.fx.Graph) -> bool:
    """Whether all of its work is on one GPU, and no size depends on the data."""
    devices = set()
    for node in graph.nodes:
        if node.meta.get("unbacked_bindings"):
            return False
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            is_number = value.is_cpu and not value.ndim and node.op != "placeholder"
            devices |= set() if is_number else {value.device}
    return [each.type for each in devices] == ["cuda"]


def capture(call: Callable[[], Any], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph of a call, and the result that each replay overwrites."""
    with torch.cuda.device(device), torch.inference_mode(False), torch.no_grad():
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            call()  # libraries set themselves up on a stream's first use
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return graph, call()


class Replayed:
    """Runs `code`, from a graph once the same sizes come a second time.

    The inputs at `in_place` are read where they lie. The others, and the results, are copied.
    """

    def __init__(self, code: Code, in_place: Collection[int], device: torch.device) -> None:
        self._code, self._in_place, self._device = code, in_place, device
        self._seen: set[Hashable] = set()
        self._graphs: dict[Hashable, Code] = {}
        self._lock = threading.Lock()  # a graph has one set of buffers

    def __call__(self, *inputs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._code(*inputs)
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        key = stream, *(_key(each, i in self._in_place) for i, each in enumerate(inputs))
        with self._lock:
            if key in self._seen and key not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
                self._graphs[key] = self._record(inputs)
            if len(self._seen) >= _MOST_REMEMBERED:
                self._seen.clear()
            self._seen.add(key)
            return self._graphs.get(key, self._code)(*inputs)

    def _record(self, inputs: Sequence[Any]) -> Code:
        try:
            return _Recording(self._code, inputs, self._in_place, self._device)
        except RuntimeError as error:
            warnings.warn(f"the model runs without a CUDA graph: {error}", stacklevel=1)
            return self._code


class _Recording:
    def __init__(
        self, code: Code, inputs: Sequence[Any], in_place: Collection[int], device: torch.device
    ) -> None:
        tensors = [i for i, each in enumerate(inputs) if isinstance(each, torch.Tensor)]
        self._copied = [i for i in tensors if i not in in_place]
        with torch.inference_mode(False), torch.no_grad():
            self._buffers = [elements_of(inputs[i]).clone() for i in self._copied]
            own = list(inputs)
            for i, buffer in zip(self._copied, self._buffers, strict=True):
                own[i] = buffer.as_strided(inputs[i].shape, inputs[i].stride())
        self._graph, self._results = capture(lambda: code(*own), device)
        results = [each for each in self._results if isinstance(each, torch.Tensor)]
        self._storages = {_storage(each): _flat_storage(each) for each in results}
        if any(_storage(own[i]) in self._storages for i in tensors if own[i].numel()):
            raise RuntimeError("it returns a view of an input")

    def __call__(self, *inputs: Any) -> list[Any]:
        if self._copied:
            torch._foreach_copy_(self._buffers, [elements_of(inputs[i]) for i in self._copied])
        self._graph.replay()
        copies = {key: flat.clone() for key, flat in self._storages.items()}
        return [
            copies[_storage(each)].as_strided(each.shape, each.stride(), each.storage_offset())
            if isinstance(each, torch.Tensor)
            else each
            for each in self._results
        ]


def _key(value: Any, is_in_place: bool) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return value  # type: ignore[no-any-return]
    return value.data_ptr() if is_in_place else (value.shape, value.stride())


def _flat_storage(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage. Results that are views of one tensor must stay so."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _storage(tensor: torch.Tensor) -> tuple[int, torch.dtype]:
    return torch._C._data_address(tensor), tensor.dtype
