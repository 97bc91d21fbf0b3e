"""Runs a model in eager mode with the arithmetic of quantized kernels, to measure what it costs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from warptune.errors import InputError
from warptune.operators.quant import LARGEST, Quant
from warptune.quantization.quantizing import Precision, quant_for, quantize
from warptune.torch._torchao import as_array, stored_quant

aten = torch.ops.aten

_WEIGHTS_AT = {aten.mm.default: 1, aten.addmm.default: 2}  # the input is the argument before
_COMPOSITES = (aten.linear.default, aten.matmul.default)  # inference mode leaves them whole


class Simulation:
    """It finds a model's layers as they run. A layer is named by its matrix of weights."""

    def __init__(self, matrices: Mapping[str, torch.Tensor], precision: Precision) -> None:
        dense = {x: y for x, y in matrices.items() if not is_traceable_wrapper_subclass(y)}
        self._names = {_memory(each): name for name, each in dense.items()}
        self._precision = precision
        self._rounded: dict[Hashable, tuple[Quant, torch.Tensor, torch.Tensor]] = {}
        self._last_input: torch.Tensor | None = None
        self.layers: list[list[str]] = []
        """Products of one input are together, since one kernel may run them all."""

    @contextmanager
    def quantizing(self, names: Collection[str] | None) -> Iterator[None]:
        """These layers, or else all. Weights that torchao has quantized always take part."""
        with _StoredProducts(), _DenseProducts(self, names):
            yield
        self._last_input = None

    def operands(
        self, x: torch.Tensor, weights: torch.Tensor, names: Collection[str] | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """What a kernel multiplies in place of [m, k] and [k, n]."""
        name = self._names.get(_memory(weights))
        if name is None or (names is not None and name not in names):
            return x, weights
        with suppress(InputError):  # weights that are not finite stay as they are
            quant, codes, scales = self._round(weights)
            self._note(name, x)
            dense = codes * scales.repeat_interleave(quant.group_size, 1)[:, : len(weights)]
            return _rounded(x, quant), dense.t().to(weights.dtype)
        return x, weights

    def _round(self, weights: torch.Tensor) -> tuple[Quant, torch.Tensor, torch.Tensor]:
        key = _memory(weights), weights.storage_offset(), weights.shape, weights.stride()
        if key not in self._rounded:
            quant = quant_for(self._precision, len(weights))
            found = quantize(as_array(weights).T, quant)
            arrays = found.codes - found.zeros[:, :1], found.scales
            codes, scales = (torch.tensor(each, device=weights.device) for each in arrays)
            self._rounded[key] = quant, codes, scales
        return self._rounded[key]

    def _note(self, name: str, x: torch.Tensor) -> None:
        last, self._last_input = self._last_input, x
        if any(name in each for each in self.layers):
            return
        if last is not None and _memory(last) == _memory(x) and last.shape == x.shape:
            self.layers[-1].append(name)
        else:
            self.layers.append([name])


class _DenseProducts(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, simulation: Simulation, names: Collection[str] | None) -> None:
        super().__init__()
        self._simulation, self._names = simulation, names

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _COMPOSITES and not types:
            with self:
                return op.decompose(*args, **kwargs or {})
        if (at := _WEIGHTS_AT.get(op)) and not types and args[at].is_floating_point():
            args = *args[: at - 1], *self._simulation.operands(args[at - 1], args[at], self._names)
        return op(*args, **kwargs or {})


class _StoredProducts(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_linear = op is torch.nn.functional.linear and len(args) > 1
        quant = stored_quant(args[1], may_round=True) if is_linear else None
        if quant and quant.rounds_activations:
            args = _rounded(args[0], quant), args[1].dequantize(), *args[2:]
        return op(*args, **kwargs or {})


def _rounded(x: torch.Tensor, quant: Quant) -> torch.Tensor:
    k = x.shape[-1]
    size = k if quant.group_size == -1 else quant.group_size
    groups = torch.nn.functional.pad(x.float(), (0, -k % size)).unflatten(-1, (-1, size))
    scales = groups.abs().amax(-1, keepdim=True) / LARGEST["int8"]
    codes = (groups / scales.where(scales != 0, 1)).round()
    return (codes * scales).flatten(-2)[..., :k].to(x.dtype)


def _memory(tensor: torch.Tensor) -> int:
    """What a tensor and its views have in common."""
    return int(tensor.untyped_storage()._cdata)
