"""The types that operators' fields are made of."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from warptune.errors import InputError
from warptune.internal import normalize
from warptune.internal.dtypes import ALIASES, WORKLOAD_TYPES

MAX_DIMENSION = 2**30

_FACTOR_LIMIT = 2.0**14  # beyond it, float16 has no inputs that give results of unit size


class Model(BaseModel):
    """A frozen model that names the nearest field when it is given an unknown one."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, data: Any) -> Any:
        """A null option is left out. A null size is refused, since it often means any size."""
        if not isinstance(data, Mapping):
            return data
        normalize.refuse_unknown(data, cls.model_fields)
        return {
            name: value
            for name, value in data.items()
            if value is not None or _is_size(cls.model_fields[name].annotation)
        }

    def _normalise(self, **values: object) -> None:
        """Set fields to their canonical values. Only for validators, as the model is frozen."""
        self.__dict__.update(values)


def _is_size(annotation: Any) -> bool:
    """Whether a field of this type holds whole numbers."""
    return annotation is int or any(map(_is_size, get_args(annotation)))


def one_of(*names: str, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    return BeforeValidator(normalize.choice(*names, aliases=aliases))


Dtype = Annotated[
    str,
    one_of(*WORKLOAD_TYPES, aliases=ALIASES),
    WithJsonSchema({"type": "string", "enum": list(WORKLOAD_TYPES)}),
]

Size = Annotated[int, BeforeValidator(lambda value: normalize.whole(value, 1, MAX_DIMENSION))]


def _factor(value: object) -> float:
    number = normalize.real(value)
    if not 1 / _FACTOR_LIMIT <= abs(number) <= _FACTOR_LIMIT:
        raise ValueError(f"must be from 2^-14 to 2^14 in magnitude, not {normalize.shown(value)}")
    return number


Factor = Annotated[float, BeforeValidator(_factor)]
"""A number that multiplies sums of products."""


class Range(Model):
    """A dimension that is known only at run time. Both ends are included."""

    min: Size
    max: Size

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise InputError("min", f"{self.min} is more than max, {self.max}")
        return self

    def __str__(self) -> str:
        return f"{self.min}..{self.max}"


def ends(size: int | Range) -> tuple[int, int]:
    """The least and the greatest value of a dimension."""
    return (size.min, size.max) if isinstance(size, Range) else (size, size)


def _dimension(value: object) -> int | Range:
    if not isinstance(value, Mapping | Range):
        return normalize.whole(value, 1, MAX_DIMENSION)
    try:
        span = Range.model_validate(value)
    except ValidationError as error:
        raise normalize.first_problem(error) from None
    return span.min if span.min == span.max else span


Dimension = Annotated[int | Range, BeforeValidator(_dimension)]
"""A size that may be a range."""
