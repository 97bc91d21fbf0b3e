"""The torch.compile backend: our kernels for the layers, and Inductor for all the rest."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily

from warptune._kernel import Kernel
from warptune.torch._binding import LayerKernel
from warptune.torch._choosing import Chooser
from warptune.torch._compiled import CompiledGraph, Program
from warptune.torch._cuda_graphs import Code, can_capture
from warptune.torch._fusing import find_layers
from warptune.torch._layers import Layer
from warptune.torch._patches import for_any_image_size
from warptune.torch._rewriting import rewrite
from warptune.torch._settings import Settings
from warptune.torch._survey import Survey
from warptune.torch._tracing import compile_with_inductor, parameter_positions, trace_to_aten


class _ThreadCalls(threading.local):
    """How many graphs the calling thread has run."""

    count = 0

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
        self.name = "the model"  # of what is being compiled
        self.on_compile: Callable[[str], object] = lambda name: None

    def __call__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Code:
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            return module.forward  # type: ignore[no-any-return]
        return trace_to_aten(module, inputs, self._compile)

    def _compile(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Code:
        original = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
        graph = CompiledGraph(self.name, original.forward, self.thread_calls.add)
        try:
            layers, others = layers_of(module)
            if self.image_sizes_vary:
                layers, grouped = for_any_image_size(layers)
                others |= grouped
            with unset_fake_temporarily():
                if self.survey and self.survey.takes(layers, self.chooser):
                    return self.survey.counting(layers, graph)
                self.on_compile(self.name)
                decisions = self.chooser.decide(layers)
                graph.decisions = [*decisions.values(), *self.chooser.describe_others(others)]
            ours = {layer: each.kernel for layer, each in decisions.items() if each.kernel}
            graph.use(self._program(module, inputs, ours))
        except RestartAnalysis:  # no failure: Dynamo is to trace it again
            raise
        except Exception as error:
            graph.give_up(error)
        self.graphs.append(graph)
        return graph

    def _program(
        self, module: torch.fx.GraphModule, inputs: list[Any], ours: Mapping[Layer, Kernel]
    ) -> Program:
        parameters = set(parameter_positions())
        devices = {each.device for each in inputs if isinstance(each, torch.Tensor)}
        gpu = next((each for each in devices if each.type == "cuda"), None)
        replayed_on = gpu if self.settings.replays and can_capture(module.graph) else None
        kernels = [LayerKernel(kernel, layer.constants) for layer, kernel in ours.items()]
        options = self.settings.for_inductor([layer.input.device for layer in ours], devices)
        kept, tables = list(range(len(inputs))), []
        if ours:
            kept = rewrite(module, ours)
            with detect_fake_mode(inputs):
                tables.append(torch.empty(2 + len(ours), dtype=torch.int64, device="cpu"))
        code = compile_with_inductor(module, [*(inputs[i] for i in kept), *tables], options)
        return Program(code, kept, kernels, parameters, replayed_on)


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
    if module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        reason = "the graph uses as_strided, so its tensors must keep their strides"
        return [], others | {each.product: reason for layer in layers for each in layer.branches}
    return layers, others
