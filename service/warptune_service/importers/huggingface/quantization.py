"""Finds how a checkpoint is quantized, and follows that layer by layer."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from warptune.errors import InputError
from warptune.fusion.graph import Unsupported
from warptune.internal.files import read_json
from warptune.internal.normalize import first_problem
from warptune_service.importers.huggingface.layers import Config, Layer, stated
from warptune_service.importers.huggingface.schemes import Scheme, fp8_scheme, scheme_for

_EXCLUSIONS = (
    "modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules",
    "exclude_modules",
)  # fmt: skip
_UNNAMED = "an unnamed method"
# These may quantize any layer that they do not exclude. The others keep to the blocks.
_UNLIMITED_METHODS = ("compressed-tensors", "modelopt", _UNNAMED)

# Where quantizers leave their settings, and the method that each place implies.
_FIELDS = {
    "quantization_config": _UNNAMED,
    "quantization": _UNNAMED,
    "quant_config": _UNNAMED,
    "compression_config": "compressed-tensors",
}
_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
    "quantization_config.json": _UNNAMED,
}
# What else shows that the weights are quantized, without saying how.
_OTHER_FIELDS = ("quantize", "quantization_bit", "load_in_4bit", "load_in_8bit")
_OTHER_FILES = re.compile(r"quant(_|o_|iz)")  # the starts of their names

# A whole number however it is written. Other methods keep other things under the same names.
_Number = Annotated[int | Any, Field(union_mode="left_to_right")]


def find_quantization(path: Path, config: Config) -> Quantization | None:
    """From the config, or else from a file beside it. None means that the weights are dense."""
    for name, method in _FIELDS.items():
        if settings := stated(config, name):
            return Quantization.read(name, settings, method)
    beside = {each.name for each in path.parent.glob("*.json")} if _is_main(path) else set()
    for name, method in _FILES.items():
        if name in beside:
            return Quantization.read(name, read_json(path.with_name(name)), method)
    signs = [name for name in _OTHER_FIELDS if stated(config, name)]
    signs += filter(_OTHER_FILES.match, sorted(beside))
    return Quantization(place=signs[0]) if signs else None


def _is_main(path: Path) -> bool:
    """Whether it is its folder's config, which the folder's other files are then about."""
    return path.name.lower() == "config.json"


class Quantization(BaseModel):
    """The fields of the methods that warptune runs. Of others, the name and exclusions count."""

    model_config = ConfigDict(str_strip_whitespace=True)

    place: str  # the field or the file that states it
    quant_method: str = _UNNAMED
    bits: _Number = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: _Number = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    desc_act: bool | None = False
    zero_point: bool = True
    stored_as: str | None = Field(
        None, validation_alias=AliasChoices("checkpoint_format", "format")
    )
    version: Any = None
    backend: Any = None
    is_marlin_format: bool | None = False
    pack_dtype: str | None = None
    lm_head: bool | None = False
    excluded: list[str] | None = Field(None, validation_alias=AliasChoices(*_EXCLUSIONS))
    modules_in_block_to_quantize: list[list[str]] | None = None
    dynamic: dict[str, dict[str, Any] | None] | None = None
    config_groups: dict[str, Scheme | list[str]] | None = None
    sparsity_config: dict[str, Any] | None = None
    weight_block_size: tuple[int, int] | None = None
    activation_scheme: str | None = None
    fmt: str | None = None
    scale_fmt: str | None = None

    @staticmethod
    def read(place: str, data: object, usual_method: str) -> Quantization:
        """Some quantizers wrap their settings in one more object."""
        if not isinstance(data, dict):
            raise InputError(place, "must be an object")
        inner = stated(data, "quantization_config", "quantization")
        settings = data | inner if isinstance(inner, dict) else data
        try:
            return Quantization.model_validate(
                {"quant_method": usual_method, **settings, "place": place}
            )
        except ValidationError as error:
            problem = first_problem(error)
            raise InputError(f"{place}.{problem.field}", problem.cause) from None

    def apply(self, layer: Layer, may_round: bool) -> Layer:
        """`may_round` allows our rounding of activations in place of the checkpoint's."""
        if not self._covers(layer):
            return layer
        try:
            quant = self._for(layer)._quant(layer, may_round)
            return replace(layer, quant=quant, layout="nt") if quant else layer
        except Unsupported as reason:
            return replace(layer, why_not=str(reason))

    def _covers(self, layer: Layer) -> bool:
        """Most quantizers take the layers inside the blocks, and leave a mixture's router."""
        if any(_names_part_of(each, layer.name) for each in self.excluded or ()):
            return False
        if any(rule.startswith("-:") for rule in self._rules_for(layer)):
            return False
        if self.quant_method.lower() in _UNLIMITED_METHODS:
            return True
        if layer.kind == "head":
            return bool(self.lm_head)
        if (chosen := self.modules_in_block_to_quantize) is not None:
            return any(layer.name.endswith(f".{each}") for group in chosen for each in group)
        return layer.kind != "router" and re.search(r"\.\d+\.", layer.name) is not None

    def _rules_for(self, layer: Layer) -> list[str]:
        """GPTQModel's `dynamic`: a pattern after `-:` spares layers, and any other overrides."""
        return [
            rule
            for rule in self.dynamic or {}
            for pattern in [_compiled("dynamic", re.sub(r"^[+-]:", "", rule))]
            if any(map(pattern.match, _spellings(layer.name)))
        ]

    def _for(self, layer: Layer) -> Quantization:
        """With the settings that the layer's first rule overrides."""
        if not self.dynamic or not (rules := self._rules_for(layer)):
            return self
        own = Quantization.read(self.place, self.dynamic[rules[0]] or {}, self.quant_method)
        return self.model_copy(update=own.model_dump(exclude_unset=True))

    def _quant(self, layer: Layer, may_round: bool) -> dict[str, Any] | None:
        """None if the layer is dense after all. Raises `Unsupported`."""
        method = self.quant_method.lower()
        if method in ("gptq", "awq"):
            return self._in_4_bits(method, layer.k)
        if method == "fp8" and (self.fmt or "e4m3") == "e4m3":
            stated = self.weight_block_size, self.activation_scheme or "dynamic", self.scale_fmt
            return fp8_scheme(*stated).quant(layer.k, None, may_round)
        if method == "compressed-tensors" and self.config_groups:
            scheme = self._scheme_for(layer)
            return scheme.quant(layer.k, self.stored_as, may_round) if scheme else None
        how = f"it is quantized by {method} (see {self.place})"
        raise Unsupported(f"{how}, in a form that warptune does not read")

    def _scheme_for(self, layer: Layer) -> Scheme | None:
        if (sparse := (self.sparsity_config or {}).get("format", "dense")) != "dense":
            raise Unsupported(f"it is stored as {sparse}, which warptune does not read")
        schemes = [each for each in (self.config_groups or {}).values() if isinstance(each, Scheme)]
        if len(schemes) < len(self.config_groups or {}):
            raise Unsupported("its config_groups name presets, and do not state their settings")
        kind = "Linear" if layer.layout == "nt" else "Conv1D"
        return scheme_for(schemes, _spellings(layer.name), kind, partial(_compiled, "targets"))

    def _in_4_bits(self, method: str, k: int) -> dict[str, Any]:
        if self.bits != 4:
            raise Unsupported(f"its weights have {self.bits} bits, and warptune runs 4")
        if (words := (self.pack_dtype or "int32").removeprefix("torch.")) != "int32":
            raise Unsupported(f"its weights are packed into {words}, and warptune reads int32")
        if method == "awq":
            self._check_awq()
            return {"format": "awq", "group_size": self.group_size}
        stored = "marlin" if self.is_marlin_format else (self.stored_as or "gptq").lower()
        if stored not in ("gptq", "gptq_v2"):
            raise Unsupported(f"it is stored as {stored}, and warptune reads gptq and gptq_v2")
        # One group cannot be reordered.
        is_grouped = isinstance(self.group_size, int) and 0 < self.group_size < k
        act_order = bool(self.desc_act) and is_grouped
        return {"format": stored, "group_size": self.group_size, "act_order": act_order}

    def _check_awq(self) -> None:
        """Any other backend only names a kernel, but llm-awq has a layout of its own."""
        backend = self.backend if str(self.backend).lower() == "llm-awq" else None
        for stored in (
            str(each).lower() for each in (backend, self.version, self.stored_as) if each
        ):
            if stored != "gemm":
                raise Unsupported(f"it is stored as AWQ's {stored}, and warptune reads gemm")
        if not self.zero_point:
            raise Unsupported("it has no zero points, which AWQ's gemm format needs")


def _names_part_of(exclusion: str, name: str) -> bool:
    """Whether it is the layer, or a module that holds it. `mlp.gate` is not `mlp.gate_proj`."""
    pattern = exclusion.removeprefix("re:").strip(".")
    if pattern == exclusion.strip(".") and "\\" not in pattern:  # a name, perhaps with wildcards
        pattern = re.escape(pattern).replace(r"\.\*", r"\*").replace(r"\*", ".*")
    within = _compiled("modules_to_not_convert", rf"(^|\.)(?:{pattern})(\.|$)")
    return any(map(within.search, _spellings(name)))


def _spellings(name: str) -> tuple[str, ...]:
    """A language model's layer, as checkpoints name it on its own and inside a larger model."""
    return name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)


def _compiled(field: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        cause = f"{pattern!r} is not a regular expression: {error}"
        raise InputError(f"quantization_config.{field}", cause) from None
