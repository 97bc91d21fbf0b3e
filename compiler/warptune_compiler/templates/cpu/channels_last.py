"""Turns an `nchw` convolution into an `nhwc` one, whose channels fill the vectors.

Transposing the image once on each side costs far less than gathering it for every tap.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from warptune.workloads import Conv2d, Workload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import ceil_div, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.templates.template import Arguments

_W = TypeVar("_W", bound=Workload)


@contextmanager
def channels_last(
    b: Builder, simd: Vectors, workload: _W, arguments: Arguments
) -> Iterator[tuple[_W, Arguments]]:
    """What to compute inside the block. Any other workload comes through unchanged."""
    if not isinstance(workload, Conv2d) or workload.layout == "nhwc":
        yield workload, arguments
        return
    x, w, out = arguments["x"], arguments["w"], arguments["out"]
    moved = {
        "x": b.workspace("x_nhwc", x.type, [x.shape[axis] for axis in (0, 2, 3, 1)]),
        "w": b.workspace("w_nhwc", w.type, [w.shape[axis] for axis in (2, 3, 1, 0)]),
        "out": b.workspace("out_nhwc", out.type, [out.shape[axis] for axis in (0, 2, 3, 1)]),
    }
    _reorder_weights(b, simd, w, moved["w"])
    _transpose(b, simd, "to_nhwc", x.reshape(*x.shape[:2], x.shape[2] * x.shape[3]), moved["x"])
    twin: _W = workload.model_copy(update={"layout": "nhwc"})
    yield twin, Arguments({**arguments.tensors, **moved}, arguments.sizes)
    images, channels, height, width = out.shape
    _transpose(b, simd, "to_nchw", moved["out"].reshape(images, height * width, channels), out)


def _reorder_weights(b: Builder, simd: Vectors, w: Tensor, to: Tensor) -> None:
    results, sources, height, width = w.shape
    with b.launch("reorder_weights", sources, simd.target.threads, prepares=True) as (source, _):
        for result in b.loop("result", results):
            for y in b.loop("y", height):
                for x in b.loop("x", width):
                    b.store(to.at(y, x, source, result), w[result, source, y, x])


def _transpose(b: Builder, simd: Vectors, name: str, source: Tensor, to: Tensor) -> None:
    """Swaps the last two of `source`'s three axes. A block takes a vector's worth of columns."""
    (images, rows, columns), lanes = source.shape, simd.lanes
    to, across = to.reshape(images, columns, rows), ceil_div(columns, lanes)
    with b.launch(name, images * across, simd.target.threads) as (block, _):
        image, column = b.let("image", block // across), b.let("column", block % across * lanes)
        for row in b.loop("row", rows, step=lanes):
            places = (source.at(image, minimum(row + i, rows - 1), column) for i in range(lanes))
            lines = [b.let("line", simd.load(each, simd.left(columns, column))) for each in places]
            for i, line in enumerate(simd.transpose(b, lines)):
                with b.when(column + i < columns):
                    simd.store(b, to.at(image, column + i, row), line, simd.left(rows, row))
