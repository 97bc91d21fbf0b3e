"""Gives sizes to the axes of a model's inputs, from `--batch` and `--dim`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from warptune.errors import InputError
from warptune_service.importers.onnx_model.loading import Model, graphs_in
from warptune_service.importers.options import ModelOptions, Size

FIXED_BATCH = "<batch>"
"""The name for the first axis of a model that was exported at one batch size."""

_Axes = list[int | str]
# The inputs of these operators, after the first, are weights.
_HAVE_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "LayerNormalization")


@dataclass(frozen=True)
class Axes:
    shapes: Mapping[str, _Axes]  # of the inputs, with a name for each axis that is not fixed
    sizes: Mapping[str, Size]
    exported_batch: int | None = None  # where `--batch` changes a fixed one

    def require_all_set(self) -> None:
        if unset := [name for name in _names(self.shapes) if name not in self.sizes]:
            example = f"--dim {unset[0]}=128, or --dim {unset[0]}=1..512"
            cause = f"the model leaves {', '.join(unset)} open; set each, as in {example}"
            raise InputError("dim", cause) from None


def choose_axes(model: Model, options: ModelOptions) -> Axes:
    shapes = {
        each.name: _axes(each) for each in model.inputs if each.type.tensor_type.HasField("shape")
    }
    names = _names(shapes)
    for name in options.dim.keys() - set(names):
        known = f"its axes are {', '.join(names)}" if names else "all of its axes are fixed"
        raise InputError("dim", f"the model has no axis {name}; {known}")
    batches = _batch_axes(shapes)
    if options.batch and not batches:
        return _with_new_batch(model, shapes, {**options.dim, FIXED_BATCH: options.batch})
    return Axes(shapes, {**dict.fromkeys(batches, options.batch or 1), **options.dim})


def weight_inputs(model: Model) -> set[str]:
    """Inputs that the caller gives, and that are used as weights."""
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in model.inputs}
    weights: set[str] = set()
    nodes = [node for graph in graphs_in(model.proto.graph) for node in graph.node if node.input]
    for node in reversed(nodes):
        is_linear = node.op_type in ("MatMul", "FusedMatMul") and ranks.get(node.input[-1], 2) == 2
        if node.op_type in _HAVE_WEIGHTS or is_linear:
            weights.update(node.input[1:])
        elif node.op_type == "Gather" or (
            node.op_type in ("Transpose", "Cast", "Identity") and node.output[0] in weights
        ):
            weights.add(node.input[0])
    first = next(iter(ranks), None)
    return {name for name, rank in ranks.items() if name != first and (name in weights or rank < 2)}


def _axes(value: Any) -> _Axes:
    """Exporters write an unknown size as a name, as nothing, as 0 or as -1."""
    return [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{value.name}[{i}]"
        for i, dim in enumerate(value.type.tensor_type.shape.dim)
    ]


def _names(shapes: Mapping[str, _Axes]) -> list[str]:
    named = (axis for shape in shapes.values() for axis in shape if isinstance(axis, str))
    return list(dict.fromkeys(named))


def _batch_axes(shapes: Mapping[str, _Axes]) -> list[str]:
    """Those that are called so; else those that come first, and nowhere else."""
    if called := [name for name in _names(shapes) if "batch" in name.lower()]:
        return called
    later = _names({name: shape[1:] for name, shape in shapes.items()})
    return [name for name in _names(shapes) if name not in later]


def _with_new_batch(model: Model, shapes: dict[str, _Axes], sizes: Mapping[str, Size]) -> Axes:
    weights = weight_inputs(model)
    data = {name: shape for name, shape in shapes.items() if name not in weights and shape}
    firsts = {shape[0] for shape in data.values()}
    if len(firsts) != 1 or not isinstance(exported := firsts.pop(), int):
        raise InputError("batch", "cannot be set, since the model's inputs share no first axis")
    resized: dict[str, _Axes] = {name: [FIXED_BATCH, *shape[1:]] for name, shape in data.items()}
    return Axes(shapes | resized, sizes, exported)
