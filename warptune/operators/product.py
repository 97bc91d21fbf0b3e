"""The matrix product `out[i] = a[i] @ b[i]`, whose weights may be gated or quantized.

It is one operator with two names, `batch_matmul` and `gemv`, which differ only in their defaults.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from warptune.errors import InputError
from warptune.internal.dtypes import DATA_TYPES
from warptune.internal.integers import cdiv
from warptune.operators.fields import Dimension, Range, Size, one_of
from warptune.operators.fused import FusedWorkload, ProductTypes, chunks
from warptune.operators.int4 import Int4Matrix
from warptune.operators.int8 import ByteMatrix, round_activations
from warptune.operators.quant import BYTE_TYPES, LARGEST, Quant
from warptune.operators.signature import TensorSpec
from warptune.operators.workload import (
    Exact,
    InputKind,
    RangeRule,
    Tensors,
    draw_from,
    parse_workload,
)

MAX_GEMV_ROWS = 64
_LONGEST_EXACT_GATE = 2**16  # terms, up to which the product of two sums fits float32's 24 bits
_LONGEST_EXACT_ROUNDED = 2**14  # the same for a sum whose activations are rounded to 8 bits
_GATE_RMS = 8  # of a gated layer's integer sums, so that their product fits float16


class ProductWorkload(FusedWorkload):
    """A product under either name. Templates and the fuser know no other class."""

    batch: Dimension = 1
    m: Dimension
    n: Dimension
    k: Dimension
    layout: str
    quant: Quant | None = None
    gated: bool = False

    batch_is_optional: ClassVar[bool] = True
    major_fields: ClassVar[tuple[str, ...]] = ("layout",)

    @property
    def terms(self) -> int:
        return self._most("k")

    @property
    def columns(self) -> int:
        """Of the weights, at the largest sizes."""
        return self._most("n") * (2 if self.gated else 1)

    @property
    def largest(self) -> tuple[int, int, int, int]:
        """Batch, m, n and k, at the upper ends of their ranges."""
        return self._most("batch"), self._most("m"), self._most("n"), self.terms

    @property
    def has_few_rows(self) -> bool:
        """Whether it could be written as a `gemv`, and so may use the templates for few rows."""
        is_short = self._most("m") <= MAX_GEMV_ROWS
        return is_short and self.layout[0] == "n" and not isinstance(self.batch, Range)

    @property
    def group_size(self) -> int:
        """How many weights along k share a scale."""
        if self.quant is None or self.quant.group_size == -1:
            return self.terms
        return self.quant.group_size

    @property
    def groups(self) -> int:
        return cdiv(self.terms, self.group_size)

    @property
    def types(self) -> ProductTypes:
        if not self.quant or not self.quant.rounds_activations:
            return super().types
        a = BYTE_TYPES[self.quant.activations]
        return super().types._replace(a=a, sums=DATA_TYPES[a].sums)

    @property
    def has_8_bit_operand(self) -> bool:
        return self.quant is not None and (self.quant.bits == 8 or self.quant.rounds_activations)

    @property
    def flops(self) -> int:
        return super().flops * (2 if self.gated else 1)

    @property
    def range_rules(self) -> Mapping[str, RangeRule]:
        # A language model's layer decodes one row, and reads a prompt of thousands.
        rows = RangeRule(1, one_is_apart=True) if self.quant or self.pack_once else RangeRule()
        return {"batch": RangeRule(1), "m": rows, "n": RangeRule(), "k": RangeRule()}

    @property
    def independent_dimensions(self) -> tuple[str, ...]:
        return ("batch", "m") if self.gated else ("batch", "m", "n")

    @property
    def is_exact_on_integers(self) -> bool:
        if self.gated and (self.quant or self.terms > _LONGEST_EXACT_GATE):
            return False
        is_plain = self.alpha == 1 and self.terms <= _LONGEST_EXACT_ROUNDED
        return super().is_exact_on_integers and (is_plain or not self.has_8_bit_operand)

    @property
    def default_constants(self) -> tuple[str, ...]:
        return ("qweight", "scales", "qzeros", "g_idx", "bias")

    @property
    def group_indices(self) -> dict[str, int]:
        return {"g_idx": self.group_size} if self.quant and self.quant.act_order else {}

    @property
    def family(self) -> str:
        if self.quant is None:
            return super().family
        weights = "int4" if self.quant.bits == 4 else self.quant.format
        activations = f" a={self.quant.activations}" if self.quant.rounds_activations else ""
        return f"{super().family} {weights}{activations}"

    def draw(
        self, spec: TensorSpec, kind: InputKind, count: int, rng: np.random.Generator
    ) -> NDArray[Any]:
        if self.quant is None:
            return super().draw(spec, kind, count, rng)
        if spec.name == "g_idx":
            return rng.permutation(count) // self.group_size
        if spec.dtype in ("int32", "int8"):  # every code, padding included, takes every value
            limits = np.iinfo(spec.dtype)
            return rng.integers(limits.min, limits.max + 1, count, limits.dtype)
        if spec.name == "qweight" and kind == "real":
            weights = rng.standard_normal(count, np.float32) * np.float32(self.quant.code_rms)
            return weights.clip(-LARGEST["fp8"], LARGEST["fp8"])
        if spec.name == "scales" and kind == "real":
            unit = np.float32(self.quant.code_rms * math.sqrt(self.terms))
            return (rng.random(count, np.float32) + 0.5) / unit
        if spec.name == "a" and kind == "integer" and self.quant.rounds_activations:
            # With this one magnitude, every group's scale is a power of two.
            magnitude = math.frexp(LARGEST[self.quant.activations])[0] * self._input_scale(kind)
            return draw_from((-1, 1), count, rng) * np.float32(magnitude)
        return super().draw(spec, kind, count, rng)

    def _input_scale(self, kind: InputKind) -> float:
        scale = super()._input_scale(kind)
        if self.gated and kind == "integer":
            rms = 2.5 * math.sqrt(self.terms) * (self.quant.code_rms if self.quant else 1)
            scale /= 2.0 ** max(0, math.ceil(math.log2(rms / _GATE_RMS)))
        elif kind == "integer" and self.types.b == "int8":
            scale /= 16  # so that the result fits float16, as with 4-bit codes
        return scale

    def _check(self) -> None:
        super()._check()
        if self.gated and self.residual == "before_activation":
            raise InputError("residual", "comes after a gate: use after_activation")
        if self.quant is not None:
            self._check_quant(self.quant)

    def _check_quant(self, quant: Quant) -> None:
        if self.batch != 1:
            raise InputError("batch", "must be 1 with quant")
        for name in ("n", "k"):
            if name in self.dynamic:
                raise InputError(name, "must be fixed with quant")
        if self.layout[0] == "t":
            raise InputError("layout", "must be nt or nn with quant")
        for name in quant.packed_axes:
            if (self.columns if name == "n" else self.terms) % 8:
                cause = f"{quant.format} packs it by 8, so it must be a multiple of 8"
                raise InputError(name, cause)
        if quant.bits == 8 and self.layout != "nt":
            raise InputError("layout", f"must be nt with {quant.format}, whose qweight is [n, k]")
        if quant.format != "mlc":
            self._normalise(layout="nt")
        if self.group_size == self.k or (quant.format != "mlc" and self.groups == 1):
            self._normalise(quant=quant.model_copy(update={"group_size": -1}))

    def _weights(self) -> Int4Matrix | ByteMatrix:
        assert self.quant is not None
        if self.quant.bits == 8:
            return ByteMatrix(self.quant, self.columns, self.terms, self.group_size)
        return Int4Matrix(self.quant, self.columns, self.terms, self.group_size, self.layout)

    def _operands(self) -> tuple[TensorSpec, ...]:
        batch, m, k = self._axes("batch", "m", "k")
        a = TensorSpec("a", self.dtype, (batch, m, k) if self.layout[0] == "n" else (batch, k, m))
        if self.quant:
            return (a, *self._weights().specs(self.dtype))
        n = self._bias_size()
        b = TensorSpec("b", self.dtype, (batch, k, n) if self.layout[1] == "n" else (batch, n, k))
        return a, b

    def _output_shape(self) -> tuple[int | str, ...]:
        return self._axes("batch", "m", "n")

    def _bias_size(self) -> int | str:
        if isinstance(self.n, Range):
            return "2*n" if self.gated else "n"
        return self.columns

    def _outline(self) -> str:
        outline = f"{self.op} {self.batch}x{self.m}x{self.n}x{self.k} {self.layout}"
        return f"{outline} {self.quant.describe()}" if self.quant else outline

    def _activation_name(self) -> str:
        if not self.gated:
            return self.activation
        return "gate" if self.activation == "none" else f"{self.activation} gate"

    def _activated(self, values: Exact) -> Exact:
        if not self.gated:
            return super()._activated(values)
        gate, up = np.split(values, 2, axis=-1)
        return super()._activated(gate) * up

    def _biased_product(self, tensors: Tensors) -> Exact:
        product = self._quantized_product(tensors) if self.quant else self._dense_product(tensors)
        return self._scale_and_bias(product, tensors)

    def _dense_product(self, tensors: Tensors) -> Exact:
        a = tensors["a"].swapaxes(1, 2) if self.layout[0] == "t" else tensors["a"]
        b = tensors["b"].swapaxes(1, 2) if self.layout[1] == "t" else tensors["b"]
        (batch, m, k), n = a.shape, b.shape[2]
        result = np.empty((batch, m, n))
        for items in chunks(batch, (m + n) * k):
            for rows in chunks(m, cdiv(k, 8)):  # larger chunks: b is widened again for each
                wide = a[items, rows].astype(np.float64)
                for columns in chunks(n, k):
                    result[items, rows, columns] = wide @ b[items, :, columns].astype(np.float64)
        return result

    def _quantized_product(self, tensors: Tensors) -> Exact:
        a, weights = self._activations(tensors), self._weights()
        result = np.empty((*a.shape[:-1], self.columns))
        for columns in chunks(self.columns, self.terms, multiple=8):
            result[..., columns] = a @ weights.dequantize(tensors, columns).T
        return result

    def _activations(self, tensors: Tensors) -> Exact:
        a = tensors["a"].astype(np.float64)
        if self.quant and self.quant.rounds_activations:
            group = tensors.get("g_idx", np.arange(self.terms) // self.group_size)
            for rows in chunks(a.shape[1], self.terms):
                a[0, rows] = round_activations(a[0, rows], group, self.quant.activations)
        return a


class BatchMatmul(ProductWorkload):
    """The main name, which takes any product."""

    op: Literal["batch_matmul"] = "batch_matmul"
    layout: Annotated[Literal["nt", "nn", "tn", "tt"], one_of("nt", "nn", "tn", "tt")] = "nt"


class Gemv(ProductWorkload):
    """The name for a few rows. Its weights are constants, and its buckets of `m` are finer."""

    op: Literal["gemv"] = "gemv"
    batch: Size = 1
    m: Dimension = 1
    layout: Annotated[Literal["nt", "nn"], one_of("nt", "nn")] = "nt"

    @property
    def canonical(self) -> BatchMatmul:
        return BatchMatmul.model_construct(**{**dict(self), "op": "batch_matmul"})

    @property
    def range_rules(self) -> Mapping[str, RangeRule]:
        return {"m": RangeRule(1, one_is_apart=True), "n": RangeRule(), "k": RangeRule()}

    @property
    def default_constants(self) -> tuple[str, ...]:
        shared = super().default_constants
        return ("b", *shared) if self.batch == 1 else shared

    def _check(self) -> None:
        if not self.has_few_rows:
            raise InputError("m", f"a gemv has at most {MAX_GEMV_ROWS} rows; use batch_matmul")
        super()._check()


def product_workload(fields: Mapping[str, Any], constant_weights: bool = True) -> ProductWorkload:
    """A model's product, from all of its fields but `op` and `constants`.

    It is named `gemv` if it has one row, or constant weights and a few rows.
    """
    product = parse_workload({**fields, "op": "batch_matmul"})
    assert isinstance(product, ProductWorkload)
    constants = product.constants
    if constant_weights and not product.quant:
        constants = ("b", *constants)
    is_gemv = product.has_few_rows and (constant_weights or product.m == 1)
    kind = Gemv if is_gemv else BatchMatmul
    return kind.model_validate({**product.model_dump(exclude={"op"}), "constants": constants})
