"""What can be tuned. Equal workloads compare equal, and have one key, however they are spelled."""

from __future__ import annotations

import hashlib
import json
import math
import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from warptune.errors import InputError
from warptune.internal import normalize
from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.files import read_json
from warptune.internal.integers import cdiv

__all__ = [
    "BatchMatmul",
    "Conv2d",
    "Gemv",
    "Quant",
    "Range",
    "TensorSpec",
    "Workload",
    "parse_workload",
    "read_workloads",
]

MAX_DIMENSION = 2**30
MAX_ELEMENTS = 2**36  # of one tensor
MAX_GEMV_ROWS = 64
_ERROR_BOUNDS = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            normalize.refuse_unknown(data, cls.model_fields)
        return data

    def _normalise(self, **values: object) -> None:
        """For validators only: the model is not yet in anyone's hands."""
        self.__dict__.update(values)


_Size = Annotated[int, BeforeValidator(lambda value: normalize.whole(value, 1, MAX_DIMENSION))]


class Range(_Model):
    """A dimension that is known only at run time. Both ends are included."""

    min: _Size
    max: _Size

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise InputError("min", f"{self.min} is more than max, {self.max}")
        return self

    def __str__(self) -> str:
        return f"{self.min}..{self.max}"


def _dimension(value: object) -> int | Range:
    if not isinstance(value, Mapping | Range):
        return normalize.whole(value, 1, MAX_DIMENSION)
    try:
        span = Range.model_validate(value)
    except ValidationError as error:
        raise normalize.first_problem(error) from None
    return span.min if span.min == span.max else span


def _one_of(*names: str, aliases: Mapping[str, str] | None = None) -> BeforeValidator:
    return BeforeValidator(normalize.choice(*names, aliases=aliases))


def _pair(low: int, high: int) -> BeforeValidator:
    return BeforeValidator(normalize.pair(low, high), json_schema_input_type=int | tuple[int, int])


_Dimension = Annotated[int | Range, BeforeValidator(_dimension)]


