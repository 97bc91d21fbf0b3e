"""Turns the inputs of an `nchw` convolution into `nhwc` ones, whose channels fill the vectors.

Transposing the image once costs far less than gathering it for every tap. The result needs no
launch of its own: `Output.write_planes` transposes it as it is made.
"""

from __future__ import annotations

from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import ceil_div, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.template import Arguments


def channels_last(
    b: Builder, simd: Vectors, conv: Conv2d, arguments: Arguments
) -> tuple[Conv2d, Arguments]:
    """The `nhwc` convolution that has the same sums, with its `x` and `w`."""
    if conv.layout == "nhwc":
        return conv, arguments
    moved = {"w": nhwc_weights(b, simd, arguments["w"]), "x": _nhwc_image(b, simd, arguments["x"])}
    twin = conv.model_copy(update={"layout": "nhwc"})
    return twin, Arguments({**arguments.tensors, **moved}, arguments.sizes)


def nhwc_weights(b: Builder, simd: Vectors, w: Tensor) -> Tensor:
    results, sources, height, width = w.shape
    to = b.workspace("w_nhwc", w.type, [height, width, sources, results])
    with b.launch("reorder_weights", sources, simd.packing_threads, prepares=True) as (source, _):
        for result in b.loop("result", results):
            for y in b.loop("y", height):
                for x in b.loop("x", width):
                    b.store(to.at(y, x, source, result), w[result, source, y, x])
    return to


def _nhwc_image(b: Builder, simd: Vectors, x: Tensor) -> Tensor:
    """A block takes a vector's worth of pixels."""
    (images, channels, height, width), lanes = x.shape, simd.lanes
    pixels, moved = height * width, b.workspace("x_nhwc", x.type, [images, height, width, channels])
    source, to = x.reshape(images, channels, pixels), moved.reshape(images, pixels, channels)
    across = ceil_div(pixels, lanes)
    with b.launch("to_nhwc", images * across, simd.target.threads) as (block, _):
        image, pixel = b.let("image", block // across), b.let("pixel", block % across * lanes)
        for c in b.loop("c", channels, step=lanes):
            places = (source.at(image, minimum(c + i, channels - 1), pixel) for i in range(lanes))
            lines = [b.let("line", simd.load(each, simd.left(pixels, pixel))) for each in places]
            for i, line in enumerate(simd.transpose(b, lines)):
                with b.when(pixel + i < pixels):
                    simd.store(b, to.at(image, pixel + i, c), line, simd.left(channels, c))
    return moved
