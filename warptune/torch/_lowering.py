"""The operator that runs a bound layer, and how Inductor's wrappers call it.

Addresses come in a table that is an input of the graph, so the compiled code holds none, and
Inductor's cache serves the next process.
"""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V

from warptune.internal import native_call
from warptune.torch._binding import BoundLayer
from warptune.torch._op import dense

_CPP = Path(__file__).with_suffix(".cpp").read_text()
_FIRST_LAYER = 2  # in the table, as in the C++

CACHE_TAG = hashlib.sha256(_CPP.encode() + Path(__file__).read_bytes()).hexdigest()
"""Keeps Inductor's cache from serving code that another version of this module wrote."""


def address_table(layers: Sequence[BoundLayer]) -> torch.Tensor:
    library = native_call.native_library()
    functions = library.warptune_run, library.warptune_workspace_bytes
    words = [*map(native_call.address_of_function, functions), *(x.call.address for x in layers)]
    return torch.tensor(words, device="cpu")


def run_layer(
    table: torch.Tensor, index: int, tensors: Sequence[torch.Tensor], sizes: Sequence[int]
) -> None:
    """What `_lowering.cpp` does, for Inductor's Python wrapper. The last tensor is the result."""
    call = ctypes.c_int64.from_address(table.data_ptr() + 8 * (_FIRST_LAYER + index)).value
    tensors, out = list(map(dense, tensors)), tensors[-1]
    given = [*(each.data_ptr() for each in tensors), *sizes]
    if out.is_cpu:
        native_call.run(call, given)
        return
    size = native_call.workspace_bytes(call, given)
    workspace = out.new_empty(size, dtype=torch.uint8) if size else out
    stream = torch._C._cuda_getCurrentRawStream(out.device.index)
    native_call.run(call, given, workspace.data_ptr(), stream)


extern_kernels.warptune_layer = run_layer


@torch.library.custom_op("warptune::layer", mutates_args=())  # type: ignore[untyped-decorator]
def _layer(
    table: torch.Tensor, index: int, inputs: list[torch.Tensor], sizes: list[int], shape: list[int]
) -> torch.Tensor:
    """`sizes` are the kernel's dynamic dimensions, and `shape` is the result's."""
    out = inputs[0].new_empty(shape)
    run_layer(table, index, [*inputs, out], sizes)
    return out


@_layer.register_fake  # type: ignore[untyped-decorator]
def _(table: Any, index: int, inputs: list[torch.Tensor], sizes: Any, shape: Any) -> torch.Tensor:
    return inputs[0].new_empty(shape)


LAYER = torch.ops.warptune.layer.default


class _LayerCall(ir.ExternKernelOut):  # type: ignore[misc]
    def codegen(self, wrapper: Any) -> None:
        table, *tensors = (each.codegen_reference() for each in (*self.inputs, self))
        index, *sizes = self.constant_args
        lists = ", ".join(tensors), ", ".join(map(wrapper.codegen_sizevar, sizes))
        if not V.graph.cpp_wrapper:
            line = "extern_kernels.warptune_layer({}, {}, [{}], [{}])"
        else:
            line = "warptune_layer({}, {}, {{{}}}, {{{}}});"
            if "warptune_layer" not in wrapper.header.getvalue():
                on_gpu = int(self.get_device().type == "cuda")
                wrapper.header.splice(f"#define WARPTUNE_ON_GPU {on_gpu}\n{_CPP}")
        wrapper.writeline(line.format(table, index, *lists))


@lowering.register_lowering(LAYER, type_promotion_kind=None)  # type: ignore[untyped-decorator]
def _(table: Any, index: int, inputs: list[Any], sizes: list[Any], shape: list[Any]) -> Any:
    tensors = [
        ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(each))
        for each in (table, *inputs)
    ]
    layout = ir.FixedLayout(inputs[0].get_device(), inputs[0].get_dtype(), shape)
    return ir.TensorBox.create(_LayerCall(layout, tensors, constant_args=(index, *sizes)))
