"""A compiled graph at run time: its code, and the packed weights of each module that runs it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from warptune.torch._binding import BoundLayer, LayerKernel
from warptune.torch._choosing import Decision
from warptune.torch._copy_on_write import unmarked
from warptune.torch._cuda_graphs import Code, Replayed
from warptune.torch._lowering import address_table
from warptune.torch._watching import UncheckedWeightsError, Version, require_originals, versions_of


@dataclass(frozen=True)
class Program:
    """Inductor's code for a graph. With kernels, it takes their table after its other inputs."""

    code: Code
    kept: list[int]  # the positions of the graph's inputs that it takes
    kernels: list[LayerKernel]
    parameters: Collection[int]  # the positions of parameters and buffers
    replayed_on: torch.device | None  # if it runs as a CUDA graph


class Binding:
    """A program with one module's weights."""

    def __init__(
        self, program: Program, inputs: Sequence[Any], packed: Mapping[int, Version]
    ) -> None:
        """`packed` has the version of each input that the kernels pack, by its position."""
        read = [inputs[i] for i in program.kept if i in program.parameters]
        require_originals(read)
        self.versions = list(packed.values())
        self.layers: list[BoundLayer] = [each.bind(inputs, packed) for each in program.kernels]
        self.packed_bytes = {id(inputs[i]): inputs[i].nbytes for i in packed}
        self.read = set(map(id, read))
        self.tables = [address_table(self.layers)] if self.layers else []
        self.code = program.code
        if program.replayed_on:
            in_place = {at for at, i in enumerate(program.kept) if i in program.parameters}
            self.code = Replayed(program.code, {*in_place, len(program.kept)}, program.replayed_on)


class CompiledGraph:
    """Runs a program, once it has checked that the packed weights are those of this call.

    After any failure of ours, it runs the graph as it was traced.
    """

    _boxed_call = True  # it takes its inputs as one list

    def __init__(self, name: str, original: Code, on_call: Callable[[], object]) -> None:
        self.name, self._original, self._on_call = name, original, on_call
        self.decisions: list[Decision] = []
        self.failure: str | None = None
        self.calls = 0
        self._program: Program | None = None
        self._packed: list[int] = []
        self._bindings = WeakIdKeyDictionary()  # by a parameter: one graph serves many modules
        self._captured: set[Binding] = set()

    @property
    def bindings(self) -> list[Binding]:
        return list(self._bindings.values())

    def use(self, program: Program) -> None:
        self._program = program
        self._packed = sorted({i for each in program.kernels for i in each.positions})

    def release(self) -> None:
        self._program = None
        self._bindings.clear()

    def give_up(self, error: Exception) -> None:
        logging.getLogger("warptune").debug("%s failed", self.name, exc_info=error)
        self.release()
        self.failure = f"{type(error).__name__}: {shorten(str(error), 500)}"
        warnings.warn(f"{self.name} runs on PyTorch's kernels, after {self.failure}", stacklevel=1)

    def __call__(self, inputs: list[Any]) -> Any:
        self.calls += 1
        self._on_call()
        if (program := self._program) is None:
            return self._run_original(inputs)
        try:
            return self._run(program, inputs)
        except UncheckedWeightsError:
            return self._run_original(inputs)
        except Exception as error:
            result = self._run_original(inputs)  # bad input raises its own error here
            self.give_up(error)
            return result

    def _run(self, program: Program, inputs: list[Any]) -> Any:
        torch.get_num_threads()  # in a new thread, this hands PyTorch's count to OpenMP
        anchors = self._packed or program.parameters
        owner: Any = inputs[min(anchors)] if anchors else self
        versions = versions_of([inputs[i] for i in self._packed])
        binding = self._bindings.get(owner)
        if binding is None or binding.versions != versions:
            packed = dict(zip(self._packed, versions, strict=True))
            binding = self._bindings[owner] = Binding(program, inputs, packed)
        if self._packed and owner.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured.add(binding)  # the caller's graph will read these weights
        return binding.code(*[unmarked(inputs[i]) for i in program.kept], *binding.tables)

    def _run_original(self, inputs: list[Any]) -> Any:
        require_originals(inputs)
        return self._original(*inputs)
