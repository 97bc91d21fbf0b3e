"""`optimize(quantize=...)`: which layers are quantized, and how that changes the outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.nn import Module

from warptune.quantization.quantizing import Precision, quant_for
from warptune.quantization.sensitivity import Change, choose_layers, output_change
from warptune.torch._comparing import Outcome, paired_results, run_example
from warptune.torch._examples import Example, tensors_in
from warptune.torch._layers import Layer, hint
from warptune.torch._quantized_layers import DenseTwin, QuantizedLayer
from warptune.torch._simulating import Simulation
from warptune.torch._torchao import as_array
from warptune.torch._weights import positions

# A compiled model may differ from the original this much more than its simulation does.
_SLACK, _LEAST_ALLOWED = 2.5, 0.03


class Quantizer:
    """Making one measures the model on the example. Use it with gradients off, in eval mode."""

    def __init__(self, model: Module, example: Example, precision: Precision) -> None:
        self._model, self._example, self._precision = model, example, precision
        self._matrices = {x: y for x, y in model.named_parameters() if _is_matrix(y)}
        self._simulation: Simulation | None = Simulation(self._matrices, precision)
        self._expected = _first_results(example, model)
        with_all = self._simulated_change(None)
        sizes = {
            tuple(names): sum(self._matrices[name].numel() for name in names)
            for names in self._simulation.layers
        }

        def measure(layers: list[tuple[str, ...]]) -> Change:
            names = {name for each in layers for name in each}
            return with_all if len(layers) == len(sizes) else self._simulated_change(names)

        self._choice = choose_layers(sizes, measure)
        self._chosen = {x for names in sizes.keys() - self._choice.left_alone.keys() for x in names}
        self._chosen_ids = {id(self._matrices[name]) for name in self._chosen}
        self._allowed: dict[Example, float] = {}
        self._change: Change | None = None
        self._simulation = None  # it holds a copy of the weights

    def convert(self, layer: Layer, inputs: Sequence[Any]) -> Layer:
        """A graph knows only the shapes of its weights, since it may run many blocks."""
        if type(layer) is not Layer or layer.first.is_convolution:
            return layer
        shapes = {inputs[i].shape for i in positions(layer.constants) if _is_matrix(inputs[i])}
        chosen, others = (
            self._shapes(self._chosen),
            self._shapes(self._matrices.keys() - self._chosen),
        )
        if not shapes or not shapes <= chosen:
            return layer
        parts = layer.branches, layer.fields, layer.residual
        quant = quant_for(self._precision, hint(layer.input.shape[1]))
        twin = DenseTwin(*parts) if shapes & others else None
        return QuantizedLayer(*parts, quant=quant, dense=twin)

    def quantizes(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether the layer that has these parameters is one of the chosen."""
        return all(id(each) in self._chosen_ids for each in parameters if _is_matrix(each))

    def difference(self, example: Example, got: Outcome, expected: Outcome) -> str | None:
        """How the compiled model is further from the original than quantizing explains, or None."""
        error = _change_between(got, expected).error
        usual = _SLACK * self._choice.with_rest.error + _LEAST_ALLOWED
        if error > usual and example not in self._allowed:
            with Simulation(self._matrices, self._precision).quantizing(self._chosen):
                simulated = _change_between(run_example(example, self._model), expected)
            self._allowed[example] = _SLACK * simulated.error + _LEAST_ALLOWED
        if error > max(usual, self._allowed.get(example, 0)):
            return f"a result changed by {error:.1%}, which is more than quantizing explains,"
        return None

    def measure(self, fast: Module) -> None:
        """Notes the change in the finished model's outputs."""
        self._change = _change(_first_results(self._example, fast), self._expected)

    def lines(self) -> list[str]:
        """For `explain`."""
        choice, left = self._choice, self._choice.left_alone
        count = len(self._chosen) + sum(map(len, left))
        lines = [f"Quantized to {self._precision}: {len(self._chosen)} of {count} dense matrices."]
        if not any(each.is_floating_point() for each in self._expected):
            lines.append("  The change is not known, since the example gives no real numbers.")
        elif self._change:
            lines.append(f"  The example's outputs changed by {self._change}.")
        if left:
            lines.append(f"  With all of them, the outputs would change by {choice.with_all}.")
        for names, change in left.items():
            shown = " + ".join(name.removesuffix(".weight") for name in names)
            lines.append(f"  Left unquantized: {shown}, which alone changes them by {change}.")
        return lines

    def _shapes(self, names: Iterable[str]) -> set[torch.Size]:
        return {self._matrices[name].shape for name in names}

    def _simulated_change(self, names: Collection[str] | None) -> Change:
        assert self._simulation is not None
        with self._simulation.quantizing(names):
            results = _first_results(self._example, self._model)
        return _change(results, self._expected)


class _FirstCallEnded(BaseException):
    """No handler in the example is meant to catch it."""


def _first_results(example: Example, model: Module) -> list[torch.Tensor]:
    """Of the example's first call of the model, so that `generate` takes one step only."""
    results: list[torch.Tensor] = []

    def stop(_: Any, __: Any, result: Any) -> None:
        results.extend(each.clone() for each in tensors_in(result))
        raise _FirstCallEnded

    with model.register_forward_hook(stop), suppress(_FirstCallEnded):
        return run_example(example, model).results[0]
    return results


def _change(got: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> Change:
    """Results whose shapes depend on the values, such as detections, cannot be compared."""
    pairs = [
        (as_array(ours), as_array(theirs))
        for ours, theirs in zip(got, expected, strict=False)
        if theirs.is_floating_point() and ours.shape == theirs.shape
    ]
    return output_change([ours for ours, _ in pairs], [theirs for _, theirs in pairs])


def _change_between(got: Outcome, expected: Outcome) -> Change:
    changes = (_change(*each) for each in paired_results(got, expected))
    return max(changes, default=Change(0.0, 1.0))


def _is_matrix(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and min(value.shape) > 1
