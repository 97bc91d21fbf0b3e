"""Convolution whose groups are no wider than a vector: depthwise, and the likes of ResNeXt's.

A vector holds neighbouring output channels, and so several groups. Each lane picks its own input
channel from one vector of the image, so no zeros are multiplied.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import gcd, prod

from warptune.internal.integers import cdiv, round_up
from warptune.workloads import Conv2d
from warptune_compiler.intrinsics.cpu import pick_lanes
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, broadcast, ceil_div, const, maximum, minimum, vector
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.channels_last import nhwc_weights
from warptune_compiler.parts.cpu.output import Output
from warptune_compiler.parts.cpu.packing import extent, transpose_block
from warptune_compiler.parts.cpu.template import CpuTemplate
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.product import pixel_row, result_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget

_WIDEST_UNROLLED = 7  # taps in a line of the filter

_Reader = Callable[[Expr, Expr, Expr], Expr]
"""From y, x and a channel to the vector of the image that starts there."""


@dataclass(frozen=True)
class _Plan:
    simd: Vectors
    pixels: int  # side by side in a tile
    rows: int  # of the output, in a block
    channels: int  # of the output, in a block
    balanced: bool


class CpuDepthwise(CpuTemplate[Conv2d]):
    name = "cpu_depthwise"
    operators = (Conv2d,)
    algorithm = "depthwise"

    @classmethod
    def applies(cls, workload: Conv2d, target: CpuTarget) -> bool:
        if workload.groups == 1 or workload.algorithm != "auto":
            return False
        lanes, (sources, results) = Vectors(target).lanes, _group_channels(workload)
        most_groups = cdiv(results - gcd(results, lanes) + lanes, results)  # that a vector meets
        return workload.is_depthwise or (results <= lanes and most_groups * sources <= lanes)

    def choices(self) -> Mapping[str, Sequence[Value]]:
        conv, lanes = self.workload, Vectors(self.target).lanes
        channels = covering(conv.out_channels, (16, 32, 64, 128, 256, 1024))
        return {
            "pixels": covering(conv.out_width, (1, 2, 4, 7, 8, 10, 14, 16)),
            "block_rows": covering(conv.out_height, (1, 2, 4, 8, 16, 32, 64)),
            "block_channels": channels if conv.layout == "nhwc" else (lanes,),
        }

    def choose_default(self) -> Config:
        return self.fastest(
            pixels=(4, 7, 8, 14), block_rows=(1, 4, 8, 16), block_channels=(16, 64, 256, 1024)
        )

    def registers(self, config: Config) -> int:
        return int(config["pixels"]) + min(self.workload.kernel[1], _WIDEST_UNROLLED) + 2

    def work(self, config: Config) -> cost.Work:
        conv, plan = self.workload, self._plan(config)
        lanes, (sources, results) = plan.simd.lanes, _group_channels(conv)
        images, vectors = self.sketch()["x"].shape[0].high, cdiv(conv.out_channels, lanes)
        tiles = images * conv.out_height * cdiv(conv.out_width, plan.pixels) * vectors
        taps = conv.kernel[1]
        loads = min((plan.pixels - 1) * conv.stride[1] + taps, plan.pixels * taps)
        picks = loads if results > 1 else 0
        # The channels of a block use only some of the cache's sets, if the pitch is a power of two.
        crowding = max(gcd(64, vectors) * lanes / plan.channels, 1) if conv.layout == "nhwc" else 1
        inner = 4 * (conv.kernel[0] + 1) * conv.width * plan.channels * crowding
        fetching = loads * cost.vector_cycles(self.target, inner)
        line = max((plan.pixels * taps + picks) / 2, 4 * taps, fetching) + 0.3 * (loads + taps)
        strips = cdiv(conv.out_height, plan.rows)
        lines_read = strips * _lines_read(conv, plan.rows)
        cycles = tiles * (conv.kernel[0] * sources * line + 2 * plan.pixels + 10)
        if conv.layout == "nchw":
            transposed = lines_read * conv.width + conv.out_height * conv.out_width
            cycles += 6 * images * vectors * transposed
        # The hardware prefetches neither short runs of channels, nor many pixels at once.
        disorder = 0.015 * loads + (16 / plan.channels if plan.channels < conv.out_channels else 0)
        return cost.Work(
            blocks=images * strips * cdiv(conv.out_channels, plan.channels),
            cycles=cycles,
            padded_flops=2 * tiles * plan.pixels * lanes * sources * prod(conv.kernel),
            traffic_bytes=conv.bytes_moved * (1 + disorder),
            inner_bytes=inner,
            block_bytes=4 * _lines_read(conv, plan.rows) * conv.width * plan.channels,
            bytes_in_flight=4 * plan.pixels * lanes,
            largest_block=plan.rows
            * min(plan.channels / conv.out_channels, 1)
            / (images * conv.out_height),
        )

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        _Convolution(b, self.workload, arguments, self._plan(config)).emit()

    def _plan(self, config: Config) -> _Plan:
        conv, simd = self.workload, self.simd(config)
        return _Plan(
            simd,
            min(int(config["pixels"]), conv.out_width),
            cost.evened(conv.out_height, int(config["block_rows"]), 1),
            cost.evened(conv.out_channels, int(config["block_channels"]), simd.lanes),
            bool(config["balanced"]),
        )


def _group_channels(conv: Conv2d) -> tuple[int, int]:
    """How many channels a group reads, and how many it writes."""
    return conv.in_channels // conv.groups, conv.out_channels // conv.groups


def _lines_read(conv: Conv2d, rows: int) -> int:
    """The most lines of the image that this many rows of the output need."""
    reach = conv.dilation[0] * (conv.kernel[0] - 1) + 1
    return min((rows - 1) * conv.stride[0] + reach, conv.height)


class _Convolution:
    """An `nhwc` image is read in place. Of an `nchw` one, each block transposes its own lines."""

    def __init__(self, b: Builder, conv: Conv2d, arguments: Arguments, plan: _Plan) -> None:
        self._b, self._conv, self._plan, self._simd = b, conv, plan, plan.simd
        self._x, self._w = arguments["x"], arguments["w"]
        self._output = Output(b, plan.simd, replace(result_of(conv, arguments), groups=1))
        self._sources, self._results = _group_channels(conv)
        if conv.layout == "nchw":
            threads, lanes = plan.simd.target.threads, plan.simd.lanes
            self._w = nhwc_weights(b, plan.simd, self._w)
            pixels = round_up(_lines_read(conv, plan.rows) * conv.width, lanes)
            self._lines = b.workspace("lines", F32, [threads, pixels, lanes])
            self._sums = b.workspace("sums", F32, [threads, plan.rows * conv.out_width, lanes])

    def emit(self) -> None:
        b, conv, plan, threads = self._b, self._conv, self._plan, self._simd.target.threads
        down, across = cdiv(conv.out_height, plan.rows), cdiv(conv.out_channels, plan.channels)
        blocks = self._x.shape[0] * down * across
        with b.launch("depthwise", blocks, threads, balanced=plan.balanced) as (block, thread):
            image, top = b.let("image", block // (down * across)), block % down * plan.rows
            top, first = b.let("top", top), b.let("first", block // down % across * plan.channels)
            rows = extent(b, "rows", const(conv.out_height), top, plan.rows)
            channels = extent(b, "channels", const(conv.out_channels), first, plan.channels)
            if conv.layout == "nhwc":
                self._nhwc_block(image, top, rows, first, channels)
            else:
                self._nchw_block(thread, image, top, rows, first, channels)

    def _nhwc_block(self, image: Expr, top: Expr, rows: Expr, first: Expr, channels: Expr) -> None:
        b, conv, simd = self._b, self._conv, self._simd

        def read(y: Expr, x: Expr, c: Expr) -> Expr:
            return simd.load(self._x.at(image, y, x, c), simd.left(conv.in_channels, c))

        for y, x, count in self._each_tile(top, rows):
            for j in b.loop("j", channels, step=simd.lanes):
                c = b.let("c", first + j)
                for i, total in enumerate(self._tile(read, y, x, count, c)):
                    row, left = pixel_row(conv, image, y, x + i), simd.left(conv.out_channels, c)
                    self._output.write([total[()]], row, c, left)

    def _nchw_block(
        self, thread: Expr, image: Expr, top: Expr, rows: Expr, c: Expr, channels: Expr
    ) -> None:
        b, conv, simd, source = self._b, self._conv, self._simd, self._first_source(c)
        count = _lines_read(conv, self._plan.rows)
        start = minimum(maximum(top * conv.stride[0] - conv.padding[0], 0), conv.height - count)
        start = b.let("start", start)
        transpose_block(
            b,
            simd,
            lambda pixel, lane: self._lines.at(thread, pixel, lane),
            lambda pixel, lane: self._x.at(image, source + lane, start, pixel),
            const(count * conv.width),
            b.let("sources", minimum(conv.in_channels - source, simd.lanes)),
        )

        def read(y: Expr, x: Expr, _: Expr) -> Expr:
            return simd.load(self._lines.at(thread, (y - start) * conv.width + x, 0))

        def sums(pixel: Expr, lane: Expr) -> Ref:
            return self._sums.at(thread, pixel, lane)

        for y, x, pixels in self._each_tile(top, rows):
            for i, total in enumerate(self._tile(read, y, x, pixels, c)):
                b.store(sums((y - top) * conv.out_width + x + i, const(0)), total[()])
        row = b.let("row", pixel_row(conv, image, top, const(0)))
        self._output.write_planes(sums, row, c, rows * conv.out_width, channels)

    def _each_tile(self, top: Expr, rows: Expr) -> Iterator[tuple[Expr, Expr, int]]:
        """Loops over y, x and the count of pixels.

        A row's first and last tiles have code of their own, so that the compiler knows which taps
        fall in the padding, and that those of the other tiles do not.
        """
        pixels, width = self._plan.pixels, self._conv.out_width
        last = (width - 1) // pixels * pixels
        for i in self._b.loop("i", rows):
            y = self._b.let("y", top + i)
            if last:
                yield y, const(0), pixels
            for x in self._b.loop("x", last, pixels, pixels):
                yield y, x, pixels
            yield y, const(last), width - last

    def _first_source(self, c: Expr) -> Expr:
        """The first input channel of the group of output channel `c`."""
        return self._b.let("source", c // self._results * self._sources)

    def _tile(self, read: _Reader, y: Expr, x: Expr, pixels: int, c: Expr) -> list[Tensor]:
        """The sums of neighbouring pixels, for a vector of output channels."""
        b, conv, simd, source = self._b, self._conv, self._simd, self._first_source(c)
        acc = [b.local("sum", simd.type, fill=simd.zero) for _ in range(pixels)]
        origin = b.let("origin", x * conv.stride[1] - conv.padding[1])
        for ky, line in self._each_line(y):
            for s, pick in self._each_source(c):
                for taps in self._each_run_of_taps():
                    uses = defaultdict(list)  # by the pixel of the image, which is loaded once
                    for kx in taps:
                        place = self._w.at(ky, kx, s, c)
                        weight = simd.held(
                            b, "weight", simd.load(place, simd.left(conv.out_channels, c))
                        )
                        for i, total in enumerate(acc):
                            uses[kx * conv.dilation[1] + i * conv.stride[1]].append((total, weight))
                    for offset, users in uses.items():
                        at = origin + offset
                        with b.when((at >= 0) & (at < conv.width)):
                            value = simd.held(b, "pixel", pick(read(line, at, source)))
                            for total, weight in users:
                                b.store(total.at(), total[()] + value * weight)
        return acc

    def _each_line(self, y: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loops over the filter's lines that fall in the image, each with the image's line."""
        b, conv, dilation = self._b, self._conv, self._conv.dilation[0]
        top = b.let("top", y * conv.stride[0] - conv.padding[0])
        low = ceil_div(maximum(0 - top, 0), dilation)
        high = minimum(ceil_div(maximum(conv.height - top, 0), dilation), conv.kernel[0])
        for ky in b.loop("ky", b.let("high", high), low):
            yield ky, b.let("line", top + ky * dilation)

    def _each_source(self, c: Expr) -> Iterator[tuple[Expr, Callable[[Expr], Expr]]]:
        """Loops over a group's input channels, each with what gives it to the group's lanes."""
        b, lanes, results = self._b, self._simd.lanes, self._results
        if results == 1:
            yield const(0), lambda value: value
            return
        firsts = vector(*((c % results + i) // results * self._sources for i in range(lanes)))
        for s in b.loop("s", self._sources):
            yield s, partial(_picked, b.let("picks", firsts + broadcast(s, lanes)))

    def _each_run_of_taps(self) -> Iterator[list[Expr]]:
        width = self._conv.kernel[1]
        if width <= _WIDEST_UNROLLED:
            yield [const(kx) for kx in range(width)]
        else:
            yield from ([kx] for kx in self._b.loop("kx", width))


def _picked(picks: Expr, value: Expr) -> Expr:
    return pick_lanes(picks.type.lanes)(value, picks)
