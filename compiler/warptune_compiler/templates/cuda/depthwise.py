"""Depthwise convolution: a thread keeps a tile of outputs in registers, and loads each input once.

Neighbouring threads follow the contiguous axis, so that L1 serves the inputs that they share.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from warptune.internal.integers import cdiv
from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import DTYPES, F32
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.elementwise import elementwise
from warptune_compiler.parts.cuda.epilogue import apply
from warptune_compiler.parts.cuda.runs import load_run, store_run, widest
from warptune_compiler.parts.cuda.tiled_template import overlaps
from warptune_compiler.parts.epilogue import ColumnInput, Input
from warptune_compiler.parts.product import is_inside, pixel, result_of
from warptune_compiler.parts.template import Arguments, Choices, Template, covering
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

_MOST_OUTPUTS = 64  # of a thread, each of which has its own copy of the epilogue
_MOST_MULTIPLIES = 800  # in the loop's body; more would take long to compile, and gain nothing
_MOST_LOADS = 64  # the same
_DEFAULT_REGISTERS = 160  # by the estimate, which leaves room not to spill


@dataclass(frozen=True)
class ThreadTile:
    """One thread's outputs, and the filter taps that one iteration of its loop covers."""

    conv: Conv2d
    rows: int
    columns: int
    channels: int  # of the result
    taps: tuple[int, int]

    @property
    def outputs(self) -> int:
        return self.rows * self.columns * self.channels

    @property
    def grid(self) -> dict[str, tuple[int, int]]:
        """The tiles along each axis of an image, and their extent, the contiguous axis first."""
        conv = self.conv
        channel = {"channel": (conv.out_channels // self.channels, self.channels)}
        plane = {
            "x": (cdiv(conv.out_width, self.columns), self.columns),
            "y": (cdiv(conv.out_height, self.rows), self.rows),
        }
        return channel | plane if conv.layout == "nhwc" else plane | channel

    @property
    def count(self) -> int:
        """Of tiles in one image."""
        return math.prod(count for count, _ in self.grid.values())

    def offset(self, axis: int, output: int, tap: int) -> int:
        """Of an input pixel, from the first output's position in the unpadded image."""
        conv = self.conv
        return output * conv.stride[axis] + tap * conv.dilation[axis] - conv.padding[axis]

    @cached_property
    def offsets(self) -> tuple[list[int], list[int]]:
        """The distinct rows and columns that an iteration reads."""
        down, across = (
            sorted(
                {self.offset(axis, i, tap) for i in range(size) for tap in range(self.taps[axis])}
            )
            for axis, size in enumerate((self.rows, self.columns))
        )
        return down, across

    @cached_property
    def spans(self) -> list[range]:
        """The columns that each load of a row covers. In `nchw` they are aligned runs."""
        conv, run = self.conv, 1
        if conv.layout == "nchw" and self.taps[1] == conv.kernel[1]:
            run = widest(DTYPES[conv.dtype], conv.width, self.columns * conv.stride[1])
        runs = itertools.groupby(self.offsets[1], lambda offset: offset // run)
        return [_aligned_span(list(offsets)) for _, offsets in runs]

    @property
    def multiplier(self) -> int:
        return self.conv.out_channels // self.conv.in_channels

    @property
    def repeats(self) -> int:
        """How many neighbouring channels of the tile are sure to have one input channel."""
        return math.gcd(self.multiplier, self.channels)

    @property
    def inputs(self) -> int:
        """The values that an iteration reads from the image."""
        return math.prod(map(len, self.offsets)) * self.channels // self.repeats

    @property
    def loads(self) -> int:
        """The same in instructions, with those of the weights."""
        each = 1 if self.multiplier == self.repeats else self.channels // self.repeats
        return len(self.offsets[0]) * len(self.spans) * each + math.prod(self.taps)


def _aligned_span(offsets: Sequence[int]) -> range:
    """The shortest run that holds them, and is aligned to its length, a power of two."""
    length = 1 << (offsets[0] ^ offsets[-1]).bit_length()
    start = offsets[0] // length * length
    return range(start, start + length)


class _Corner(NamedTuple):
    """A tile's first output."""

    image: Expr
    y: Expr
    x: Expr
    channel: Expr


class DepthwiseKernel:
    def __init__(self, b: Builder, tile: ThreadTile, arguments: Arguments) -> None:
        self._b, self._tile, self._conv, self._arguments = b, tile, tile.conv, arguments

    def emit(self, threads: int, overlaps: bool) -> None:
        b, tile, kernel = self._b, self._tile, self._conv.kernel
        total = self._arguments["x"].shape[0] * tile.count
        with elementwise(b, "depthwise", total, threads, overlaps=overlaps) as index:
            corner = self._corner(index)
            acc = b.local("sums", F32, [tile.rows, tile.columns, tile.channels], fill=0.0)
            for tap_y in b.loop("tap_y", kernel[0], step=tile.taps[0], unroll=1):
                for tap_x in b.loop("tap_x", kernel[1], step=tile.taps[1], unroll=1):
                    self._accumulate(acc, corner, tap_y, tap_x)
            self._write(acc, corner)

    def _corner(self, index: Expr) -> _Corner:
        first = {}
        for name, (count, extent) in self._tile.grid.items():
            first[name] = self._b.let(name, index % count * extent)
            index = self._b.let("rest", index // count)
        return _Corner(image=index, **first)

    def _accumulate(self, acc: Tensor, corner: _Corner, tap_y: Expr, tap_x: Expr) -> None:
        b, conv, tile = self._b, self._conv, self._tile
        weights = self._load_weights(corner.channel, tap_y, tap_x)
        top = b.let("top", corner.y * conv.stride[0] + tap_y * conv.dilation[0])
        left = b.let("left", corner.x * conv.stride[1] + tap_x * conv.dilation[1])
        for down in tile.offsets[0]:
            line = self._load_line(corner, top + down, left)
            for row, i in itertools.product(range(tile.rows), range(tile.taps[0])):
                if tile.offset(0, row, i) == down:
                    self._multiply(acc, row, line, weights, i)

    def _multiply(self, acc: Tensor, row: int, line: Tensor, weights: Tensor, i: int) -> None:
        """Add row `i` of the weights, times a line of the image, to a row of the outputs."""
        b, tile = self._b, self._tile
        for channel in b.unrolled("c", tile.channels):
            for column in range(tile.columns):
                total = acc[row, column, channel]
                for j in range(tile.taps[1]):
                    place = tile.offsets[1].index(tile.offset(1, column, j))
                    total += line[place, channel // tile.repeats] * weights[i, j, channel]
                b.store(acc.at(row, column, channel), total)

    def _load_weights(self, channel: Expr, tap_y: Expr, tap_x: Expr) -> Tensor:
        b, tile, w = self._b, self._tile, self._arguments["w"]
        weights = b.local("weights", F32, [*tile.taps, tile.channels])
        for i in b.unrolled("i", tile.taps[0]):
            for j in b.unrolled("j", tile.taps[1]):
                if self._conv.layout == "nhwc":
                    first = w.at(tap_y + i, tap_x + j, 0, channel)
                else:
                    first = w.at(channel, 0, tap_y + i, tap_x + j)
                for c, value in enumerate(load_run(b, first, tile.channels)):
                    b.store(weights.at(i, j, c), value)
        return weights

    def _load_line(self, corner: _Corner, y: Expr, left: Expr) -> Tensor:
        """The tile's inputs in one row of the image, as [column, channel], with zeros outside."""
        b, tile, across = self._b, self._tile, self._tile.offsets[1]
        line = b.local("line", F32, [len(across), tile.channels // tile.repeats])
        for span in tile.spans:
            values = self._load_inputs(corner, y, left + span.start, len(span))
            if self._conv.layout == "nhwc":
                for channel, value in enumerate(values):
                    b.store(line.at(across.index(span.start), channel), value)
                continue
            for offset, value in zip(span, values, strict=True):
                if offset in across:
                    b.store(line.at(across.index(offset), 0), value)
        return line

    def _load_inputs(self, corner: _Corner, y: Expr, x: Expr, pixels: int) -> list[Expr]:
        """A run along the contiguous axis: of `pixels` pixels, or of the tile's input channels."""
        b, conv, tile = self._b, self._conv, self._tile

        def load(output_channel: int, count: int) -> list[Expr]:
            channel = (corner.channel + output_channel) // tile.multiplier
            first = pixel(conv, self._arguments["x"], corner.image, y, x, channel)
            return load_run(b, first, count, is_inside(conv, y, x))

        if tile.repeats == tile.multiplier:
            return load(0, pixels * tile.channels // tile.repeats)
        return [value for i in range(0, tile.channels, tile.repeats) for value in load(i, pixels)]

    def _write(self, acc: Tensor, corner: _Corner) -> None:
        b, conv, tile, pixels = self._b, self._conv, self._tile, 1
        if conv.layout == "nchw":
            pixels = widest(self._arguments["out"].type, conv.out_width, tile.columns)
        bias = []
        if conv.bias:
            bias = load_run(b, self._arguments["bias"].at(corner.channel), tile.channels) * pixels
        for row in b.unrolled("row", tile.rows):
            for column in b.loop("column", tile.columns, step=pixels, unroll=tile.columns):
                at = corner._replace(y=corner.y + row, x=corner.x + column)
                run = [acc[row, column + i, c] for i in range(pixels) for c in range(tile.channels)]
                with b.when((at.y < conv.out_height) & (at.x < conv.out_width)):
                    self._write_run(at, run, bias)

    def _write_run(self, at: _Corner, run: list[Expr], bias: list[Expr]) -> None:
        def place(name: str) -> Ref:
            return pixel(self._conv, self._arguments[name], *at)

        def read(input: Input) -> list[Expr]:
            if isinstance(input, ColumnInput):
                return bias
            return load_run(self._b, place(input.name), len(run))

        values = apply(self._b, result_of(self._conv, self._arguments), [run], read)
        store_run(self._b, place("out"), values)


class Depthwise(Template[Conv2d, CudaTarget]):
    name, algorithm = "depthwise", "depthwise"
    operators = (Conv2d,)

    @classmethod
    def applies(cls, workload: Conv2d, target: CudaTarget) -> bool:
        return workload.is_depthwise and workload.algorithm == "auto"

    def choices(self) -> Choices:
        conv = self.workload
        run = widest(DTYPES[conv.dtype], conv.out_channels) if conv.layout == "nhwc" else 1
        most_threads = self.target.max_threads_per_block
        return {
            "rows": covering(conv.out_height, (1, 2, 4, 7)),
            "columns": covering(conv.out_width, (1, 2, 4, 7, 8)),
            "channels": covering(run, (1, 2, 4, 8)),
            "unroll": ("tap", "row", "filter"),
            "threads": [count for count in (32, 64, 128, 256, 512) if count <= most_threads],
            "overlap": overlaps(self.target),
        }

    def choose_default(self) -> Config:
        configs = self.combinations(
            rows=(1, 2, 4),
            columns=(1, 2, 4, 8),
            channels=(8, 4),
            unroll=("filter", "row", "tap"),
            threads=(128,),
            overlap=(True,),
        )
        lean = (x for x in configs if self._registers(self._tile(x)) <= _DEFAULT_REGISTERS)
        return self.least_estimated(lean)

    def why_invalid(self, config: Config) -> str | None:
        tile = self._tile(config)
        if tile.outputs > _MOST_OUTPUTS:
            return f"a thread has at most {_MOST_OUTPUTS} outputs"
        if tile.outputs * math.prod(tile.taps) > _MOST_MULTIPLIES or tile.loads > _MOST_LOADS:
            return "the loop's body is too long"
        if self._registers(tile) > cost.register_limit(int(config["threads"])):
            return "the sums and loads do not fit in the registers"
        if self._images * tile.count >= 2**30 * int(config["threads"]):
            return "there are more tiles than a grid holds"
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        conv, tile, threads = self.workload, self._tile(config), int(config["threads"])
        element, taps = DTYPES[conv.dtype].bytes, math.prod(tile.taps)
        iterations, blocks = conv.terms // taps, cdiv(self._images * tile.count, threads)
        values = tile.inputs + taps * tile.channels
        conversions = values if element == 2 else 0
        instructions = iterations * (tile.outputs * taps + conversions + 4 * tile.loads)
        instructions += 3 * tile.outputs + 60
        loaded_bytes, bytes_moved = threads * iterations * values * element, conv.bytes_moved
        launch = cost.Launch(
            blocks=blocks,
            threads=threads,
            registers=self._registers(tile),
            shared_bytes=0,
            flops=2 * threads * instructions,
            flops_per_us=cost.SIMT_FLOPS_PER_US,
            # L1, which is the shared memory's hardware, serves most of what neighbours read again.
            traffic_bytes=bytes_moved / blocks + loaded_bytes / 8,
            shared_traffic_bytes=loaded_bytes,
            bytes_in_flight=threads * tile.inputs * element / 2,
            useful_flops=conv.flops,
            compulsory_bytes=bytes_moved,
            serial_us=cost.LATENCY_US * iterations,
        )
        return cost.features(self.target, launch)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        kernel = DepthwiseKernel(b, self._tile(config), arguments)
        kernel.emit(int(config["threads"]), bool(config["overlap"]))

    @cached_property
    def _images(self) -> int:
        return self.sketch()["x"].shape[0].high

    def _tile(self, config: Config) -> ThreadTile:
        kernel = self.workload.kernel
        taps = {"tap": (1, 1), "row": (1, kernel[1]), "filter": kernel}[str(config["unroll"])]
        rows, columns, channels = (int(config[name]) for name in ("rows", "columns", "channels"))
        return ThreadTile(self.workload, rows, columns, channels, taps)

    def _registers(self, tile: ThreadTile) -> int:
        weights = math.prod(tile.taps) * tile.channels
        loaded_words = (weights + tile.inputs // 2) * DTYPES[self.workload.dtype].bytes // 4
        return tile.outputs + loaded_words + 32
