"""The settings of compressed-tensors and of fp8 checkpoints, as a workload's `quant`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from warptune.fusion.graph import Unsupported
from warptune_service.importers.options import other_arithmetic

_STORED_AS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
_BYTE_FORMATS = {"int": "int8", "float": "fp8"}


class Numbers(BaseModel):
    """How weights or activations are quantized, with the defaults of compressed-tensors."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None

    @property
    def byte_format(self) -> str | None:
        return _BYTE_FORMATS.get(self.type.lower()) if self.num_bits == 8 else None

    def group(self, k: int) -> int:
        """How many of a row's k values share a scale, or -1 for all."""
        size = self.block_structure[1] if self.block_structure else self.group_size
        return size if size and 0 < size < k else -1


class Scheme(BaseModel):
    """One of compressed-tensors' `config_groups`."""

    targets: list[str] = ["Linear"]
    weights: Numbers | None = None
    input_activations: Numbers | None = None
    output_activations: Numbers | None = None
    format: str | None = None

    def quant(self, k: int, stored_as: str | None, may_round: bool) -> dict[str, Any]:
        """Raises `Unsupported`."""
        if (weights := self.weights) is None:
            raise Unsupported("only its activations are quantized")
        if (stored := (self.format or stored_as or "no known format").lower()) not in _STORED_AS:
            raise Unsupported(f"it is stored as {stored}, which warptune does not read")
        quant = _weight_format(weights, k)
        if self.input_activations is None and self.output_activations is None:
            return quant
        ours = "fp8" if quant["format"] == "fp8" else "int8"
        if (how := self._other_rounding(ours, weights.group(k), k)) and not may_round:
            raise other_arithmetic(how)
        return quant | {"activations": ours}

    def _other_rounding(self, ours: str, group_size: int, k: int) -> str | None:
        given = self.input_activations
        if given is None or self.output_activations:
            return "rounds its results"
        is_by_row = given.strategy in ("token", "group") or given.group_size is not None
        differences = {
            f"rounds its inputs to another type than {ours}": given.byte_format != ours,
            "rounds its inputs with a stored scale": given.dynamic is not True,
            "rounds its inputs with a zero point": not given.symmetric,
            "rounds all of its input with one scale": not is_by_row,
            "rounds its inputs in other groups than its weights": given.group(k) != group_size,
            "scales its inputs to 127.5, and not to 127": ours == "int8",
        }
        return next(filter(differences.get, differences), None)


def _weight_format(weights: Numbers, k: int) -> dict[str, Any]:
    group_size = weights.group(k)
    act_order = weights.actorder in (True, "group", "dynamic") and group_size != -1
    if weights.byte_format and weights.symmetric and not act_order:
        return {"format": weights.byte_format, "group_size": group_size}
    if weights.byte_format:
        raise Unsupported("its 8-bit weights have zero points or reordered groups")
    if (weights.num_bits, weights.type.lower()) != (4, "int"):
        kind = f"{weights.type}{weights.num_bits}"
        raise Unsupported(f"its weights are {kind}, and warptune runs int4, int8 and fp8")
    if weights.symmetric and not act_order:
        return {"format": "mlc", "group_size": group_size}
    return {"format": "gptq_v2", "group_size": group_size, "act_order": act_order}


def fp8_scheme(block: tuple[int, int] | None, activations: str, scale_format: str | None) -> Scheme:
    """What the method `fp8` means. Without blocks, a whole tensor has one scale."""
    if scale_format in (None, "float"):
        inputs = Numbers(type="float", dynamic=activations.lower() == "dynamic")
    else:
        inputs = Numbers(type=f"float with scales in {scale_format}")
    inputs.group_size = block[1] if block else None
    weights = Numbers(type="float", block_structure=block)
    return Scheme(weights=weights, input_activations=inputs, format="float-quantized")


def scheme_for(
    schemes: Iterable[Scheme],
    names: Sequence[str],
    kind: str,
    compiled: Callable[[str], re.Pattern[str]],
) -> Scheme | None:
    """Of a layer with these spellings. A name goes before a pattern, and a class last."""
    by_target = {target: each for each in schemes for target in each.targets}
    patterns = sorted(each for each in by_target if each.startswith("re:"))
    matched = (each for each in patterns if any(map(compiled(each[3:]).match, names)))
    return next(filter(None, map(by_target.get, (*names, *matched, kind))), None)
