"""What every template is: knobs, constraints, a default, features, and the program itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from warptune.workloads import Range, Workload

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.function import Function
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import DTYPES
from warptune_compiler.space import ESTIMATE, Config, Knob, ScheduleError
from warptune_compiler.targets import Target

W = TypeVar("W", bound=Workload)
T = TypeVar("T", bound=Target)


@dataclass(frozen=True)
class Arguments:
    """A workload's tensors by name (the result is `out`), and its dynamic dimensions."""

    tensors: Mapping[str, Tensor]
    sizes: Mapping[str, Expr]

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]


class Template(ABC, Generic[W, T]):
    """One way to compute a workload on a target. The workload may have dynamic dimensions."""

    name: ClassVar[str]
    algorithm: ClassVar[str | None] = None  # of a convolution
    exact: ClassVar[bool] = True  # gives the rounded reference on small integers
    tensor_cores: ClassVar[bool] = False  # so float32 runs as TF32

    def __init__(self, workload: W, target: T) -> None:
        self.workload = workload
        self.target = target

    @classmethod
    @abstractmethod
    def applies(cls, workload: Workload, target: T) -> bool:
        """If so, it must have a valid default."""

    def preferred(self) -> bool:
        """The default schedule comes from the first template in its catalogue that says yes."""
        return True

    @property
    @abstractmethod
    def knobs(self) -> Sequence[Knob]:
        """Give every workload the same names, so that schedules and features carry over."""

    @abstractmethod
    def default(self) -> Config: ...

    @abstractmethod
    def why_invalid(self, config: Config) -> str | None: ...

    @abstractmethod
    def features(self, config: Config) -> Mapping[str, float]: ...

    @abstractmethod
    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        """Write the launches. They must be right for every size that `arguments` allows."""

    def alignment(self) -> Mapping[str, int]:
        """Dimensions that allow faster code when they are multiples of these numbers.

        For the dynamic ones among them, `emit` runs twice: once knowing so, and once not.
        """
        return {}

    @cached_property
    def typical(self) -> W:
        """The workload at the fixed sizes that rules and features go by."""
        sizes = {name: span.max for name, span in self.workload.dynamic.items()}
        typical: Any = self.workload.with_sizes(sizes)
        return typical  # type: ignore[no-any-return]

    def fastest(self, candidates: Iterable[Config]) -> Config:
        """The valid candidate with the least estimated time: a default, from a short list."""
        valid = [config for config in candidates if self.why_invalid(config) is None]
        if not valid:
            raise ScheduleError(f"{self.name}: no schedule fits the target's limits")
        return min(valid, key=lambda config: self.features(config)[ESTIMATE])

    def function(self, config: Config, multiples: Mapping[str, int]) -> Function:
        """The program for the sizes that are multiples of `multiples`."""
        b = Builder(self.name)
        sizes = {
            name: _size(b, name, span, multiples.get(name, 1))
            for name, span in self.workload.dynamic.items()
        }
        tensors = {
            spec.name: b.tensor(
                spec.name,
                DTYPES[spec.dtype],
                [sizes[size] if isinstance(size, str) else size for size in spec.shape],
            )
            for spec in (*self.workload.inputs, self.workload.output)
        }
        self.emit(b, Arguments(tensors, sizes), config)
        return b.finish()


def _size(b: Builder, name: str, span: Range, multiple: int) -> Expr:
    low, high = -(-span.min // multiple) * multiple, span.max // multiple * multiple
    return const(low) if low == high else b.size(name, low, high, multiple)
