"""What every operator's workload is, and all that the rest of warptune asks of one."""

from __future__ import annotations

import hashlib
import json
import math
import operator
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, GetCoreSchemaHandler, ValidationError, model_validator

from warptune.errors import InputError
from warptune.internal import normalize
from warptune.internal.dtypes import ERROR_BOUNDS, ITEM_BYTES
from warptune.operators.fields import Dtype, Model, Range, ends
from warptune.operators.registry import operators
from warptune.operators.signature import Signature, TensorSpec

MAX_ELEMENTS = 2**36  # of one tensor

Tensors = Mapping[str, NDArray[Any]]
Exact = NDArray[np.float64]
InputKind = Literal["real", "integer"]
"""With `integer` inputs every sum is exact in float32, in any order."""


class RangeRule(NamedTuple):
    """How a dimension's range is split into buckets."""

    smallest_tile: int = 16  # sizes below this are alike to a kernel
    one_is_apart: bool = False  # whether the size 1 deserves a bucket of its own
    one_is_alone: bool = False  # whether it gets one however wide the range is


@dataclass(frozen=True)
class KernelTraits:
    """What is known of how one kernel computes its workload."""

    error: float | None = None  # as measured against the reference
    algorithm: str | None = None
    tf32: bool = False


class Workload(Model):
    """An operator with its sizes and types. Equal ones compare equal, however they are spelled."""

    op: str
    dtype: Dtype
    max_error: Annotated[float, Field(gt=0, lt=1)] | None = None
    constants: tuple[str, ...] = Field(default=())
    cold_weights: bool = False
    """Time a CPU kernel with constants that are not in the caches, as a large model meets them."""

    constraints: ClassVar[tuple[str, ...]] = ("max_error", "cold_weights")
    """Fields that limit how the result is computed, and do not change it. See `accepts`."""
    batch_is_optional: ClassVar[bool] = False
    major_fields: ClassVar[tuple[str, ...]] = ()
    """Fields across whose values schedules carry over badly."""

    # What an operator must define.

    @property
    @abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    @abstractmethod
    def output(self) -> TensorSpec: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """Of the direct algorithm, at the largest sizes."""

    @abstractmethod
    def reference(self, tensors: Tensors) -> Exact:
        """The result in float64, for inputs of a fixed workload's shapes."""

    @abstractmethod
    def describe(self) -> str:
        """One line for people."""

    # What an operator may override.

    @property
    def range_rules(self) -> Mapping[str, RangeRule]:
        """The dimensions that may be ranges."""
        return {}

    @property
    def usual_sizes(self) -> Mapping[str, int]:
        """Of every range, if one schedule is to be tuned there and to serve the whole of them."""
        return {}

    @property
    def independent_dimensions(self) -> tuple[str, ...]:
        """Those along which cutting the tensors short leaves the rest of the result as it is."""
        return ()

    @property
    def is_exact_on_integers(self) -> bool:
        """Whether `integer` inputs must give the rounded reference, bit for bit."""
        return False

    @property
    def default_constants(self) -> tuple[str, ...]:
        return ()

    @property
    def group_indices(self) -> dict[str, int]:
        """As in `Signature`."""
        return {}

    @property
    def has_8_bit_operand(self) -> bool:
        """If so, only the templates that say `takes_8_bits` are asked whether they apply."""
        return False

    @property
    def canonical(self) -> Workload:
        """The same workload under its operator's main name. Records are matched in this form."""
        return self

    @property
    def family(self) -> str:
        """Workloads of one family have the same templates, so their schedules carry over."""
        return f"{self.op} {self.dtype}"

    @property
    def default_error_bound(self) -> float:
        return ERROR_BOUNDS[self.dtype]

    def draw(
        self, spec: TensorSpec, kind: InputKind, count: int, rng: np.random.Generator
    ) -> NDArray[Any]:
        """`count` random elements, with zero mean, for this input of a fixed workload."""
        if kind == "integer":
            return draw_from((-2, -1, 1, 2), count, rng)
        return rng.standard_normal(count, np.float32)

    def add_hard_cases(self, tensors: Tensors, rng: np.random.Generator) -> None:
        """Edits the drawn `integer` inputs in place, to add what independent draws never reach."""

    def accepts(self, kernel: KernelTraits) -> bool:
        """Whether a kernel, whose error is known, meets the `constraints`."""
        return kernel.error is not None and kernel.error <= self.error_bound

    def assumed_error(self, kernel: KernelTraits) -> float:
        """What a kernel of this workload is held to, where its own error was never measured."""
        return self.error_bound

    def _check(self) -> None:
        """Refuse what the fields allow one by one but not together, and make them canonical."""

    # What follows from the above.

    @property
    def key(self) -> str:
        text = json.dumps(self.stated_fields(), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def error_bound(self) -> float:
        return self.max_error or self.default_error_bound

    @property
    def dynamic(self) -> dict[str, Range]:
        return {name: value for name, value in self if isinstance(value, Range)}

    @property
    def bytes_moved(self) -> int:
        """Every tensor once, at the largest sizes."""
        return sum(map(self._bytes, (*self.inputs, self.output)))

    @property
    def constant_bytes(self) -> int:
        return sum(self._bytes(spec) for spec in self.inputs if spec.name in self.constants)

    @property
    def signature(self) -> Signature:
        return Signature(
            description=self.describe(),
            inputs=self.inputs,
            output=self.output,
            dynamic=self.dynamic,
            constants=self.constants,
            batch_is_optional=self.batch_is_optional,
            group_indices=self.group_indices,
        )

    def with_sizes(self, sizes: Mapping[str, int | Range]) -> Self:
        return type(self).model_validate({**dict(self), **sizes}) if sizes else self

    def to_json(self) -> dict[str, Any]:
        data = self.model_dump(mode="json", exclude_none=True)
        own = {name: data.pop(name) for name in self._own_fields() if name in data}
        return {"op": self.op, **own, **data}

    def stated_fields(self) -> dict[str, Any]:
        """The JSON less every field at its default, so that a new field changes no key."""
        data = self.model_dump(mode="json", exclude_defaults=True, exclude={"constants"})
        if self.constants != self._among_inputs(self.default_constants):
            data["constants"] = list(self.constants)
        return {"op": self.op, **data}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        """As a field's type, `Workload` itself stands for any registered operator."""
        if cls is not Workload:
            return handler(source)
        union = reduce(operator.or_, operators().values())
        return handler.generate_schema(Annotated[union, BeforeValidator(parse_workload)])

    @classmethod
    def _own_fields(cls) -> list[str]:
        """Those that JSON puts first: the sizes, before the types and options."""
        return [name for name in cls.model_fields if name not in Workload.model_fields]

    @model_validator(mode="after")
    def _canonical(self) -> Self:
        self._check()
        for name in self.dynamic.keys() - self.range_rules.keys():
            raise InputError(name, "must be a fixed size")
        for spec in (*self.inputs, self.output):
            if (count := self._elements(spec)) > MAX_ELEMENTS:
                cause = f"tensor {spec.name} has {count} elements, and the limit is {MAX_ELEMENTS}"
                raise InputError(self._largest_field(), cause)
        if self.max_error == self.default_error_bound:
            self._normalise(max_error=None)
        self._normalise(constants=self._constants())
        return self

    def _constants(self) -> tuple[str, ...]:
        names = [spec.name for spec in self.inputs]
        for name in self.constants:
            if name not in names:
                cause = f"{normalize.shown(name)} is not one of {', '.join(names)}"
                raise InputError("constants", cause)
        given = "constants" in self.model_fields_set
        return self._among_inputs(self.constants if given else self.default_constants)

    def _among_inputs(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.inputs if spec.name in names)

    def _axes(self, *names: str) -> tuple[int | str, ...]:
        """These dimensions, as a `TensorSpec` has them."""
        return tuple(
            name if isinstance(size := getattr(self, name), Range) else size for name in names
        )

    def _most(self, name: str) -> int:
        return ends(getattr(self, name))[1]

    def _elements(self, spec: TensorSpec) -> int:
        """At the largest sizes."""
        largest = {name: self._most(name) for name in self.dynamic}
        return int(math.prod(spec.shape_at(largest)))

    def _bytes(self, spec: TensorSpec) -> int:
        return self._elements(spec) * ITEM_BYTES[spec.dtype]

    def _largest_field(self) -> str:
        return max((name for name, value in self if isinstance(value, int | Range)), key=self._most)


def draw_from(values: tuple[int, ...], count: int, rng: np.random.Generator) -> NDArray[np.float32]:
    return np.array(values, np.float32)[rng.integers(len(values), size=count, dtype=np.uint8)]


def parse_workload(data: object) -> Workload:
    """A workload from its JSON object."""
    if isinstance(data, Workload):
        return data
    if not isinstance(data, Mapping):
        raise InputError("workload", 'must be an object, such as {"op": "gemv", ...}')
    if data.get("op") is None:
        raise InputError("op", f"is required: one of {', '.join(operators())}")
    try:
        op = normalize.choice(*operators())(data["op"])
    except ValueError as error:
        raise InputError("op", str(error)) from None
    kind: type[Workload] = operators()[op]
    try:
        return kind.model_validate({**data, "op": op})
    except ValidationError as error:
        raise normalize.first_problem(error) from None
