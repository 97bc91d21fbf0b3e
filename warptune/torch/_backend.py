"""The torch.compile backend: our kernels for the layers, and Inductor for all the rest."""

from __future__ import annotations

import copy
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from warptune._kernel import Kernel
from warptune.torch._binding import LayerKernel
from warptune.torch._choosing import Chooser
from warptune.torch._compiled import CompiledGraph, Program
from warptune.torch._cuda_graphs import Code, can_capture
from warptune.torch._dropout import remove_idle_dropouts
from warptune.torch._fusing import find_layers
from warptune.torch._layers import Layer
from warptune.torch._lowering import CACHE_TAG
from warptune.torch._patches import for_any_image_size
from warptune.torch._rewriting import rewrite
from warptune.torch._settings import Settings
from warptune.torch._survey import Survey

_PRODUCTS = (torch.nn.functional.linear, torch.matmul, operator.matmul, "matmul")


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
        parameters = set(_parameter_positions())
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
        tag = torch.compiler.config.cache_key_tag + CACHE_TAG
        with torch.compiler.config.patch(cache_key_tag=tag):
            code = compile_fx(module, [*(inputs[i] for i in kept), *tables], config_patches=options)
        return Program(code, kept, kernels, parameters, replayed_on)


def backend(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Code:
    """What `torch.compile(model, backend="warptune")` calls."""
    return Backend(Settings.of(mode, options))(module, inputs)


def trace_to_aten(module: torch.fx.GraphModule, inputs: Sequence[Any], then: Code) -> Code:
    """`then` compiles the functional graph, in which activations and norms are still whole."""
    remove_idle_dropouts(module)
    _fold_batches(module)
    return aot_autograd(fw_compiler=then)(module, inputs)  # type: ignore[no-any-return]


def _fold_batches(module: torch.fx.GraphModule) -> None:
    """Makes a batch of rows contiguous before its product, or that may become a batched one."""
    for node in module.graph.nodes:
        operands = [each.meta.get("example_value") for each in node.all_input_nodes[:2]]
        ranks = [getattr(each, "ndim", 0) for each in operands]
        if node.target in _PRODUCTS and len(node.args) > 1 and ranks[0] > 2 and ranks[1:] == [2]:
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_method("contiguous", node.args[:1]))
    module.recompile()


def layers_of(module: torch.fx.GraphModule) -> tuple[list[Layer], dict[torch.fx.Node, str]]:
    """Call this inside `trace_to_aten`, which knows the inputs that are parameters."""
    layers, others = find_layers(module.graph, _parameter_positions())
    if module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        reason = "the graph uses as_strided, so its tensors must keep their strides"
        return [], others | {each.product: reason for layer in layers for each in layer.branches}
    return layers, others


def _parameter_positions() -> list[int]:
    return list(TracingContext.get().fw_metadata.static_input_indices)