class TensorSpec(NamedTuple):
    """An input or the result. A name in the shape stands for that dynamic dimension."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


class _Workload(_Model):
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"],
        _one_of(*_ERROR_BOUNDS, aliases=normalize.DTYPE_ALIASES),
    ]
    bias: bool = False
    activation: Annotated[
        Literal["none", "relu", "silu", "gelu"],
        _one_of("none", "relu", "silu", "gelu", aliases={"swish": "silu", "gelu_tanh": "gelu"}),
    ] = "none"
    allow_tf32: bool = False
    max_error: Annotated[float, Field(gt=0, lt=1)] | None = None
    constants: tuple[str, ...] = Field(default=())

    @property
    @abstractmethod
    def output(self) -> TensorSpec: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """Of the direct algorithm, at the largest sizes."""

    @abstractmethod
    def _check(self) -> None:
        """Refuse what the fields allow one by one but not together."""

    @abstractmethod
    def _operands(self) -> tuple[TensorSpec, ...]: ...

    @abstractmethod
    def _weights(self) -> tuple[str, ...]:
        """The operands that are constants by default."""

    @abstractmethod
    def _bias_size(self) -> int | str: ...

    @abstractmethod
    def _outline(self) -> str: ...

    @model_validator(mode="after")
    def _canonical(self) -> Self:
        self._check()
        for spec in (*self.inputs, self.output):
            if (count := self._elements(spec)) > MAX_ELEMENTS:
                cause = f"tensor {spec.name} has {count} elements, and the limit is {MAX_ELEMENTS}"
                raise InputError(self._largest_field(), cause)
        self._normalise(allow_tf32=self.allow_tf32 and self.dtype == "float32")
        if self.max_error == self.default_error_bound:
            self._normalise(max_error=None)
        self._normalise(constants=self._constants())
        return self

    def _constants(self) -> tuple[str, ...]:
        names = [spec.name for spec in self.inputs]
        given = "constants" in self.model_fields_set
        for name in self.constants:
            if name not in names:
                cause = f"{normalize.shown(name)} is not one of {', '.join(names)}"
                raise InputError("constants", cause)
        chosen = self.constants if given else (*self._weights(), "bias")
        return tuple(name for name in names if name in chosen)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        bias = TensorSpec("bias", self.dtype, (self._bias_size(),))
        return (*self._operands(), *[bias] * self.bias)

    @property
    def key(self) -> str:
        text = json.dumps(self.to_json(), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def default_error_bound(self) -> float:
        return _ERROR_BOUNDS["float16" if self.allow_tf32 else self.dtype]

    @property
    def error_bound(self) -> float:
        return self.max_error or self.default_error_bound

    @property
    def dynamic(self) -> dict[str, Range]:
        return {name: value for name, value in self if isinstance(value, Range)}

    @property
    def bytes_moved(self) -> int:
        """Every tensor once, at the largest sizes."""
        specs = (*self.inputs, self.output)
        return sum(self._elements(spec) * ITEM_BYTES[spec.dtype] for spec in specs)

    def with_sizes(self, sizes: Mapping[str, int | Range]) -> Self:
        return type(self).model_validate({**dict(self), **sizes}) if sizes else self

    def to_json(self) -> dict[str, Any]:
        data = self.model_dump(mode="json", exclude_none=True)
        shared = {name: data.pop(name) for name in _Workload.model_fields if name in data}
        return {**data, **shared}

    def describe(self) -> str:
        """One line for people."""
        extras = ["tf32"] * self.allow_tf32 + ["bias"] * self.bias
        extras += [self.activation] * (self.activation != "none")
        return " +".join([f"{self._outline()} {self.dtype}", *extras])

    def _axes(self, *names: str) -> tuple[int | str, ...]:
        return tuple(
            name if isinstance(size := getattr(self, name), Range) else size for name in names
        )

    def _most(self, size: int | str) -> int:
        value: int | Range = getattr(self, size) if isinstance(size, str) else size
        return value.max if isinstance(value, Range) else value

    def _elements(self, spec: TensorSpec) -> int:
        return math.prod(map(self._most, spec.shape))

    def _largest_field(self) -> str:
        return max((name for name, value in self if isinstance(value, int | Range)), key=self._most)


class _Product(_Workload):
    def _matrices(self, layout: str) -> tuple[TensorSpec, TensorSpec]:
        a = ("m", "k") if layout[0] == "n" else ("k", "m")
        b = ("k", "n") if layout[1] == "n" else ("n", "k")
        return (
            TensorSpec("a", self.dtype, self._axes("batch", *a)),
            TensorSpec("b", self.dtype, self._axes("batch", *b)),
        )

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", self.dtype, self._axes("batch", "m", "n"))

    @property
    def flops(self) -> int:
        return 2 * self._elements(self.output) * self._most("k")

    def _bias_size(self) -> int | str:
        return self._axes("n")[0]

    def _outline(self) -> str:
        fields = dict(self)
        sizes = "x".join(str(fields[name]) for name in ("batch", "m", "n", "k"))
        return f"{fields['op']} {sizes} {fields['layout']}"


class BatchMatmul(_Product):
    op: Literal["batch_matmul"] = "batch_matmul"
    batch: _Dimension = 1
    m: _Dimension
    n: _Dimension
    k: _Dimension
    layout: Annotated[Literal["nt", "nn", "tn", "tt"], _one_of("nt", "nn", "tn", "tt")] = "nt"

    def _check(self) -> None:
        pass

    def _operands(self) -> tuple[TensorSpec, ...]:
        return self._matrices(self.layout)

    def _weights(self) -> tuple[str, ...]:
        return ()


class Quant(_Model):
    """Four-bit weights, as checkpoints store them."""

    format: Annotated[
        Literal["mlc", "gptq", "gptq_v2", "awq"], _one_of("mlc", "gptq", "gptq_v2", "awq")
    ]
    group_size: Annotated[int, BeforeValidator(lambda v: normalize.whole(v, -1, MAX_DIMENSION))]

    @model_validator(mode="before")
    @classmethod
    def _not_reordered(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for name in ("g_idx", "desc_act"):
            if data.get(name) not in (None, False):
                raise InputError(name, "reordered groups (g_idx) are not supported")
        return {name: value for name, value in data.items() if name not in ("g_idx", "desc_act")}

    @model_validator(mode="after")
    def _whole_words(self) -> Self:
        if self.group_size != -1 and (self.group_size < 8 or self.group_size % 8):
            raise InputError("group_size", "must be a multiple of 8, or -1 for one group")
        return self


class Gemv(_Product):
    op: Literal["gemv"] = "gemv"
    batch: _Size = 1
    m: _Dimension = 1
    n: _Dimension
    k: _Dimension
    layout: Annotated[Literal["nt", "nn"], _one_of("nt", "nn")] = "nt"
    quant: Quant | None = None

    @property
    def group_size(self) -> int:
        """How many weights along k share a scale."""
        whole = self.quant is None or self.quant.group_size == -1
        return self._most("k") if whole or self.quant is None else self.quant.group_size

    @property
    def groups(self) -> int:
        return cdiv(self._most("k"), self.group_size)

    def _check(self) -> None:
        if self._most("m") > MAX_GEMV_ROWS:
            raise InputError("m", f"a gemv has at most {MAX_GEMV_ROWS} rows; use batch_matmul")
        if self.quant is not None:
            self._check_quant(self.quant)

    def _check_quant(self, quant: Quant) -> None:
        if self.batch != 1:
            raise InputError("batch", "must be 1 with quant")
        for name in ("n", "k"):
            if name in self.dynamic:
                raise InputError(name, "must be fixed with quant")
        packed = {"mlc": "k" * (quant.group_size == -1), "awq": "n"}.get(quant.format, "kn")
        for name in packed:
            if self._most(name) % 8:
                raise InputError(
                    name, f"{quant.format} packs it by 8, so it must be a multiple of 8"
                )
        if quant.format != "mlc":
            self._normalise(layout="nt")
        if self.group_size == self.k or (quant.format != "mlc" and self.groups == 1):
            self._normalise(quant=Quant(format=quant.format, group_size=-1))

    def _operands(self) -> tuple[TensorSpec, ...]:
        a, b = self._matrices(self.layout)
        if self.quant is None:
            return a, b
        n, k, groups = self._most("n"), self._most("k"), self.groups
        if self.quant.format == "mlc":
            order = 1 if self.layout == "nt" else -1
            return (
                a,
                TensorSpec("qweight", "int32", (n, groups * self.group_size // 8)[::order]),
                TensorSpec("scales", self.dtype, (n, groups)[::order]),
            )
        return (
            a,
            TensorSpec(
                "qweight", "int32", (k, n // 8) if self.quant.format == "awq" else (k // 8, n)
            ),
            TensorSpec("scales", self.dtype, (groups, n)),
            TensorSpec("qzeros", "int32", (groups, n // 8)),
        )

    def _weights(self) -> tuple[str, ...]:
        return ("b", "qweight", "scales", "qzeros") if self.batch == 1 else ()

    def _outline(self) -> str:
        quant = f" {self.quant.format}/{self.quant.group_size}" if self.quant else ""
        return super()._outline() + quant


class Conv2d(_Workload):
    op: Literal["conv2d"] = "conv2d"
    batch: _Dimension = 1
    height: _Size
    width: _Size
    in_channels: _Size
    out_channels: _Size
    kernel: Annotated[tuple[int, int], _pair(1, 1024)] = (3, 3)
    stride: Annotated[tuple[int, int], _pair(1, 1024)] = (1, 1)
    padding: Annotated[tuple[int, int], _pair(0, 1024)] = (0, 0)
    dilation: Annotated[tuple[int, int], _pair(1, 1024)] = (1, 1)
    layout: Annotated[Literal["nhwc", "nchw"], _one_of("nhwc", "nchw")] = "nhwc"
    algorithm: Annotated[
        Literal["auto", "winograd", "implicit_gemm"], _one_of("auto", "winograd", "implicit_gemm")
    ] = "auto"

    @property
    def out_height(self) -> int:
        return self._outputs(0, self.height)

    @property
    def out_width(self) -> int:
        return self._outputs(1, self.width)

    @property
    def why_not_winograd(self) -> InputError | None:
        """The field that rules Winograd out, if one does."""
        for name, needed in (("kernel", 3), ("stride", 1), ("dilation", 1)):
            if (given := getattr(self, name)) != (needed, needed):
                return InputError(name, f"winograd needs {name} {needed}, not {list(given)}")
        return None

    @property
    def output(self) -> TensorSpec:
        shape = self._image(self.out_height, self.out_width, self.out_channels)
        return TensorSpec("out", self.dtype, shape)

    @property
    def flops(self) -> int:
        return 2 * self._elements(self.output) * self.in_channels * math.prod(self.kernel)

    def _outputs(self, axis: int, size: int) -> int:
        reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1
        return (size + 2 * self.padding[axis] - reach) // self.stride[axis] + 1

    def _image(self, height: int, width: int, channels: int) -> tuple[int | str, ...]:
        axes = (height, width, channels) if self.layout == "nhwc" else (channels, height, width)
        return (*self._axes("batch"), *axes)

    def _check(self) -> None:
        for name, outputs in (("height", self.out_height), ("width", self.out_width)):
            if outputs < 1:
                raise InputError("kernel", f"reaches further than the padded {name}")
        if self.algorithm == "winograd" and (reason := self.why_not_winograd):
            raise reason

    def _operands(self) -> tuple[TensorSpec, ...]:
        channels = self.in_channels, self.out_channels
        w = (*self.kernel, *channels) if self.layout == "nhwc" else (*channels[::-1], *self.kernel)
        x = self._image(self.height, self.width, self.in_channels)
        return TensorSpec("x", self.dtype, x), TensorSpec("w", self.dtype, w)

    def _weights(self) -> tuple[str, ...]:
        return ("w",)

    def _bias_size(self) -> int | str:
        return self.out_channels

    def _outline(self) -> str:
        words = [
            f"conv2d {self.batch}x{self.height}x{self.width}",
            f"{self.in_channels}->{self.out_channels} {self.kernel[0]}x{self.kernel[1]}",
        ]
        for name, plain in (("stride", 1), ("padding", 0), ("dilation", 1)):
            h, w = getattr(self, name)
            words += [f"{name[0]}{h}" + f",{w}" * (h != w)] * ((h, w) != (plain, plain))
        return " ".join([*words, self.layout, *[self.algorithm] * (self.algorithm != "auto")])


Workload = BatchMatmul | Gemv | Conv2d

_OPERATORS: dict[str, type[Workload]] = {
    "batch_matmul": BatchMatmul,
    "gemv": Gemv,
    "conv2d": Conv2d,
}


def parse_workload(data: object) -> Workload:
    """A workload from its JSON object. A null is as good as leaving the field out."""
    if isinstance(data, Workload):
        return data
    if not isinstance(data, Mapping):
        raise InputError("workload", 'must be an object, such as {"op": "gemv", ...}')
    fields = {name: value for name, value in data.items() if value is not None}
    if "op" not in fields:
        raise InputError("op", f"is required: one of {', '.join(_OPERATORS)}")
    try:
        op = normalize.choice(*_OPERATORS)(fields["op"])
    except ValueError as error:
        raise InputError("op", str(error)) from None
    try:
        return _OPERATORS[op].model_validate({**fields, "op": op})
    except ValidationError as error:
        raise normalize.first_problem(error) from None


def read_workloads(path: str | os.PathLike[str]) -> list[Workload]:
    """The workloads in a JSON file, which holds one or a list."""
    data = read_json(path)
    if not isinstance(data, list):
        return [parse_workload(data)]
    if not data:
        raise InputError(os.fspath(path), "holds no workload")
    return [_item(i, item) for i, item in enumerate(data)]


def _item(index: int, data: object) -> Workload:
    try:
        return parse_workload(data)
    except InputError as error:
        raise InputError(f"[{index}].{error.field}", error.cause) from None
