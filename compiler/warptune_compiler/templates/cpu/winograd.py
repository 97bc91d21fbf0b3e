"""Winograd convolution on the CPU. A block takes its tiles through every stage, in cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warptune.internal.integers import cdiv, round_up
from warptune.operators.fields import ends
from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum, select
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cpu import cost, microkernel
from warptune_compiler.parts.cpu.channels_last import channels_last
from warptune_compiler.parts.cpu.instructions import FMA
from warptune_compiler.parts.cpu.lookahead import PanelPrefetch
from warptune_compiler.parts.cpu.microkernel import Lookahead, Microkernel, Row
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.packing import Runs, each_run, odd_lines
from warptune_compiler.parts.cpu.template import CpuTemplate
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.product import Result, is_inside, pixel_row, result_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.parts.winograd import Tiling, both_ways, tiling_of
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget


@dataclass(frozen=True)
class _Plan:
    tiling: Tiling
    kernel: Microkernel
    tiles: int  # in a block
    channels: int  # output channels in a block
    balanced: bool
    lookahead: bool


class CpuWinograd(CpuTemplate[Conv2d]):
    name = "cpu_winograd"
    operators = (Conv2d,)
    algorithm = "winograd"
    exact = False

    @classmethod
    def applies(cls, workload: Conv2d, target: CpuTarget) -> bool:
        if workload.algorithm == "auto":  # under `pack_once`, the weights are implicit GEMM's
            return workload.may_use_winograd("cpu") and not workload.pack_once
        return workload.algorithm == "winograd"

    def choices(self) -> Mapping[str, Sequence[Value]]:
        tiles, channels = self._tiles(2), self.workload.out_channels
        vectors = covering(cdiv(channels, Vectors(self.target).lanes), microkernel.VECTORS[:6])
        packs_once = self.workload.pack_once  # these two knobs set the weights' layout
        return {
            "tile": (2,) if packs_once else (2, 4),
            "rows": covering(tiles, microkernel.ROWS),
            "vectors": (min(2, vectors[-1]),) if packs_once else vectors,
            "unroll": (1, 2, 4),
            "prefetch": microkernel.PREFETCHES,
            "block_tiles": covering(tiles, (7, 14, 20, 28, 36, 50, 100, 200)),
            "block_n": covering(channels, (32, 64, 128, 256, 512)),
            "lookahead": (True, False),
        }

    def choose_default(self) -> Config:
        strict = self.workload.error_bound < self.workload.default_error_bound
        return self.fastest(
            tile=(2,) if strict else (2, 4),
            rows=(1, 4, 5, 6, 7, 8),
            vectors=(1, 2, 4),
            block_tiles=(14, 28, 50),
            block_n=(64, 128, 256),
        )

    def registers(self, config: Config) -> int:
        return self._kernel(config).registers

    def work(self, config: Config) -> cost.Work:
        plan, conv = self._plan(config), self.workload
        kernel, lanes, points = plan.kernel, plan.kernel.simd.lanes, plan.tiling.span**2
        tiles, sources, results = self._tiles(plan.tiling.size), conv.in_channels, conv.out_channels
        down, across = cdiv(tiles, plan.tiles), cdiv(results, plan.channels)
        panels, l2_bytes = cdiv(results, kernel.width), self.target.l2_bytes
        calls = points * cdiv(tiles, kernel.rows) * panels
        inner_bytes = 4 * sources * kernel.width
        weight_bytes = 4 * plan.tiling.weight_span**2 * sources * results
        step = kernel.cycles(kernel.rows, cost.vector_cycles(self.target, inner_bytes))
        edges = 20 + 2 * kernel.rows * kernel.vectors
        transforms = tiles * points * (7 * across * cdiv(sources, lanes) + 6 * cdiv(results, lanes))
        own = 4 * points * plan.tiles * (sources + kernel.width)
        block_bytes = own + weight_bytes / across
        spilled = 4 * points * tiles * sources * panels * max(1 - 0.6 * l2_bytes / own, 0)
        passes = down if block_bytes > 0.8 * l2_bytes else 1
        return cost.Work(
            blocks=down * across,
            cycles=calls * (sources * step + edges) + transforms,
            padded_flops=2 * calls * kernel.rows * kernel.width * sources,
            traffic_bytes=weight_bytes * passes + spilled + conv.bytes_moved,
            derived_bytes=weight_bytes,
            inner_bytes=inner_bytes,
            block_bytes=block_bytes,
            bytes_in_flight=4 * kernel.width * max(kernel.prefetch, 1),
            largest_block=min(plan.tiles, tiles) * min(plan.channels, results) / (tiles * results),
            prefetches=plan.lookahead,
        )

    def flops(self, config: Config) -> int:
        conv, size = self.workload, int(config["tile"])
        points = tiling_of(conv, size).span ** 2
        return 2 * points * self._tiles(size) * conv.in_channels * conv.out_channels

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        plan, result = self._plan(config), result_of(self.workload, arguments)
        conv, moved = channels_last(b, plan.kernel.simd, self.workload, arguments)
        plan = replace(plan, tiling=replace(plan.tiling, conv=conv))
        _Kernel(b, plan, result).emit(moved["x"], moved["w"])

    def _tiles(self, size: int) -> int:
        return ends(self.workload.batch)[1] * tiling_of(self.workload, size).per_image

    def _kernel(self, config: Config) -> Microkernel:
        return Microkernel.of(self.simd(config), config, self.gating, FMA)

    def _plan(self, config: Config) -> _Plan:
        kernel, size = self._kernel(config), int(config["tile"])
        return _Plan(
            tiling_of(self.workload, size),
            kernel,
            cost.evened(self._tiles(size), int(config["block_tiles"]), kernel.rows),
            cost.evened(self.workload.out_channels, int(config["block_n"]), kernel.columns),
            bool(config["balanced"]),
            bool(config["lookahead"]),
        )


class _Kernel:
    """Each thread has `inputs` [point, tile x pitch] and `products` [point, tile x width]."""

    def __init__(self, b: Builder, plan: _Plan, result: Result) -> None:
        self._b, self._plan, self._tiling, self._conv = b, plan, plan.tiling, plan.tiling.conv
        self._simd, self._output = plan.kernel.simd, Output(b, plan.kernel.simd, result)
        threads, points, width = self._simd.target.threads, plan.tiling.span**2, plan.kernel.width
        panels, sources = cdiv(self._conv.out_channels, width), self._conv.in_channels
        self._pitch, size = round_up(sources, 16), plan.tiling.size
        shape = [panels, plan.tiling.weight_span**2, sources, width]
        self._weights = b.workspace("weights", F32, shape)
        shape = [threads, points, odd_lines(plan.tiles * self._pitch)]
        self._inputs = b.workspace("inputs", F32, shape)
        shape = [threads, points, odd_lines(plan.tiles * width)]
        self._products = b.workspace("products", F32, shape)
        if result.planes:
            self._sums = b.workspace("sums", F32, [threads, size, plan.tiles * size, width])

    def emit(self, x: Tensor, w: Tensor) -> None:
        b, plan, results = self._b, self._plan, self._conv.out_channels
        self._transform_weights(w)
        tiles = x.shape[0] * self._tiling.per_image
        down, threads = ceil_div(tiles, plan.tiles), self._simd.target.threads
        blocks = down * cdiv(results, plan.channels)
        with b.launch("convolve", blocks, threads, balanced=plan.balanced) as (block, thread):
            first = b.let("first", block % down * plan.tiles)
            count = b.let("count", minimum(tiles - first, plan.tiles))
            start = b.let("start", block // down * plan.channels)
            self._transform_inputs(x, thread, first, count)
            stop = minimum(start + plan.channels, results)
            for channel in b.loop("channel", stop, start, plan.kernel.columns):
                self._multiply(thread, count, channel)
                for i in b.loop("i", count):
                    self._transform_outputs(thread, first, i, channel)
                if self._output.result.planes:
                    self._write_planes(thread, first, count, channel)

    def _transform_weights(self, w: Tensor) -> None:
        b, simd, tiling = self._b, self._simd, self._tiling
        panels, _, sources, width = self._weights.shape
        blocks, threads = panels * sources, simd.packing_threads
        with b.launch("transform_weights", blocks, threads, prepares=True) as (block, _):
            panel, source = b.let("panel", block // sources), b.let("source", block % sources)
            for j in b.loop("j", width, step=simd.lanes):
                result = b.let("result", panel * width + j)
                left = b.let("left", self._conv.out_channels - result)
                places = ([w.at(y, x, source, result) for x in range(3)] for y in range(3))
                taps = [[b.let("g", simd.load(at, left)) for at in line] for line in places]
                for y, row in enumerate(both_ways(b, tiling.weights, taps)):
                    for x, value in enumerate(row):
                        point = y * tiling.weight_span + x
                        b.store(self._weights.at(panel, point, source, j), value)

    def _transform_inputs(self, images: Tensor, thread: Expr, first: Expr, count: Expr) -> None:
        b, conv, simd, span = self._b, self._conv, self._simd, self._tiling.span
        inputs, pitch, rows = self._inputs, self._pitch, self._plan.kernel.rows
        half = b.local("half", simd.type, [span, span])
        for i in b.loop("i", count):
            image, top, left = self._tiling.corner(b, first + i)
            top, left = top * conv.stride[0], left * conv.stride[1]
            for c in b.loop("c", conv.in_channels, step=simd.lanes):
                for row in b.loop("row", span):
                    y, x = b.let("y", top + row - conv.padding[0]), left - conv.padding[1]
                    line = [self._pixel(images, image, y, x + j, c) for j in range(span)]
                    for j, value in enumerate(self._tiling.inputs(b, line)):
                        b.store(half.at(row, j), value)
                for column in b.loop("column", span):
                    line = [b.let("d", half[j, column]) for j in range(span)]
                    for j, value in enumerate(self._tiling.inputs(b, line)):
                        b.store(inputs.at(thread, j * span + column, i * pitch + c), value)
        for at in b.loop("at", ceil_div(count, rows) * rows * pitch, count * pitch, simd.lanes):
            for point in b.loop("point", span * span):
                b.store(inputs.at(thread, point, at), simd.zero)

    def _pixel(self, images: Tensor, image: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
        conv, simd = self._conv, self._simd
        value = simd.load(images.at(image, y, x, c), simd.left(conv.in_channels, c))
        return self._b.let("d", select(is_inside(conv, y, x), value, simd.zero))

    def _multiply(self, thread: Expr, count: Expr, channel: Expr) -> None:
        """A thread's `count` tiles, for the panel of output channels that starts at `channel`."""
        b, kernel, depth = self._b, self._plan.kernel, const(self._conv.in_channels)
        for point in b.loop("point", self._tiling.span**2):
            index = b.let("index", self._tiling.weight_index(point))
            weights = self._weights.at(channel // kernel.width, index, 0, 0)
            for i in b.loop("i", count, step=kernel.rows):
                acc, first = kernel.zeros(b), self._inputs.at(thread, point, i * self._pitch)
                rows = [Row(first.shifted(row * self._pitch)) for row in range(kernel.rows)]
                lookahead = self._lookahead(weights, i) if self._plan.lookahead else None
                kernel.accumulate(b, acc, rows, kernel.panel_from(weights), depth, lookahead)
                for (row, j), total in acc.items():
                    at = (i + row) * kernel.width + j * self._simd.lanes
                    b.store(self._products.at(thread, point, at), total[()])

    def _lookahead(self, weights: Ref, i: Expr) -> Lookahead:
        """Fetches the weights of the next point, which follow these."""
        kernel, depth = self._plan.kernel, self._conv.in_channels
        following = Runs([weights.shifted(depth * kernel.width)], depth * kernel.width)
        tiles, done = self._plan.tiles // kernel.rows, i // kernel.rows * depth
        prefetch = PanelPrefetch(following, tiles, depth, done)
        return Lookahead(partial(prefetch.fetch, self._b), prefetch.spacing)

    def _transform_outputs(self, thread: Expr, first: Expr, i: Expr, channel: Expr) -> None:
        b, conv, simd, tiling = self._b, self._conv, self._simd, self._tiling
        span, columns, sums = tiling.span, self._plan.kernel.columns, self._products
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
        for run, low, high in each_run(b, first, count, tiling.across):
            tile = b.let("tile", run * tiling.across + low)
            image, top, left = tiling.corner(b, tile)
            pixels = b.let("pixels", minimum(high * tiling.size, conv.out_width) - left)
            for y in b.loop("y", minimum(conv.out_height - top, tiling.size)):
                sums = partial(self._sum, self._sums.at(thread, y, (tile - first) * tiling.size, 0))
                row = b.let("row", pixel_row(conv, image, top + y, left))
                self._output.write_planes(sums, row, channel, pixels, channels)

    def _sum(self, first: Ref, pixel: Expr, channel: Expr) -> Ref:
        return first.shifted(pixel * self._plan.kernel.width + channel)
