"""An image whose patches the micro-kernel reads where they lie, with no gathering."""

from __future__ import annotations

from collections.abc import Iterator

from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, maximum, minimum
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.templates.product import Patches

_LINES_A_BLOCK = 8


def run_length(patches: Patches) -> int:
    """How many steps of k lie side by side in the image: a line of taps, or else one tap."""
    conv = patches.conv
    return conv.in_channels * (conv.kernel[1] if conv.dilation[1] == 1 else 1)


def needs_copy(patches: Patches) -> bool:
    return patches.conv.padding != (0, 0) or patches.type != F32


class PaddedImage:
    """An `nhwc` image in float32 with its zeros written out, by a launch of its own if need be."""

    def __init__(self, b: Builder, simd: Vectors, patches: Patches) -> None:
        self._b, self._simd, self._conv = b, simd, patches.conv
        self._run = run_length(patches)
        self._image = self._copy(patches.image) if needs_copy(patches) else patches.image

    def corner(self, pixel: Expr) -> Ref:
        """Where the patch of an output pixel starts."""
        conv = self._conv
        line, x = pixel // conv.out_width, pixel % conv.out_width
        image, y = line // conv.out_height, line % conv.out_height
        ref = self._image.at(image, y * conv.stride[0], x * conv.stride[1], 0)
        return Ref(ref.type, ref.buffer, self._b.let("corner", ref.index))

    def runs(self, start: Expr, depth: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loops over a stretch of k: a run's first k, its length, and its offset from a corner."""
        b, conv, run, end = self._b, self._conv, self._run, start + depth
        whole = start.is_multiple_of(run) and depth.is_multiple_of(run)
        for i in b.loop("run", (end - 1) // run + 1, start // run):
            low = const(0) if whole else b.let("low", maximum(start - i * run, 0))
            high = const(run) if whole else b.let("high", minimum(end - i * run, run))
            tap = i * (run // conv.in_channels)
            y, x = tap // conv.kernel[1] * conv.dilation[0], tap % conv.kernel[1] * conv.dilation[1]
            yield i * run + low, high - low, b.let("offset", self._image.at(0, y, x, 0).index + low)

    def _copy(self, image: Tensor) -> Tensor:
        b, conv, (top, left) = self._b, self._conv, self._conv.padding
        height, width = conv.height + 2 * top, conv.width + 2 * left
        padded = b.workspace("padded", F32, [image.shape[0], height, width, conv.in_channels])
        count = -(-height // _LINES_A_BLOCK)
        with b.launch("pad", image.shape[0] * count, self._simd.target.threads) as (block, _):
            item, first = b.let("item", block // count), block % count * _LINES_A_BLOCK
            for y in b.loop("y", minimum(first + _LINES_A_BLOCK, height), first):
                for inside in b.either((y >= top) & (y < top + conv.height)):
                    if not inside:
                        self._fill(padded.at(item, y, 0, 0), width)
                        continue
                    self._fill(padded.at(item, y, 0, 0), left)
                    self._fill(
                        padded.at(item, y, left, 0), conv.width, image.at(item, y - top, 0, 0)
                    )
                    self._fill(padded.at(item, y, left + conv.width, 0), left)
        return padded

    def _fill(self, to: Ref, pixels: int, source: Ref | None = None) -> None:
        """With zeros, if there is no source."""
        b, simd, count = self._b, self._simd, pixels * self._conv.in_channels
        whole = count // simd.lanes * simd.lanes

        def move(i: Expr, left: Expr | None) -> None:
            value = simd.zero if source is None else simd.load(source.shifted(i), left)
            simd.store(b, to.shifted(i), value, left)

        for i in b.loop("i", whole, step=simd.lanes):
            move(i, None)
        if count > whole:
            move(const(whole), const(count - whole))
