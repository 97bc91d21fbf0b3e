"""What products and convolutions share: sums of products, with a fused epilogue after them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from warptune.errors import InputError
from warptune.internal.dtypes import DATA_TYPES, ERROR_BOUNDS
from warptune.operators.fields import Dtype, Factor, one_of
from warptune.operators.signature import TensorSpec
from warptune.operators.workload import (
    Exact,
    InputKind,
    KernelTraits,
    Tensors,
    Workload,
    draw_from,
)

Activation = Literal["none", "relu", "silu", "gelu", "gelu_erf", "relu6", "hardswish"]
Residual = Literal["none", "before_activation", "after_activation"]

_ALIASES = {"swish": "silu", "gelu_tanh": "gelu", "hard_swish": "hardswish"}
_EXACT_ACTIVATIONS = ("none", "relu", "relu6")
_CHUNK = 1 << 21  # elements that are widened to float64 at a time
_LONG_SUM = 4096  # terms, past which smaller integers keep one term visible in the rounded sum


def _erf(x: Exact) -> Exact:
    return np.fromiter(map(math.erf, x.tolist()), np.float64, x.size)  # NumPy has none


# In float64. The compiler has its own, so that the two can disagree.
ACTIVATIONS: dict[Activation, Callable[[Exact], Exact]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(x / 2)),
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "gelu_erf": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


class ProductTypes(NamedTuple):
    """The types of a product's two operands in memory, of its sums and of its result."""

    a: str
    b: str
    sums: str
    result: str


class FusedWorkload(Workload):
    """The result is `activation(alpha * product + bias [+ residual]) [+ residual]`."""

    bias: bool = False
    activation: Annotated[Activation, one_of(*get_args(Activation), aliases=_ALIASES)] = "none"
    allow_tf32: bool = False
    alpha: Factor = 1.0
    residual: Annotated[Residual, one_of(*get_args(Residual))] = "none"
    out_dtype: Dtype | None = None
    pack_once: bool = False
    """Only schedules that read one layout of the weights, so that buckets share one copy."""

    constraints: ClassVar[tuple[str, ...]] = (*Workload.constraints, "allow_tf32")

    @property
    @abstractmethod
    def terms(self) -> int:
        """Of each sum, at the largest sizes."""

    @abstractmethod
    def _operands(self) -> tuple[TensorSpec, ...]:
        """The activations, then the weights."""

    @abstractmethod
    def _output_shape(self) -> tuple[int | str, ...]: ...

    @abstractmethod
    def _bias_size(self) -> int | str: ...

    @abstractmethod
    def _biased_product(self, tensors: Tensors) -> Exact:
        """`_scale_and_bias` of the product, with the result's axes."""

    @abstractmethod
    def _outline(self) -> str: ...

    @property
    def types(self) -> ProductTypes:
        a, b = self._operands()[:2]
        return ProductTypes(a.dtype, b.dtype, DATA_TYPES[a.dtype].sums, self.output.dtype)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        specs = list(self._operands())
        if self.bias:
            specs.append(TensorSpec("bias", self.dtype, (self._bias_size(),)))
        if self.residual != "none":
            specs.append(self.output._replace(name="residual"))
        return tuple(specs)

    @property
    def output(self) -> TensorSpec:
        return TensorSpec("out", self.out_dtype or self.dtype, self._output_shape())

    @property
    def flops(self) -> int:
        return 2 * self._elements(self.output) * self.terms

    @property
    def default_error_bound(self) -> float:
        return ERROR_BOUNDS["float16" if self.allow_tf32 else self.dtype]

    @property
    def is_exact_on_integers(self) -> bool:
        alpha_is_exact = math.log2(abs(self.alpha)).is_integer() and abs(self.alpha) >= 2**-10
        return self.activation in _EXACT_ACTIVATIONS and alpha_is_exact

    def accepts(self, kernel: KernelTraits) -> bool:
        return super().accepts(kernel) and (self.allow_tf32 or not kernel.tf32)

    def assumed_error(self, kernel: KernelTraits) -> float:
        if self.allow_tf32 and not kernel.tf32:
            return min(self.error_bound, ERROR_BOUNDS[self.dtype])
        return self.error_bound

    def describe(self) -> str:
        return " +".join([f"{self._outline()} {self.dtype}", *self._extras()])

    def reference(self, tensors: Tensors) -> Exact:
        result = self._biased_product(tensors)
        if self.residual == "before_activation":
            result += tensors["residual"].astype(np.float64)
        result = self._activated(result)
        if self.residual == "after_activation":
            result += tensors["residual"].astype(np.float64)
        return result

    def draw(
        self, spec: TensorSpec, kind: InputKind, count: int, rng: np.random.Generator
    ) -> NDArray[Any]:
        """Real inputs give results of about unit size. No integer is zero, so each term counts."""
        if kind == "integer":
            values = draw_from((-1, 1) if self.terms > _LONG_SUM else (-2, -1, 1, 2), count, rng)
        else:
            values = rng.standard_normal(count, np.float32)
        activations, weights = self._operands()[:2]
        if spec == activations:
            return values * np.float32(self._input_scale(kind))
        if spec == weights and kind == "real":
            return values / np.float32(math.sqrt(self.terms))
        return values

    def _input_scale(self, kind: InputKind) -> float:
        """A power of two that offsets `alpha`, so that the result stays in float16's range."""
        most = 2.0**8 if kind == "real" else 1.0
        return min(2.0 ** -math.ceil(math.log2(abs(self.alpha))), most)

    def _scale_and_bias(self, product: Exact, tensors: Tensors) -> Exact:
        """In place, on a product whose last axis is the bias's."""
        product *= self.alpha
        if self.bias:
            product += tensors["bias"].astype(np.float64)
        return product

    def _activated(self, values: Exact) -> Exact:
        result = np.ascontiguousarray(values)
        flat = result.reshape(-1)
        for chunk in chunks(flat.size, 1):
            flat[chunk] = ACTIVATIONS[self.activation](flat[chunk])
        return result

    def _extras(self) -> list[str]:
        """What `describe` lists after the type, in the order in which it is applied."""
        present = {
            "tf32": self.allow_tf32,
            f"alpha={self.alpha:g}": self.alpha != 1,
            "bias": self.bias,
            "residual": self.residual == "before_activation",
            self._activation_name(): self._activation_name() != "none",
        }
        extras = [name for name, holds in present.items() if holds]
        if self.residual == "after_activation":
            extras.append("residual")
        if self.out_dtype:
            extras.append(f"out={self.out_dtype}")
        if self.pack_once:
            extras.append("pack_once")
        return extras

    def _activation_name(self) -> str:
        return self.activation

    def _check(self) -> None:
        if self.out_dtype not in (None, self.dtype, "float32"):
            raise InputError("out_dtype", "must be float32, or the same as dtype")
        if self.out_dtype == self.dtype:
            self._normalise(out_dtype=None)
        if self.residual == "before_activation" and self.activation == "none":
            self._normalise(residual="after_activation")
        self._normalise(allow_tf32=self.allow_tf32 and self.dtype == "float32")

    @classmethod
    def _own_fields(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in FusedWorkload.model_fields]


def chunks(extent: int, elements_each: int, multiple: int = 1) -> Iterator[slice]:
    """Slices of an axis. A reference widens one at a time, so that its memory stays bounded."""
    step = max(1, _CHUNK // (elements_each * multiple)) * multiple
    return (slice(start, min(start + step, extent)) for start in range(0, extent, step))
