"""Shows torchao's quantized weights to the fuser as one operator, so that they stay as stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from warptune.internal.dtypes import numpy_dtype
from warptune.operators.quant import BYTE_TYPES, Quant
from warptune.quantization.weights import Array, QuantizedWeights

_KINDS = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")
_ROUNDINGS = ("act_quant_kwargs", "activation_quantization")  # attributes, of the activations
_MIDDLE_4_BITS = 8


@torch.library.custom_op("warptune::dequantize", mutates_args=())  # type: ignore[untyped-decorator]
def _dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | None,
    block: Sequence[int],
    quant: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`block` has the columns and the steps of k that share a scale. `quant` is JSON."""
    blocks = codes.float().reshape(len(codes) // block[0], block[0], -1, block[1])
    shape = len(blocks), 1, -1, 1
    if zeros is not None:
        blocks = blocks - zeros.reshape(shape)
    return (blocks * scales.reshape(shape)).reshape(codes.shape).to(dtype)


@_dequantize.register_fake  # type: ignore[untyped-decorator]
def _(codes: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return codes.new_empty(codes.shape, dtype=arguments[-1])


DEQUANTIZE = torch.ops.warptune.dequantize.default


def stored_quant(weight: Any, may_round: bool) -> Quant | None:
    """What runs a weight of torchao's as it is stored, or None.

    torchao rounds activations in other ways than ours, so such a weight needs `may_round`.
    """
    kind = type(weight)
    if not kind.__module__.startswith("torchao") or kind.__name__ not in _KINDS:
        return None
    if weight.ndim != 2 or getattr(weight, "act_pre_scale", None) is not None:
        return None
    form, (n, k), (rows, group_size) = _format(weight), weight.shape, weight.block_size
    if form is None or n % rows or k % group_size or (group_size < k and group_size % 8):
        return None
    rounds = may_round and form != "fp8"
    if not rounds and any(getattr(weight, name, None) is not None for name in _ROUNDINGS):
        return None
    fields = {"format": form, "group_size": -1 if group_size == k else group_size}
    return Quant.model_validate(fields | {"activations": "int8" if rounds else "none"})


def _format(weight: Any) -> str | None:
    if weight.qdata.dtype != torch.int8:
        return "fp8" if weight.qdata.dtype == torch.float8_e4m3fn else None
    small = (torch.int1, torch.int2, torch.int3, torch.int4)
    if getattr(weight, "target_dtype", None) in small and not any(x % 8 for x in weight.shape):
        return "gptq_v2"
    return "int8" if weight.zero_point is None or not weight.zero_point.any() else None


def expose_stored_weights(module: fx.GraphModule, inputs: Sequence[Any], may_round: bool) -> None:
    """In Dynamo's graph, gives each `linear` the result of `DEQUANTIZE` for such a weight."""
    graph = module.graph
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.linear):
        given: Any = node.args[1] if len(node.args) > 1 else None
        weight: Any = values.get(given)
        if (quant := stored_quant(weight, may_round)) is None:
            continue
        with graph.inserting_before(node):
            parts = [
                None
                if getattr(weight, name, None) is None
                else graph.call_function(getattr, (given, name))
                for name in ("qdata", "scale", "zero_point")
            ]
            stated = list(weight.block_size), quant.model_dump_json(), weight.dtype
            node.update_arg(1, graph.call_function(DEQUANTIZE, (*parts, *stated)))
        node.args[1].meta.update(given.meta)
    module.recompile()


def stored_weights(arguments: Sequence[Any]) -> QuantizedWeights:
    """From the arguments of `DEQUANTIZE`."""
    codes, scales, zeros, (rows, _), quant, _ = arguments
    form = Quant.model_validate_json(quant).format
    offset = _MIDDLE_4_BITS if form == "gptq_v2" else 0

    def by_column(values: torch.Tensor) -> Array:
        return as_array(values).reshape(len(codes) // rows, -1).repeat(rows, axis=0)

    array = as_array(codes.view(torch.int8)) + offset
    array = array.view(numpy_dtype(BYTE_TYPES["fp8"])) if form == "fp8" else array
    return QuantizedWeights.of(
        array, by_column(scales), offset if zeros is None else by_column(zeros) + offset
    )


def as_array(tensor: torch.Tensor) -> Array:
    """A copy on the host, since PyTorch cannot see writes to memory that NumPy shares."""
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    array: Array = tensor.detach().to("cpu", dtype, copy=True).numpy()
    return array
