"""Winograd convolution on the CPU. A block takes its tiles through every stage, in cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from warptune.internal.integers import cdiv, round_up
from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum, select
from warptune_compiler.ir.memory import Ref
from warptune_compiler.ir.types import F32
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates import winograd
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.base import CpuTemplate
from warptune_compiler.templates.cpu.channels_last import channels_last
from warptune_compiler.templates.cpu.lookahead import PanelPrefetch
from warptune_compiler.templates.cpu.microkernel import (
    PREFETCHES,
    ROWS,
    VECTORS,
    Lookahead,
    Microkernel,
    Row,
)
from warptune_compiler.templates.cpu.output import Output
from warptune_compiler.templates.cpu.packing import Runs, cut_into_runs, matrix_from, odd_lines
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.templates.product import Result, is_inside, pixel_row, result_of
from warptune_compiler.templates.template import Arguments, covering


@dataclass(frozen=True)
class _Plan:
    tiling: winograd.Tiling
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
        # Its weights depend on the tile, and are several times as large.
        return winograd.suits(workload) and (not workload.pack_once or workload.algorithm != "auto")

    def choices(self) -> Mapping[str, Sequence[Value]]:
        tiles, channels = self._tiles(2), self.workload.out_channels
        return {
            "tile": (2, 4),
            "rows": covering(tiles, ROWS),
            "vectors": covering(cdiv(channels, Vectors(self.target).lanes), VECTORS[:6]),
            "unroll": (1, 2, 4),
            "prefetch": PREFETCHES,
            "block_tiles": covering(tiles, (7, 14, 20, 28, 36, 50, 100, 200)),
            "block_n": covering(channels, (32, 64, 128, 256, 512)),
            "balanced": (False, True),
            "lookahead": (True, False),
        }

    def choose_default(self) -> Config:
        strict = self.workload.error_bound < self.workload.default_error_bound
        return self.fastest(
            tile=(2,) if strict else (2, 4),
            rows=(1, 4, 5, 6, 7, 8),
            vectors=(1, 2, 4),
            balanced=(False, True),
            block_tiles=(14, 28, 50),
            block_n=(64, 128, 256),
        )

    def why_invalid(self, config: Config) -> str | None:
        return Microkernel.of(self.simd(config), config).why_invalid()

    def features(self, config: Config) -> Mapping[str, float]:
        plan, conv = self._plan(config), self.workload
        kernel, lanes, points = plan.kernel, plan.kernel.simd.lanes, plan.tiling.span**2
        tiles, sources, results = self._tiles(plan.tiling.size), conv.in_channels, conv.out_channels
        down, across = cdiv(tiles, plan.tiles), cdiv(results, plan.channels)
        calls = points * cdiv(tiles, kernel.rows) * cdiv(results, kernel.columns)
        inner = 4 * sources * kernel.columns
        step = kernel.cycles(kernel.rows, cost.vector_cycles(self.target, inner))
        transforms = tiles * points * (4 * across * cdiv(sources, lanes) + 3 * cdiv(results, lanes))
        weight_bytes = 4 * points * sources * results
        own = 4 * points * plan.tiles * (sources + kernel.columns)
        spilled = (
            4
            * points
            * tiles
            * sources
            * cdiv(results, kernel.columns)
            * (own > self.target.l2_bytes)
        )
        work = cost.Work(
            blocks=down * across,
            cycles=calls * (sources * step + 20 + kernel.rows * kernel.vectors) + transforms,
            padded_flops=2 * calls * kernel.rows * kernel.columns * sources,
            useful_flops=2 * points * tiles * sources * results,
            traffic_bytes=weight_bytes * down + spilled + conv.bytes_moved,
            compulsory_bytes=conv.bytes_moved + weight_bytes,
            inner_bytes=inner,
            block_bytes=own + weight_bytes / across,
            bytes_in_flight=4 * kernel.columns * max(kernel.prefetch, 1),
            balanced=plan.balanced,
            largest_block=min(plan.tiles, tiles) * min(plan.channels, results) / (tiles * results),
            prefetches=plan.lookahead,
        )
        return cost.features(self.simd(config).target, work)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        plan, result = self._plan(config), result_of(self.workload, arguments)
        conv, moved = channels_last(b, plan.kernel.simd, self.workload, arguments)
        _Stages(b, moved, result, replace(plan, tiling=replace(plan.tiling, conv=conv))).emit()

    def _tiles(self, size: int) -> int:
        batch = self.workload.batch
        images = batch if isinstance(batch, int) else batch.max
        return images * winograd.Tiling(self.workload, size).per_image

    def _plan(self, config: Config) -> _Plan:
        kernel, size = Microkernel.of(self.simd(config), config), int(config["tile"])
        return _Plan(
            winograd.Tiling(self.workload, size),
            kernel,
            cost.evened(self._tiles(size), int(config["block_tiles"]), kernel.rows),
            cost.evened(self.workload.out_channels, int(config["block_n"]), kernel.columns),
            bool(config["balanced"]),
            bool(config["lookahead"]),
        )


class _Stages:
    def __init__(self, b: Builder, arguments: Arguments, result: Result, plan: _Plan) -> None:
        self._output = Output(b, plan.kernel.simd, result)
        self._b, self._arguments, self._plan = b, arguments, plan
        self._tiling, self._conv, self._simd = plan.tiling, plan.tiling.conv, plan.kernel.simd
        threads, points, columns = (
            self._simd.target.threads,
            plan.tiling.span**2,
            plan.kernel.columns,
        )
        panels, sources = cdiv(self._conv.out_channels, columns), self._conv.in_channels
        self._pitch = round_up(sources, 16)
        self._u = b.workspace("weights", F32, [panels, points, sources, columns])
        # An odd number of cache lines to a point keeps one tile's points in different sets.
        self._v = b.workspace("inputs", F32, [threads, points, odd_lines(plan.tiles * self._pitch)])
        self._m = b.workspace("products", F32, [threads, points, odd_lines(plan.tiles * columns)])
        if result.planes:
            size = plan.tiling.size
            self._sums = b.workspace("sums", F32, [threads, size, plan.tiles * size, columns])

    def emit(self) -> None:
        b, plan, results = self._b, self._plan, self._conv.out_channels
        self._transform_weights()
        tiles = self._arguments["x"].shape[0] * self._tiling.per_image
        down, threads = ceil_div(tiles, plan.tiles), self._simd.target.threads
        blocks = down * cdiv(results, plan.channels)
        with b.launch("convolve", blocks, threads, balanced=plan.balanced) as (block, thread):
            first = b.let("first", block % down * plan.tiles)
            count = b.let("count", minimum(tiles - first, plan.tiles))
            start = b.let("start", block // down * plan.channels)
            self._transform_inputs(thread, first, count)
            stop = minimum(start + plan.channels, results)
            for channel in b.loop("channel", stop, start, plan.kernel.columns):
                self._multiply(thread, channel // plan.kernel.columns, count)
                for i in b.loop("i", count):
                    self._transform_outputs(thread, first, i, channel)
                if self._output.result.planes:
                    self._write_planes(thread, first, count, channel)

    def _transform_weights(self) -> None:
        b, conv, simd, w = self._b, self._conv, self._simd, self._arguments["w"]
        columns, sources, span = self._plan.kernel.columns, conv.in_channels, self._tiling.span
        blocks, threads = self._u.shape[0] * sources, simd.target.threads
        with b.launch("transform_weights", blocks, threads, prepares=True) as (block, _):
            panel, source = b.let("panel", block // sources), b.let("source", block % sources)
            for j in b.loop("j", columns, step=simd.lanes):
                result = b.let("result", panel * columns + j)
                left = b.let("left", conv.out_channels - result)
                taps = [
                    [b.let("g", simd.load(w.at(y, x, source, result), left)) for x in range(3)]
                    for y in range(3)
                ]
                for y, row in enumerate(winograd.both_ways(b, self._tiling.weights, taps)):
                    for x, value in enumerate(row):
                        b.store(self._u.at(panel, y * span + x, source, j), value)

    def _transform_inputs(self, thread: Expr, first: Expr, count: Expr) -> None:
        b, conv, simd, span = self._b, self._conv, self._simd, self._tiling.span
        half = b.local("half", simd.type, [span, span])
        for i in b.loop("i", count):
            image, top, left = self._tiling.corner(b, first + i)
            for c in b.loop("c", conv.in_channels, step=simd.lanes):
                for row in b.loop("row", span):
                    y, line = b.let("y", top + row - conv.padding[0]), []
                    for x in (left + (j - conv.padding[1]) for j in range(span)):
                        value = simd.load(
                            self._arguments["x"].at(image, y, x, c), simd.left(conv.in_channels, c)
                        )
                        line.append(b.let("d", select(is_inside(conv, y, x), value, simd.zero)))
                    for j, value in enumerate(self._tiling.inputs(b, line)):
                        b.store(half.at(row, j), value)
                for column in b.loop("column", span):
                    line = [b.let("d", half[j, column]) for j in range(span)]
                    for j, value in enumerate(self._tiling.inputs(b, line)):
                        b.store(self._v.at(thread, j * span + column, i * self._pitch + c), value)
        rows = self._plan.kernel.rows
        for at in b.loop(
            "at", ceil_div(count, rows) * rows * self._pitch, count * self._pitch, simd.lanes
        ):
            for point in b.loop("point", span * span):
                b.store(self._v.at(thread, point, at), simd.zero)

    def _multiply(self, thread: Expr, panel: Expr, count: Expr) -> None:
        b, kernel = self._b, self._plan.kernel
        for point in b.loop("point", self._tiling.span**2):
            for i in b.loop("i", count, step=kernel.rows):
                acc = kernel.zeros(b)
                first = self._v.at(thread, point, i * self._pitch)
                rows = [Row(first.shifted(row * self._pitch)) for row in range(kernel.rows)]
                weights = self._u.at(panel, point, 0, 0)
                lookahead = self._lookahead(weights, i)
                depth = const(self._conv.in_channels)
                kernel.accumulate(b, acc, rows, kernel.panel_from(weights), depth, lookahead)
                for (row, j), total in acc.items():
                    at = (i + row) * kernel.columns + j * self._simd.lanes
                    b.store(self._m.at(thread, point, at), total[()])

    def _lookahead(self, weights: Ref, i: Expr) -> Lookahead | None:
        """Fetches the weights of the next point, which follow these."""
        plan, depth = self._plan, self._conv.in_channels
        following, done = weights.shifted(depth * plan.kernel.width), i // plan.kernel.rows * depth
        panel = PanelPrefetch(
            Runs([following], depth * plan.kernel.width),
            plan.tiles // plan.kernel.rows,
            depth,
            done,
        )
        return Lookahead(partial(panel.fetch, self._b), panel.spacing) if plan.lookahead else None

    def _transform_outputs(self, thread: Expr, first: Expr, i: Expr, channel: Expr) -> None:
        b, conv, simd, tiling = self._b, self._conv, self._simd, self._tiling
        span, columns = tiling.span, self._plan.kernel.columns
        image, top, left = tiling.corner(b, first + i)
        half = b.local("half", simd.type, [tiling.size, span])
        for j in b.loop("j", minimum(conv.out_channels - channel, columns), step=simd.lanes):
            for column in b.loop("column", span):
                places = (
                    self._m.at(thread, y * span + column, i * columns + j) for y in range(span)
                )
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
