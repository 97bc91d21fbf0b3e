"""The field `quant`: how a product's weights are stored, and how its activations are rounded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, model_validator

from warptune.errors import InputError
from warptune.internal import normalize
from warptune.operators.fields import MAX_DIMENSION, Model, one_of

Format = Literal["mlc", "gptq", "gptq_v2", "awq", "int8", "fp8"]
Activations = Literal["none", "int8", "fp8"]

BYTE_TYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}
"""The element type of each 8-bit format."""
LARGEST = {"int8": 127.0, "fp8": 448.0}
"""What the largest magnitude in a group of activations is rounded to."""

_CHECKPOINT_NAMES = ("g_idx", "desc_act")  # what checkpoints call `act_order`


class Quant(Model):
    """Weights in 4 or 8 bits, as checkpoints store them."""

    format: Annotated[Format, one_of(*get_args(Format))]
    group_size: Annotated[int, BeforeValidator(lambda v: normalize.whole(v, -1, MAX_DIMENSION))]
    act_order: bool = False
    activations: Annotated[Activations, one_of(*get_args(Activations))] = "none"

    @model_validator(mode="before")
    @classmethod
    def _no_checkpoint_names(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        for name in _CHECKPOINT_NAMES:
            if data.get(name) not in (None, False):
                raise InputError(name, 'reordered groups are asked for with "act_order": true')
        return {name: value for name, value in data.items() if name not in _CHECKPOINT_NAMES}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_size != -1 and (self.group_size < 8 or self.group_size % 8):
            raise InputError("group_size", "must be a multiple of 8, or -1 for one group")
        if self.act_order and self.format not in ("gptq", "gptq_v2"):
            raise InputError("act_order", f"needs gptq or gptq_v2: {self.format} has no g_idx")
        if self.activations not in ("none", fitting := "fp8" if self.format == "fp8" else "int8"):
            raise InputError("activations", f"must be none or {fitting} with {self.format} weights")
        return self

    @property
    def bits(self) -> int:
        return 8 if self.format in BYTE_TYPES else 4

    @property
    def rounds_activations(self) -> bool:
        return self.activations != "none"

    @property
    def code_rms(self) -> float:
        """The root mean square of a random weight before its scale, as workloads draw them."""
        return {"int8": 74.0, "fp8": 100.0}.get(self.format, 5.5)

    @property
    def packed_axes(self) -> tuple[str, ...]:
        """The dimensions that must fill whole words of eight codes."""
        if self.bits == 8:
            return ()
        if self.format == "mlc":  # it pads its last group
            return ("k",) if self.group_size == -1 else ()
        return ("n",) if self.format == "awq" else ("k", "n")

    def describe(self) -> str:
        words = [f"{self.format}/{self.group_size}"]
        if self.act_order:
            words.append("act_order")
        if self.rounds_activations:
            words.append(f"a={self.activations}")
        return " ".join(words)
