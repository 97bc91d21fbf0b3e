"""A first pass that copies operands to where 16-byte copies and TMA can read them.

Lines are padded with zeros to a multiple of 16 bytes. An nchw image is transposed to nhwc.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from warptune.internal.integers import cdiv, round_up
from warptune.workloads import Conv2d, Workload
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, select
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import bits
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.elementwise import block_size, elementwise
from warptune_compiler.parts.cuda.operands import GpuProduct, Matrix, on_gpu
from warptune_compiler.parts.cuda.runs import join_bits, load_run, store_run, widest
from warptune_compiler.parts.cuda.tiles import spread
from warptune_compiler.parts.product import Dense, Patches, Product, image_matrix
from warptune_compiler.targets import CudaTarget

Source = Callable[[Expr, Expr], tuple[Ref, Expr]]
"""Gives the origin of the element at a line and a position, and whether it has one."""

_THREADS = 256
# A transposed tile, in pixels and in 16-byte runs of channels. With two elements of padding after
# each channel, neither the writes nor the reads of a warp meet in a bank.
_PIXELS, _RUNS, _PADDING = 128, 4, 2


@dataclass(frozen=True)
class _Gather:
    """Fills `to`, which is [line, element]."""

    to: Tensor
    source: Source
    constant: bool

    @property
    def runs(self) -> Expr:
        return self.to.shape[0] * (self.to.shape[1] // _run(self.to))

    def emit(self, b: Builder, index: Expr) -> None:
        run = _run(self.to)
        across = self.to.shape[1] // run
        line, first = b.let("line", index // across), b.let("first", index % across * run)
        sources = (self.source(line, first + i) for i in range(run))
        element = bits(self.to.type.bytes)
        values = [b.let("element", select(exists, ref.load(element), 0)) for ref, exists in sources]
        b.store(self.to.at(line, first), join_bits(values))


def needs_repacking(product: GpuProduct) -> bool:
    return not (product.a.is_aligned and product.b.is_aligned) or product.result.planes


class Repacking:
    """Declares copies of operands. They may be read once `emit` has written their launches."""

    def __init__(self, b: Builder, workload: Workload) -> None:
        self._b, self._workload = b, workload
        self._gathers: list[_Gather] = []
        self._transposed: tuple[Tensor, Tensor] | None = None  # from, and to

    @property
    def bytes(self) -> int:
        """Of the copies that each call makes, once its constants are bound."""
        copies = [each.to for each in self._gathers if not each.constant]
        if self._transposed:
            copies.append(self._transposed[1])
        return sum(each.buffer.bytes for each in copies)

    def time_us(self, target: CudaTarget, overlaps: bool) -> float:
        if not self.bytes:
            return 0.0
        copying_us = cost.LATENCY_US + cost.streaming_us(target, 2 * self.bytes)
        return cost.launch_us(overlaps) + copying_us

    def emit(self, target: CudaTarget, overlaps: bool) -> None:
        threads = block_size(target, _THREADS)
        for each in self._gathers:
            if each.constant:
                self._gather("repack_constant", [each], threads, prepares=True)
        if changing := [each for each in self._gathers if not each.constant]:
            self._gather("repack", changing, threads, overlaps=overlaps)
        if self._transposed:
            self._transpose(*self._transposed, threads, overlaps)

    def padded(self, name: str, operand: Matrix) -> Matrix:
        """The matrix, or a copy of it whose lines are aligned."""
        view = operand.view
        if operand.is_aligned:
            return operand
        given, run = view.tensor, _run(view.tensor)
        # Each half of a line starts at a multiple of 16 bytes.
        parts = 1 if view.k_major else view.gating.halves
        length, (batch, outer, _) = view.contiguous, given.shape
        pitch, lines = ceil_div(length, run) * run, batch * outer * parts
        copy = self._b.workspace(f"padded_{name}", given.type, [batch, outer, pitch * parts])
        flat = operand.viewing(Dense(given.reshape(1, lines, length), k_major=True))

        def source(line: Expr, element: Expr) -> tuple[Ref, Expr]:
            return flat.element(const(0), line, element)

        self._add(name, copy.reshape(lines, pitch), source)
        return Matrix(replace(view, tensor=copy))

    def convolution(self, conv: Conv2d, p: GpuProduct) -> GpuProduct:
        """The same product, over an aligned nhwc image and filters to match."""
        a, right, channels = p.a.view, p.b.view, conv.in_channels // conv.groups
        padded = channels
        if conv.layout == "nchw" or not p.a.is_aligned:
            # im2col loads take at least 32 bytes of channels, which would be waste for a few.
            run = _run(a.tensor)
            padded = round_up(channels, run if channels <= run else 2 * run)
            a = self._channels_last(conv, a.tensor, padded)
        if padded != channels or conv.layout == "nchw" or not p.b.is_aligned:
            right = self._filters(conv, right, padded)
        k = const(padded * conv.kernel[0] * conv.kernel[1])
        return on_gpu(Product(p.batch, p.m, p.n, k, a, right, p.result))

    def _channels_last(self, conv: Conv2d, given: Tensor, padded: int) -> Dense | Patches:
        channels = conv.in_channels // conv.groups
        pixels = conv.height * conv.width
        images = given.buffer.size // (pixels * conv.in_channels)
        shape = images, conv.height, conv.width, conv.groups * padded
        copy = self._b.workspace("nhwc", given.type, shape)
        lines = images * (pixels * conv.groups)

        def source(line: Expr, channel: Expr) -> tuple[Ref, Expr]:
            return given.reshape(lines, channels).at(line, channel), channel < channels

        if conv.layout == "nhwc":
            self._add("x", copy.reshape(lines, padded), source)
        else:
            planes = given.reshape(images, conv.groups, channels, pixels)
            self._transposed = planes, copy.reshape(images * pixels, conv.groups * padded)
        changes = {"layout": "nhwc", "in_channels": conv.groups * padded}
        return image_matrix(conv.model_copy(update=changes), copy)

    def _filters(self, conv: Conv2d, weights: Dense, padded: int) -> Dense:
        """As [group, column, tap and channel]."""
        taps, channels = conv.kernel[0] * conv.kernel[1], conv.in_channels // conv.groups
        columns = conv.out_channels // conv.groups
        copy = self._b.workspace("filters", weights.type, [conv.groups, columns, taps * padded])

        def source(line: Expr, k: Expr) -> tuple[Ref, Expr]:
            tap, channel = k // padded, k % padded
            given = tap * channels + channel if conv.layout == "nhwc" else channel * taps + tap
            return weights.at(line // columns, line % columns, given), channel < channels

        self._add("w", copy.reshape(conv.out_channels, taps * padded), source)
        return Dense(copy, k_major=True)

    def _add(self, name: str, to: Tensor, source: Source) -> None:
        self._gathers.append(_Gather(to, source, name in self._workload.constants))

    def _gather(self, name: str, gathers: list[_Gather], threads: int, **options: bool) -> None:
        b, total = self._b, sum((each.runs for each in gathers), const(0))
        with elementwise(b, name, total, threads, **options) as index:
            for each in gathers:
                with b.when((index >= 0) & (index < each.runs)):
                    each.emit(b, index)
                index = index - each.runs

    def _transpose(self, planes: Tensor, to: Tensor, threads: int, overlaps: bool) -> None:
        """From [image, group, channel, pixel], through shared memory."""
        b, run, (rows, columns) = self._b, _run(to), to.shape
        _, groups, channels, pixels = planes.shape
        padded, lines = columns // groups, min(_RUNS * run, columns.high)
        across, step = cdiv(columns.high, lines), min(widest(to.type, pixels), 4 // to.type.bytes)
        blocks = ceil_div(rows, _PIXELS) * across
        with b.launch("transpose", blocks, threads, overlaps=overlaps) as (block, _):
            top = b.let("top", block // across * _PIXELS)
            left = b.let("left", block % across * lines)
            tile = b.shared("tile", to.type, [lines, _PIXELS + _PADDING])
            for line, more, place in spread(b, lines, _PIXELS // step):
                row, column = top + place * step, left + line + more
                source = planes.at(row // pixels, column // padded, column % padded, row % pixels)
                exists = (row < rows) & (column < columns) & (column % padded < channels)
                value = select(exists, source.load(bits(step * to.type.bytes)), 0)
                b.store(tile.at(line + more, place * step), value)
            for line, more, place in spread(b, _PIXELS, lines // run):
                row, column = top + line + more, left + place * run
                refs = (tile.at(place * run + i, line + more) for i in range(run))
                values = [load_run(b, ref, 1)[0] for ref in refs]
                with b.when((row < rows) & (column < columns)):
                    store_run(b, to.at(row, column), values)


def _run(tensor: Tensor) -> int:
    return 16 // tensor.type.bytes
