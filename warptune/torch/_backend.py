"""The torch.compile backend: our kernels for the layers, and Inductor for all the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils.weak import WeakIdKeyDictionary

from warptune.torch._binding import BoundLayer, LayerKernel, require_originals, runs_on_cpu
from warptune.torch._choosing import Chooser, Decision, describe_others
from warptune.torch._fusing import find_layers
from warptune.torch._layers import Layer
from warptune.torch._lowering import address_table
from warptune.torch._rewriting import rewrite
from warptune.torch._stamps import Stamp

Compiled = Callable[..., Any]


class CompiledGraph:
    """Inductor's code, behind a check that the packed weights are those of this call."""

    _boxed_call = True  # it takes its inputs as one list

    def __init__(
        self, code: Compiled, kept: list[int], kernels: list[LayerKernel], is_native: bool
    ) -> None:
        self._code, self._kept, self._kernels, self._is_native = code, kept, kernels, is_native
        self._packed = sorted({i for each in kernels for i in each.positions})
        self._bindings = WeakIdKeyDictionary()  # one graph serves every instance of a model
        self.packed_parameters, self.read_parameters = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def __call__(self, inputs: list[Any]) -> Any:
        parameters = [inputs[i] for i in self._packed]
        binding = self._bindings.get(parameters[0])
        if binding is None or not binding[0].matches(parameters):
            binding = self._bindings[parameters[0]] = Stamp(parameters), *self._bind(inputs)
        return self._code(*[inputs[i] for i in self._kept], binding[1])

    @property
    def layers(self) -> list[BoundLayer]:
        return [layer for _, _, layers in self._bindings.values() for layer in layers]

    def _bind(self, inputs: list[Any]) -> tuple[torch.Tensor, list[BoundLayer]]:
        read = [inputs[i] for i in self._kept if isinstance(inputs[i], torch.Tensor)]
        require_originals(read)
        layers = [each.bind(inputs) for each in self._kernels]
        for tensor in read:
            self.read_parameters[tensor] = True
        for i in self._packed:
            self.packed_parameters[inputs[i]] = True
        return address_table(layers, self._is_native), layers


class Backend:
    """It uses stored records, and never tunes."""

    def __init__(self) -> None:
        self.chooser = Chooser()
        self.decisions: list[list[Decision]] = []  # for each graph
        self.graphs: list[CompiledGraph] = []

    def __call__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Compiled:
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            return module.forward  # type: ignore[no-any-return]
        return trace_to_aten(module, inputs, self._compile)

    def weight_bytes(self) -> tuple[int, int]:
        """Of the packed weights, and of the parameters that they were made from."""
        layers = {layer for graph in self.graphs for layer in graph.layers}
        parameters = {each for graph in self.graphs for each in graph.packed_parameters}
        return sum(each.bytes for each in layers), sum(each.nbytes for each in parameters)

    def _compile(self, module: torch.fx.GraphModule, inputs: list[Any]) -> Compiled:
        layers, others = layers_of(module)
        with unset_fake_temporarily():
            self.chooser.fetch(layers)
            decisions = {layer: self.chooser.decide(layer) for layer in layers}
            self.decisions.append([*decisions.values(), *describe_others(others)])
        ours = {layer: each.kernel for layer, each in decisions.items() if each.kernel}
        if not ours:
            return _checking_originals(compile_fx(module, inputs))
        with detect_fake_mode(inputs):
            table = torch.empty(1 + len(ours), dtype=torch.int64, device="cpu")
        kept = rewrite(module, list(ours))
        tensors = (each for each in inputs if isinstance(each, torch.Tensor))
        is_native = all(each.is_cpu for each in tensors) and all(map(runs_on_cpu, ours.values()))
        options = {"cpp_wrapper": is_native}
        code = compile_fx(module, [*(inputs[i] for i in kept), table], config_patches=options)
        kernels = [LayerKernel(kernel, layer.constants) for layer, kernel in ours.items()]
        self.graphs.append(CompiledGraph(code, kept, kernels, is_native))
        return self.graphs[-1]


def backend(module: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Compiled:
    """What `torch.compile(model, backend="warptune")` calls."""
    return Backend()(module, inputs)


def trace_to_aten(module: torch.fx.GraphModule, inputs: Sequence[Any], then: Compiled) -> Compiled:
    """`then` compiles the functional graph, in which activations and norms are still whole."""
    return aot_autograd(fw_compiler=then)(module, inputs)  # type: ignore[no-any-return]


def layers_of(module: torch.fx.GraphModule) -> tuple[list[Layer], dict[torch.fx.Node, str]]:
    """Call this inside `trace_to_aten`, which knows the inputs that are parameters."""
    layers, others = find_layers(
        module.graph, TracingContext.get().fw_metadata.static_input_indices
    )
    if module.graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        reason = "the graph uses as_strided, so its tensors must keep their strides"
        return [], others | {each.product: reason for layer in layers for each in layer.branches}
    return layers, others


def _checking_originals(code: Compiled) -> Compiled:
    def run(inputs: list[Any]) -> Any:
        require_originals(inputs)
        return code(*inputs)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
