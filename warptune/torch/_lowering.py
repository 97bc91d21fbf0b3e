"""The operator that runs a bound layer, and its C++ for Inductor's wrapper.

Addresses come in a table that is an input of the graph, so the compiled code holds none, and
Inductor's cache serves the next process.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from warptune.internal.native_call import address_of_function, runner
from warptune.torch._binding import BoundLayer, by_handle

_RUN_LAYER = """
static void* warptune_address(AtenTensorHandle tensor) {
    void* address = nullptr;
    if (tensor) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &address));
    return address;
}

static __attribute__((noinline)) void warptune_layer(
    int index, int64_t size, AtenTensorHandle out, AtenTensorHandle table, AtenTensorHandle x,
    AtenTensorHandle residual = nullptr) {
    void** words = static_cast<void**>(warptune_address(table));
    auto run = reinterpret_cast<int (*)(void*, void*, void*, void*, int64_t)>(words[0]);
    if (run(words[1 + index], warptune_address(x), warptune_address(residual),
            warptune_address(out), size))
        throw std::bad_alloc();
}
"""


def address_table(layers: Sequence[BoundLayer], is_native: bool) -> torch.Tensor:
    """The C function that runs a layer, and then each layer's handle."""
    function = address_of_function(runner()) if is_native else 0
    return torch.tensor([function, *(each.handle for each in layers)], device="cpu")


@torch.library.custom_op("warptune::layer", mutates_args=())  # type: ignore[untyped-decorator]
def run_layer(
    table: torch.Tensor, index: int, x: torch.Tensor, residual: torch.Tensor | None, tail: list[int]
) -> torch.Tensor:
    """The result has `x`'s first axis, and then the axes of `tail`."""
    out = x.new_empty((len(x), *tail))
    added = None if residual is None else residual.contiguous()
    by_handle[int(table[1 + index])](x.contiguous(), added, out)
    return out


@run_layer.register_fake  # type: ignore[untyped-decorator]
def _(table: Any, index: int, x: torch.Tensor, residual: Any, tail: list[int]) -> torch.Tensor:
    return x.new_empty((x.shape[0], *tail))


LAYER = torch.ops.warptune.layer.default


class _LayerCall(ir.ExternKernelOut):  # type: ignore[misc]
    def codegen(self, wrapper: Any) -> None:
        if "warptune_layer" not in wrapper.header.getvalue():
            wrapper.header.splice(_RUN_LAYER)
        size = wrapper.codegen_sizevar(self.get_size()[0])
        tensors = (each.codegen_reference() for each in (self, *self.inputs))
        wrapper.writeline(f"warptune_layer({self.constant_args[0]}, {size}, {', '.join(tensors)});")


@lowering.register_lowering(LAYER, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _(table: Any, index: int, x: Any, residual: Any, tail: list[int]) -> Any:
    if not V.graph.cpp_wrapper:
        return lowering.fallback_handler(LAYER, add_to_fallback_set=False)(
            table, index, x, residual, tail
        )
    inputs = [
        ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(each))
        for each in (table, x, residual)
        if each is not None
    ]
    layout = ir.FixedLayout(x.get_device(), x.get_dtype(), [x.get_size()[0], *tail])
    return ir.TensorBox.create(_LayerCall(layout, inputs, constant_args=(index,)))
