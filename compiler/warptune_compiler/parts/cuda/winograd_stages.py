"""Winograd's transforms as launches. A thread has one tile of one channel, in float32."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from warptune.internal.integers import round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, cast, ceil_div, const, select
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32, Type, bits
from warptune_compiler.parts.cuda.epilogue import finish
from warptune_compiler.parts.cuda.tiles import spread
from warptune_compiler.parts.product import (
    Dense,
    Product,
    Result,
    is_inside,
    pixel,
    pixel_row,
    result_of,
)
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

    def runs(self, b: Builder, staging: Tensor, thread: Expr) -> Iterator[tuple[Ref, Ref, Type]]:
        """Every 16 bytes of the patch, shared out: where they are staged, and where they live."""
        run, (points, tiles, channels) = 16 // self.tensor.type.bytes, self.tensor.shape
        threads = self.tiles * self.channels
        for line, more, place in spread(
            b, thread, threads, points.high * self.tiles, self.channels // run
        ):
            point, tile = (line + more) // self.tiles, (line + more) % self.tiles
            at = self.first_tile + tile, self.first_channel + place * run
            with b.when((at[0] < tiles) & (at[1] < channels)):
                yield staging.at(point, tile, place * run), self.tensor.at(point, *at), bits(16)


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
        self.product: Product = Product(
            const(points), tiles, const(n), const(k), *operands, Result(self._m)
        )

    @staticmethod
    def shared_bytes(span: int, threads: int) -> int:
        """At most, for a staged transform."""
        return 5 * span * span * threads

    def transform_weights(self, threads: int) -> None:
        b, conv, tiling, (_, n, k) = self._b, self._conv, self._tiling, self._u.shape
        with b.launch("transform_weights", ceil_div(n * k, threads), threads, prepares=True) as (
            block,
            thread,
        ):
            index = b.let("index", block * threads + thread)
            result, source = b.let("result", index // k), b.let("source", index % k)
            exists = (result < conv.out_channels) & (source < conv.in_channels)
            with b.when(index < n * k):
                taps = [
                    [
                        self._read(
                            tiling.weight(self._arguments["w"], y, x, source, result), exists
                        )
                        for x in range(3)
                    ]
                    for y in range(3)
                ]
                for point, value in enumerate(_flat(both_ways(b, tiling.weights, taps))):
                    b.store(self._u.at(point, result, source), cast(value, self._u.type))

    def transform_input(self, threads: int, staged: bool, overlaps: bool) -> None:
        b, conv, span = self._b, self._conv, self._tiling.span
        with b.launch(
            "transform_input", self._blocks(self._v, threads), threads, overlaps=overlaps
        ) as (block, thread):
            patch = self._patch(self._v, threads, block, thread)
            staging = patch.staging(b) if staged else None
            tile, channel = patch.first_tile + patch.tile, patch.first_channel + patch.channel
            with b.when((tile < self._tiles) & (channel < self._v.shape[2])):
                image, top, left = self._tiling.corner(b, tile)
                square = [
                    [
                        self._read(
                            pixel(conv, self._arguments["x"], image, y, x, channel),
                            is_inside(conv, y, x) & (channel < conv.in_channels),
                        )
                        for x in (left + (j - conv.padding[1]) for j in range(span))
                    ]
                    for y in (top + (i - conv.padding[0]) for i in range(span))
                ]
                for point, value in enumerate(_flat(both_ways(b, self._tiling.inputs, square))):
                    b.store(patch.own(point, staging), cast(value, self._v.type))
            for near, far, type in patch.runs(b, staging, thread) if staging else ():
                b.store(far, near.load(type))

    def transform_output(self, threads: int, staged: bool, overlaps: bool) -> None:
        b, conv, span = self._b, self._conv, self._tiling.span
        with b.launch(
            "transform_output", self._blocks(self._m, threads), threads, overlaps=overlaps
        ) as (block, thread):
            patch = self._patch(self._m, threads, block, thread)
            staging = patch.staging(b) if staged else None
            for near, far, type in patch.runs(b, staging, thread) if staging else ():
                b.store(near, far.load(type))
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
        result, finished = result_of(conv, self._arguments), []
        for y, line in enumerate(sums):
            for x, total in enumerate(line):
                at = const(0), pixel_row(conv, image, top + y, left + x), channel
                (value,) = finish(b, result, [[total]], *at)
                inside = (top + y < conv.out_height) & (left + x < conv.out_width)
                to = pixel(conv, self._arguments["out"], image, top + y, left + x, channel)
                finished.append((inside, to, b.let("value", value)))
        for inside, to, value in finished:
            with b.when(inside):
                b.store(to, cast(value, result.type))

    def _read(self, ref: Ref, valid: Expr) -> Expr:
        return self._b.let("d", cast(select(valid, ref.load(), 0.0), F32))

    def _channels(self, tensor: Tensor) -> int:
        """In a block: many where they are the image's contiguous axis, else few."""
        many = self._conv.layout == "nhwc" and tensor.shape[2].high > 16
        return 32 if many else _CHANNEL_STEP

    def _blocks(self, tensor: Tensor, threads: int) -> Expr:
        channels = self._channels(tensor)
        return ceil_div(self._tiles, threads // channels) * ceil_div(tensor.shape[2], channels)

    def _patch(self, tensor: Tensor, threads: int, block: Expr, thread: Expr) -> _Patch:
        b, channels = self._b, self._channels(tensor)
        tiles, across = threads // channels, ceil_div(tensor.shape[2], channels)
        own = (
            (thread // channels, thread % channels)
            if self._conv.layout == "nhwc"
            else (thread % tiles, thread // tiles)
        )
        corner = (
            b.let("first_tile", block // across * tiles),
            b.let("first_channel", block % across * channels),
        )
        return _Patch(
            tensor, tiles, channels, *corner, b.let("tile", own[0]), b.let("channel", own[1])
        )


def _flat(square: list[list[Expr]]) -> list[Expr]:
    return [value for row in square for value in row]
