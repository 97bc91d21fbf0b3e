"""Winograd's transforms as launches. A thread has one tile of one channel, in float32."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

from warptune.internal.integers import round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, ceil_div, const, select
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32, bits
from warptune_compiler.parts import product
from warptune_compiler.parts.cuda.elementwise import elementwise
from warptune_compiler.parts.cuda.epilogue import Corner, finish
from warptune_compiler.parts.cuda.operands import on_gpu
from warptune_compiler.parts.cuda.tiles import spread
from warptune_compiler.parts.product import Dense, Product, Result, is_inside, pixel, pixel_row
from warptune_compiler.parts.template import Arguments
from warptune_compiler.parts.winograd import Tiling, both_ways

_CHANNEL_STEP = 8  # transformed tensors are padded to this, so every fast path takes them


@dataclass(frozen=True)
class _Patch:
    """A block's tiles and channels of a [point, tile, channel] tensor, and one thread's."""

    tensor: Tensor
    tiles: int
    channels: int
    first_tile: Expr
    first_channel: Expr
    tile: Expr  # within the block, as is the next
    channel: Expr

    def staging(self, b: Builder) -> Tensor:
        pitch = self.channels + 16 // self.tensor.type.bytes * (self.channels > _CHANNEL_STEP)
        return b.shared("staging", self.tensor.type, [self.tensor.shape[0].high, self.tiles, pitch])

    def own(self, point: int, staging: Tensor | None) -> Ref:
        if staging is not None:
            return staging.at(point, self.tile, self.channel)
        return self.tensor.at(point, self.first_tile + self.tile, self.first_channel + self.channel)

    def runs(self, b: Builder, staging: Tensor) -> Iterator[tuple[Ref, Ref]]:
        """Every 16 bytes of the patch, shared out: where they are staged, and where they live."""
        run, (points, tiles, channels) = 16 // self.tensor.type.bytes, self.tensor.shape
        for line, more, place in spread(b, points.high * self.tiles, self.channels // run):
            point, tile = (line + more) // self.tiles, (line + more) % self.tiles
            at = self.first_tile + tile, self.first_channel + place * run
            with b.when((at[0] < tiles) & (at[1] < channels)):
                yield staging.at(point, tile, place * run), self.tensor.at(point, *at)


class Stages:
    def __init__(self, b: Builder, tiling: Tiling, arguments: Arguments) -> None:
        self._b, self._tiling, self._conv, self._arguments = b, tiling, tiling.conv, arguments
        type, points = arguments["x"].type, tiling.span**2
        self._tiles = tiles = arguments["x"].shape[0] * tiling.per_image
        k, n = (
            round_up(c, _CHANNEL_STEP) for c in (self._conv.in_channels, self._conv.out_channels)
        )
        self._u = b.workspace("weights", type, [points, n, k])
        self._v = b.workspace("inputs", type, [points, tiles, k])
        self._m = b.workspace("products", F32, [points, tiles, n])
        operands = Dense(self._v, True), Dense(self._u, True)
        sizes = const(points), tiles, const(n), const(k)
        self.product = on_gpu(Product(*sizes, *operands, Result(self._m)))

    @staticmethod
    def shared_bytes(span: int, threads: int) -> int:
        """At most, for a staged transform."""
        return 5 * span * span * threads

    def transform_weights(self, threads: int) -> None:
        b, conv, tiling, (_, n, k) = self._b, self._conv, self._tiling, self._u.shape
        with elementwise(b, "transform_weights", n * k, threads, prepares=True) as index:
            result, source = b.let("result", index // k), b.let("source", index % k)
            exists = (result < conv.out_channels) & (source < conv.in_channels)
            weight = partial(tiling.weight, self._arguments["w"])
            taps = [
                [self._read(weight(y, x, source, result), exists) for x in range(3)]
                for y in range(3)
            ]
            for point, value in enumerate(chain(*both_ways(b, tiling.weights, taps))):
                b.store(self._u.at(point, result, source), cast(value, self._u.type))

    def transform_input(self, threads: int, staged: bool, overlaps: bool) -> None:
        b, conv, span = self._b, self._conv, self._tiling.span
        with self._launch("transform_input", self._v, threads, overlaps) as patch:
            staging = patch.staging(b) if staged else None
            tile, channel = patch.first_tile + patch.tile, patch.first_channel + patch.channel
            with b.when((tile < self._tiles) & (channel < self._v.shape[2])):
                image, top, left = self._tiling.corner(b, tile)
                ys = [top + (i - conv.padding[0]) for i in range(span)]
                xs = [left + (j - conv.padding[1]) for j in range(span)]
                square = [[self._input(image, y, x, channel) for x in xs] for y in ys]
                for point, value in enumerate(chain(*both_ways(b, self._tiling.inputs, square))):
                    b.store(patch.own(point, staging), cast(value, self._v.type))
            for near, far in patch.runs(b, staging) if staging else ():
                b.store(far, near.load(bits(16)))

    def transform_output(self, threads: int, staged: bool, overlaps: bool) -> None:
        b, conv, span = self._b, self._conv, self._tiling.span
        with self._launch("transform_output", self._m, threads, overlaps) as patch:
            staging = patch.staging(b) if staged else None
            for near, far in patch.runs(b, staging) if staging else ():
                b.store(near, far.load(bits(16)))
            tile, channel = patch.first_tile + patch.tile, patch.first_channel + patch.channel
            with b.when((tile < self._tiles) & (channel < conv.out_channels)):
                image, top, left = self._tiling.corner(b, tile)
                square = [
                    [b.let("product", patch.own(y * span + x, staging).load()) for x in range(span)]
                    for y in range(span)
                ]
                sums = both_ways(b, self._tiling.outputs, square)
                self._write(sums, image, top, left, channel)

    def _write(
        self, sums: list[list[Expr]], image: Expr, top: Expr, left: Expr, channel: Expr
    ) -> None:
        """The epilogue's loads come first, since the compiler cannot lift one over a store."""
        b, conv = self._b, self._conv
        result, finished = product.result_of(conv, self._arguments), []
        for y, line in enumerate(sums):
            for x, total in enumerate(line):
                at = Corner(const(0), pixel_row(conv, image, top + y, left + x), channel)
                (value,) = finish(b, result, [[total]], at)
                inside = (top + y < conv.out_height) & (left + x < conv.out_width)
                to = pixel(conv, self._arguments["out"], image, top + y, left + x, channel)
                finished.append((inside, to, b.let("value", value)))
        for inside, to, value in finished:
            with b.when(inside):
                b.store(to, cast(value, result.type))

    def _read(self, ref: Ref, valid: Expr) -> Expr:
        return self._b.let("d", cast(select(valid, ref.load(), 0.0), F32))

    def _input(self, image: Expr, y: Expr, x: Expr, channel: Expr) -> Expr:
        source = pixel(self._conv, self._arguments["x"], image, y, x, channel)
        return self._read(source, is_inside(self._conv, y, x) & (channel < self._conv.in_channels))

    @contextmanager
    def _launch(self, name: str, tensor: Tensor, threads: int, overlaps: bool) -> Iterator[_Patch]:
        """A block has many channels where they are the image's contiguous axis, and else few."""
        b, is_nhwc = self._b, self._conv.layout == "nhwc"
        channels = 32 if is_nhwc and tensor.shape[2].high > 16 else _CHANNEL_STEP
        tiles, across = threads // channels, ceil_div(tensor.shape[2], channels)
        blocks = ceil_div(self._tiles, tiles) * across
        with b.launch(name, blocks, threads, overlaps=overlaps) as (block, thread):
            top = b.let("first_tile", block // across * tiles)
            left = b.let("first_channel", block % across * channels)
            tile = b.let("tile", thread // channels if is_nhwc else thread % tiles)
            channel = b.let("channel", thread % channels if is_nhwc else thread // tiles)
            yield _Patch(tensor, tiles, channels, top, left, tile, channel)
