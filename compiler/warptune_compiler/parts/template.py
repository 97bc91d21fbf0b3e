"""What every template is: knobs, constraints, a default, features, and the program itself."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from warptune.internal.integers import round_up
from warptune.operators.workload import KernelTraits
from warptune.workloads import Range, Workload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.function import Function
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import DTYPES
from warptune_compiler.space import ESTIMATE, Config, Knob, ScheduleError, Value
from warptune_compiler.targets import Target

W = TypeVar("W", bound=Workload)
T = TypeVar("T", bound=Target)
Choices = Mapping[str, Sequence[Value]]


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
    operators: ClassVar[tuple[type[Workload], ...]]  # those that it serves
    algorithm: ClassVar[str | None] = None  # of a convolution
    exact: bool = True  # gives the rounded reference on small integers
    takes_8_bits: ClassVar[bool] = False  # weights or activations in int8 or fp8
    tensor_cores: ClassVar[bool] = False  # so float32 runs as TF32

    def __init__(self, workload: W, target: T) -> None:
        self.workload: W = workload
        self.target: T = target

    @classmethod
    def applies(cls, workload: W, target: T) -> bool:
        """Whether it takes this workload of one of its operators. If so, it has a valid default."""
        return True

    @property
    def traits(self) -> KernelTraits:
        tf32 = self.tensor_cores and self.workload.dtype == "float32"
        return KernelTraits(algorithm=self.algorithm, tf32=tf32)

    def preferred(self) -> bool:
        """The default schedule comes from the first template in its catalogue that says yes."""
        return True

    @abstractmethod
    def choices(self) -> Choices:
        """Give every workload the same names, so that schedules and features carry over."""

    @cached_property
    def knobs(self) -> Sequence[Knob]:
        return tuple(Knob(name, tuple(values)) for name, values in self.choices().items())

    @abstractmethod
    def choose_default(self) -> Config: ...

    def default(self) -> Config:
        return self._default

    @cached_property
    def _default(self) -> Config:
        return self.choose_default()

    @abstractmethod
    def why_invalid(self, config: Config) -> str | None: ...

    @abstractmethod
    def features(self, config: Config) -> Mapping[str, float]: ...

    @abstractmethod
    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        """Write the launches. They must be right for every size that `arguments` allows."""

    def flops(self, config: Config) -> int:
        """The operations of the products that the kernel really computes, at the largest sizes."""
        return self.workload.flops

    def alignment(self) -> Mapping[str, int]:
        """Dimensions that allow faster code when they are multiples of these numbers.

        For the dynamic ones among them, `emit` runs twice: once knowing so, and once not.
        """
        return {}

    def combinations(self, **candidates: Iterable[Value]) -> list[Config]:
        """The valid combinations of a short list of values for some knobs.

        A value not on offer becomes the nearest that is. Other knobs take their first value.
        """
        choices = {
            knob.name: dict.fromkeys(map(knob.nearest, candidates.get(knob.name, knob.values[:1])))
            for knob in self.knobs
        }
        return [config for config in grid(**choices) if self.why_invalid(config) is None]

    def least_estimated(self, configs: Iterable[Config]) -> Config:
        best = min(configs, key=lambda config: self.features(config)[ESTIMATE], default=None)
        if best is None:
            raise ScheduleError(f"{self.name}: no schedule fits the target's limits")
        return best

    def fastest(self, **candidates: Iterable[Value]) -> Config:
        """The combination with the least estimated time: a default, from a short list."""
        return self.least_estimated(self.combinations(**candidates))

    def function(self, config: Config, multiples: Mapping[str, int]) -> Function:
        """The program for the sizes that are multiples of `multiples`."""
        b = Builder(self.name)
        self.emit(b, self._declare(b, multiples), config)
        return b.finish()

    def sketch(self, multiples: Mapping[str, int] | None = None) -> Arguments:
        """Arguments that belong to no function, for rules and features to look at."""
        return self._declare(Builder(self.name), multiples or {})

    def _declare(self, b: Builder, multiples: Mapping[str, int]) -> Arguments:
        sizes = {
            name: _size(b, name, span, multiples.get(name, 1))
            for name, span in self.workload.dynamic.items()
        }
        tensors = {
            spec.name: b.tensor(spec.name, DTYPES[spec.dtype], spec.shape_at(sizes))
            for spec in (*self.workload.inputs, self.workload.output)
        }
        return Arguments(tensors, sizes)


def _size(b: Builder, name: str, span: Range, multiple: int) -> Expr:
    low, high = round_up(span.min, multiple), span.max // multiple * multiple
    if low > high:
        return _size(b, name, span, 1)
    return const(low) if low == high else b.size(name, low, high, multiple)


def covering(size: int, values: Sequence[int]) -> tuple[int, ...]:
    """The rising `values` up to the first that reaches `size`. Larger ones would only waste."""
    return tuple(v for i, v in enumerate(values) if i == 0 or values[i - 1] < size)


def grid(**choices: Iterable[Value]) -> Iterator[dict[str, Value]]:
    """Every combination."""
    for values in itertools.product(*choices.values()):
        yield dict(zip(choices, values, strict=True))
