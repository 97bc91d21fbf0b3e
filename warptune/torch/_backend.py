"""The torch.compile backend: our kernels for the layers, and Inductor for all the rest."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily

from warptune._kernel import Kernel
from warptune.fusion.graph import Unsupported
from warptune.torch._attention import AnyLayer, AttentionLayer, find_attention
from warptune.torch._binding import AttentionKernel, LayerKernel
from warptune.torch._choosing import Chooser, Decision
from warptune.torch._compiled import CompiledGraph, Program
from warptune.torch._cuda_graphs import Code, can_capture
from warptune.torch._fusing import find_layers
from warptune.torch._guards import guard
from warptune.torch._layers import Layer
from warptune.torch._patches import for_any_image_size
from warptune.torch._quantized_layers import DenseTwin, as_stored, twin_of
from warptune.torch._quantizing import Quantizer
from warptune.torch._rewriting import rewrite
from warptune.torch._settings import Settings
from warptune.torch._survey import Survey
from warptune.torch._torchao import expose_stored_weights
from warptune.torch._tracing import compile_with_inductor, parameter_positions, trace_to_aten


class _ThreadCalls(threading.local):
    """How many graphs the calling thread has run, and whether it is in the model that owns them."""

    count = 0
    is_in_model = False

    def add(self) -> None:
        self.count += 1


class Backend:
    """It uses stored records, and never tunes."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.chooser = settings, Chooser(settings)
        self.graphs: list[CompiledGraph] = []
        self.thread_calls = _ThreadCalls()
        self.survey: Survey | None = None  # if set, it takes the graphs that lack records
        self.image_sizes_vary = False
        self.quantizer: Quantizer | None = None
        self.name = "the model"  # of what is being compiled
        self.say: Callable[[str], object] = lambda step: None  # shows progress

    def __call__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Code:
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            return module.forward  # type: ignore[no-any-return]
        expose_stored_weights(module, inputs, may_round=self.quantizer is not None)
        return trace_to_aten(module, inputs, self._compile)

    def for_one_model(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Code:
        """After a graph break, Dynamo keeps graphs with code that other models run too."""
        calls = self.thread_calls
        guard(lambda: calls.is_in_model, "it is called by the model that it was compiled for")
        return self(module, inputs)

    def release(self) -> None:
        """Lets go of all that leads to the model, since Dynamo keeps a backend for good."""
        self.quantizer = None
        for graph in self.graphs:
            graph.release()

    def _compile(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Code:
        original = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        graph = CompiledGraph(self.name, original.forward, self.thread_calls.add)
        try:
            layers, others = self._layers(module, inputs)
            with unset_fake_temporarily():
                if self.survey and self.survey.takes(layers, self.chooser):
                    return self.survey.counting(layers, graph)
                self.say(f"compiling {self.name}")
                decisions = self.chooser.decide(layers)
                graph.decisions = [*_settle_twins(decisions), *self.chooser.describe_others(others)]
            ours = {layer: each.kernel for layer, each in decisions.items() if each.kernel}
            graph.use(self._program(module, inputs, ours))
        except RestartAnalysis:  # no failure: Dynamo is to trace it again
            raise
        except Exception as error:
            graph.give_up(error)
        self.graphs.append(graph)
        return graph

    def _layers(
        self, module: torch.fx.GraphModule, inputs: list[Any]
    ) -> tuple[list[AnyLayer], dict[torch.fx.Node, str]]:
        layers, others = layers_of(module)
        if self.image_sizes_vary:
            layers, grouped = for_any_image_size(layers)
            others |= grouped
        layers = self._quantized(layers, inputs, others)
        if _uses_as_strided(module):
            return [], others
        attention, others = find_attention(layers, others)
        return [*layers, *attention], others

    def _quantized(
        self, layers: Sequence[Layer], inputs: list[Any], others: dict[torch.fx.Node, str]
    ) -> list[Layer]:
        """The layers as they are to run, and then their twins. Any that cannot go into `others`."""
        kept = []
        for layer in layers:
            try:
                layer = as_stored(layer)
                kept.append(self.quantizer.convert(layer, inputs) if self.quantizer else layer)
            except Unsupported as reason:
                others |= {each.product: str(reason) for each in layer.branches}
        for node in others:
            if node.target == torch.ops.aten._int_mm.default:
                others[node] = "the model rounds its inputs; for torchao's, quantize= allows ours"
        return [*kept, *filter(None, map(twin_of, kept))]

    def _layer_kernel(self, layer: AnyLayer, ours: Mapping[AnyLayer, Kernel]) -> LayerKernel:
        if isinstance(layer, AttentionLayer):
            return AttentionKernel(ours[layer], [], device=layer.input.device)
        if not self.quantizer or not (twin := twin_of(layer)):
            return LayerKernel(ours[layer], layer.constants)
        dense = LayerKernel(ours[twin], twin.constants)
        return LayerKernel(ours[layer], layer.constants, dense, self.quantizer.quantizes)

    def _program(
        self, module: torch.fx.GraphModule, inputs: list[Any], ours: Mapping[AnyLayer, Kernel]
    ) -> Program:
        parameters = set(parameter_positions())
        devices = {each.device for each in inputs if isinstance(each, torch.Tensor)}
        gpu = next((each for each in devices if each.type == "cuda"), None)
        replayed_on = gpu if self.settings.replays and can_capture(module.graph) else None
        kernels = [self._layer_kernel(x, ours) for x in ours if not isinstance(x, DenseTwin)]
        ours = _as_called(ours)
        options = self.settings.for_inductor([layer.input.device for layer in ours], devices)
        kept, tables = list(range(len(inputs))), []
        if ours:
            kept = rewrite(module, ours)
            with detect_fake_mode(inputs):
                tables.append(torch.empty(2 + len(ours), dtype=torch.int64, device="cpu"))
        code = compile_with_inductor(module, [*(inputs[i] for i in kept), *tables], options)
        return Program(code, kept, kernels, parameters, replayed_on)


def _settle_twins(decisions: dict[AnyLayer, Decision]) -> list[Decision]:
    """Leaves a layer to PyTorch if its twin has no kernel. Returns the decisions but the twins'."""
    for layer, decision in decisions.items():
        if (twin := twin_of(layer)) and decision.kernel and not decisions[twin].kernel:
            reason = "some blocks leave it unquantized, and that has no record"
            decisions[layer] = replace(decision, kernel=None, reason=reason)
    return [each for layer, each in decisions.items() if not isinstance(layer, DenseTwin)]


def _as_called(ours: Mapping[AnyLayer, Kernel]) -> dict[AnyLayer, Kernel]:
    """A layer and its twin share one call, which passes a size if either kernel takes one."""
    return {
        layer: kernel if kernel.signature.dynamic else ours[twin_of(layer) or layer]
        for layer, kernel in ours.items()
        if not isinstance(layer, DenseTwin)
    }


def backend(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Code:
    """What `torch.compile(model, backend="warptune")` calls."""
    return Backend(Settings.of(mode, options))(module, inputs)


def layers_of(module: torch.fx.GraphModule) -> tuple[list[Layer], dict[torch.fx.Node, str]]:
    """Call this inside `trace_to_aten`, which knows the inputs that are parameters."""
    layers, others = find_layers(module.graph, parameter_positions())
    if _uses_as_strided(module):
        reason = "the graph uses as_strided, so its tensors must keep their strides"
        return [], others | {each.product: reason for layer in layers for each in layer.branches}
    return layers, others


def _uses_as_strided(module: torch.fx.GraphModule) -> bool:
    target = torch.ops.aten.as_strided.default
    return bool(module.graph.find_nodes(op="call_function", target=target))
