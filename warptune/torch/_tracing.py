"""Takes Dynamo's graph through AOTAutograd and Inductor.

Each of the two wraps its code in Python that replays writes to inputs and rebuilds views. A model
whose blocks are compiled apart would pay for that in every block, so it is left out wherever it has
nothing to do.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from warptune.torch._cuda_graphs import Code
from warptune.torch._dropout import remove_idle_dropouts
from warptune.torch._lowering import CACHE_TAG

_PRODUCTS = (torch.nn.functional.linear, torch.matmul, operator.matmul, "matmul")


class _Unwrapped:
    """A compiler that notes its code, if that can be called in place of AOTAutograd's wrapper."""

    def __init__(self, compiler: Code, module: torch.fx.GraphModule) -> None:
        self._compiler, self._counts = compiler, _counts(module)
        self.__name__ = "warptune"
        values = (node.meta.get("example_value") for node in module.graph.nodes)
        has_subclasses = any(map(is_traceable_wrapper_subclass, values))
        self._is_plain = not has_subclasses and not torch._C._is_any_autocast_enabled()
        self._code: Code | None = None

    def __call__(self, module: torch.fx.GraphModule, *arguments: Any, **keywords: Any) -> Code:
        traced = TracingContext.get().fw_metadata
        has_work = (
            any(each.mutates_data or each.mutates_metadata for each in traced.input_info)
            or traced.num_outputs_aliased
            or traced.grad_enabled_mutation is not None
            or _counts(module) != self._counts
        )
        code: Code = self._compiler(module, *arguments, **keywords)
        if self._is_plain and not has_work and getattr(code, "_boxed_call", False):
            self._code = code
        return code

    def instead_of(self, wrapped: Code) -> Code:
        code = self._code
        return wrapped if code is None else lambda *inputs: code(list(inputs))


def trace_to_aten(module: torch.fx.GraphModule, inputs: Sequence[Any], then: Code) -> Code:
    """`then` compiles the functional graph, in which activations and norms are still whole."""
    remove_idle_dropouts(module)
    _fold_batches(module)
    compiler = _Unwrapped(then, module)
    return compiler.instead_of(aot_autograd(fw_compiler=compiler)(module, inputs))


def parameter_positions() -> list[int]:
    """Of the inputs that are parameters or buffers. Call it within `trace_to_aten`."""
    return list(TracingContext.get().fw_metadata.static_input_indices)


def compile_with_inductor(
    module: torch.fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]
) -> Code:
    compiler = _Unwrapped(compile_fx_inner, module)
    tag = torch.compiler.config.cache_key_tag + CACHE_TAG
    with torch.compiler.config.patch(cache_key_tag=tag):
        return compiler.instead_of(compile_fx(module, inputs, compiler, dict(options)))


def _counts(module: torch.fx.GraphModule) -> tuple[int, int]:
    """Of its inputs and its outputs."""
    graph = module.graph
    return len(graph.find_nodes(op="placeholder")), len(graph.output_node().args[0])


def _fold_batches(module: torch.fx.GraphModule) -> None:
    """Makes a batch of rows contiguous before its product, or that may become a batched one."""
    for node in module.graph.nodes:
        operands = [each.meta.get("example_value") for each in node.all_input_nodes[:2]]
        ranks = [getattr(each, "ndim", 0) for each in operands]
        if node.target in _PRODUCTS and len(node.args) > 1 and ranks[0] > 2 and ranks[1:] == [2]:
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_method("contiguous", node.args[:1]))
    module.recompile()
