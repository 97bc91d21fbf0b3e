"""The kernel of a Winograd convolution. A block takes its tiles through every stage, in cache."""

from __future__ import annotations

from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, minimum, select
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.product import Result, is_inside, pixel_row
from warptune_compiler.templates.cpu.output import Output
from warptune_compiler.templates.cpu.packing import cut_into_runs, matrix_from
from warptune_compiler.templates.cpu.winograd_products import Plan, Products


class Stages:
    def __init__(
        self, b: Builder, plan: Plan, x: Tensor, products: Products, result: Result
    ) -> None:
        self._b, self._plan, self._x, self._products = b, plan, x, products
        self._tiling, self._conv, self._simd = plan.tiling, plan.tiling.conv, plan.kernel.simd
        self._output = Output(b, self._simd, result)
        if result.planes:
            threads, size = self._simd.target.threads, plan.tiling.size
            shape = [threads, size, plan.tiles * size, plan.kernel.width]
            self._sums = b.workspace("sums", F32, shape)

    def emit(self) -> None:
        b, plan, results = self._b, self._plan, self._conv.out_channels
        tiles = self._x.shape[0] * self._tiling.per_image
        down, threads = ceil_div(tiles, plan.tiles), self._simd.target.threads
        blocks = down * cdiv(results, plan.channels)
        with b.launch("convolve", blocks, threads, balanced=plan.balanced) as (block, thread):
            first = b.let("first", block % down * plan.tiles)
            count = b.let("count", minimum(tiles - first, plan.tiles))
            start = b.let("start", block // down * plan.channels)
            self._transform_inputs(thread, first, count)
            stop = minimum(start + plan.channels, results)
            for channel in b.loop("channel", stop, start, plan.kernel.columns):
                self._products.multiply(thread, count, channel)
                for i in b.loop("i", count):
                    self._transform_outputs(thread, first, i, channel)
                if self._output.result.planes:
                    self._write_planes(thread, first, count, channel)

    def _transform_inputs(self, thread: Expr, first: Expr, count: Expr) -> None:
        b, conv, simd, span = self._b, self._conv, self._simd, self._tiling.span
        inputs, pitch, rows = self._products.inputs, self._products.pitch, self._plan.kernel.rows
        half = b.local("half", simd.type, [span, span])
        for i in b.loop("i", count):
            image, top, left = self._tiling.corner(b, first + i)
            top, left = top * conv.stride[0], left * conv.stride[1]
            for c in b.loop("c", conv.in_channels, step=simd.lanes):
                for row in b.loop("row", span):
                    y, x = b.let("y", top + row - conv.padding[0]), left - conv.padding[1]
                    line = [self._pixel(image, y, x + j, c) for j in range(span)]
                    for j, value in enumerate(self._tiling.inputs(b, line)):
                        b.store(half.at(row, j), value)
                for column in b.loop("column", span):
                    line = [b.let("d", half[j, column]) for j in range(span)]
                    for j, value in enumerate(self._tiling.inputs(b, line)):
                        b.store(inputs.at(thread, j * span + column, i * pitch + c), value)
        for at in b.loop("at", ceil_div(count, rows) * rows * pitch, count * pitch, simd.lanes):
            for point in b.loop("point", span * span):
                b.store(inputs.at(thread, point, at), simd.zero)

    def _pixel(self, image: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        conv, simd = self._conv, self._simd
        value = simd.load(self._x.at(image, y, x, c), simd.left(conv.in_channels, c))
        return self._b.let("d", select(is_inside(conv, y, x), value, simd.zero))

    def _transform_outputs(self, thread: Expr, first: Expr, i: Expr, channel: Expr) -> None:
        b, conv, simd, tiling = self._b, self._conv, self._simd, self._tiling
        span, columns, sums = tiling.span, self._plan.kernel.columns, self._products.sums
        image, top, left = tiling.corner(b, first + i)
        half = b.local("half", simd.type, [tiling.size, span])
        for j in b.loop("j", minimum(conv.out_channels - channel, columns), step=simd.lanes):
            for column in b.loop("column", span):
                places = (sums.at(thread, y * span + column, i * columns + j) for y in range(span))
                line = [b.let("product", simd.load(place)) for place in places]
                for y, value in enumerate(tiling.outputs(b, line)):
                    b.store(half.at(y, column), value)
            for row in b.loop("row", minimum(conv.out_height - top, tiling.size)):
                line = [b.let("product", half[row, x]) for x in range(span)]
                for x, value in enumerate(tiling.outputs(b, line)):
                    with b.when(left + x < conv.out_width):
                        if self._output.result.planes:
                            b.store(self._sums.at(thread, row, i * tiling.size + x, j), value)
                        else:
                            pixel, c = pixel_row(conv, image, top + row, left + x), channel + j
                            self._output.write([value], pixel, c, simd.left(conv.out_channels, c))

    def _write_planes(self, thread: Expr, first: Expr, count: Expr, channel: Expr) -> None:
        """Tiles that lie side by side make runs of pixels."""
        b, conv, tiling = self._b, self._conv, self._tiling
        channels = b.let("channels", minimum(conv.out_channels - channel, self._plan.kernel.width))
        for run, low, high in cut_into_runs(b, first, count, tiling.across):
            tile = b.let("tile", run * tiling.across + low)
            image, top, left = tiling.corner(b, tile)
            pixels = b.let("pixels", minimum(high * tiling.size, conv.out_width) - left)
            for y in b.loop("y", minimum(conv.out_height - top, tiling.size)):
                sums = self._sums.at(thread, y, (tile - first) * tiling.size, 0)
                row = b.let("row", pixel_row(conv, image, top + y, left))
                place = matrix_from(sums, self._plan.kernel.width)
                self._output.write_planes(place, row, channel, pixels, channels)
