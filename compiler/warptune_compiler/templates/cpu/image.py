"""An image whose patches the micro-kernel reads where they lie, with no gathering."""

from __future__ import annotations

from collections.abc import Iterator

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.cpu import address_of, address_of_zeros
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, minimum, select
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.product import Patches, is_inside
from warptune_compiler.templates.cpu.microkernel import Row
from warptune_compiler.templates.cpu.packing import cut_into_runs
from warptune_compiler.templates.cpu.vectors import Vectors

_LINES_A_BLOCK = 8
_LONG_TAP = 32  # channels, from which testing each tap costs less than a padded copy


class PairPatches(Patches):
    """Of a bfloat16 image that is multiplied as it is stored."""


def needs_copy(patches: Patches) -> bool:
    if isinstance(patches, PairPatches):
        return False
    return patches.type != F32 or (any(patches.conv.pads) and patches.channels < _LONG_TAP)


def tests_taps(patches: Patches) -> bool:
    """Whether the padding is never written out: a tap that falls in it reads a row of zeros."""
    return any(patches.conv.pads) and not needs_copy(patches)


def run_length(patches: Patches) -> int:
    """How many steps of k lie side by side in the image: a line of taps, or else one tap."""
    is_line = patches.taps_touch and not tests_taps(patches)
    return patches.channels * (patches.conv.kernel[1] if is_line else 1)


class Image:
    """An `nhwc` image in the micro-kernel's type, made so by a launch of its own if need be."""

    def __init__(self, b: Builder, simd: Vectors, patches: Patches) -> None:
        self._b, self._simd, self._conv = b, simd, patches.conv
        self._patches = self._copy(patches.image) if needs_copy(patches) else patches

    def runs(
        self, group: Expr, pixels: list[Expr], start: Expr, depth: Expr
    ) -> Iterator[tuple[Expr, Expr, list[Row]]]:
        """Loops over a stretch of k: a run's first k, its length, and the pixels' rows in it."""
        b, patches, conv = self._b, self._patches, self._patches.conv
        length, channels = run_length(patches), patches.channels
        corners = [self._corner(pixel) for pixel in pixels]
        for run, low, high in cut_into_runs(b, start, depth, length):
            tap = run * (length // channels)
            down = b.let("down", tap // conv.kernel[1] * conv.dilation[0])
            right = b.let("right", tap % conv.kernel[1] * conv.dilation[1])
            offset = b.let("offset", patches.image.at(0, down, right, group * channels + low).index)
            rows = [self._row(at.shifted(offset), y + down, x + right) for at, y, x in corners]
            yield run * length + low, high - low, rows

    def _corner(self, pixel: Expr) -> tuple[Ref, Expr, Expr]:
        """Where the patch of an output pixel starts, with its y and x. It may be in the padding."""
        b, conv = self._b, self._patches.conv
        line = b.let("line", pixel // conv.out_width)
        y = b.let("y", line % conv.out_height * conv.stride[0] - conv.padding[0])
        x = b.let("x", pixel % conv.out_width * conv.stride[1] - conv.padding[1])
        ref = self._patches.image.at(line // conv.out_height, y, x, 0)
        return Ref(ref.type, ref.buffer, b.let("corner", ref.index)), y, x

    def _row(self, first: Ref, y: Expr, x: Expr) -> Row:
        if not tests_taps(self._patches):
            return Row(first)
        zeros = address_of_zeros(self._patches.channels)()
        address = select(is_inside(self._conv, y, x), address_of(first), zeros)
        return Row(first, address=self._b.let("tap", address))

    def _copy(self, image: Tensor) -> Patches:
        """The same patches, of a larger image that needs no padding."""
        b, conv, (top, left, bottom, right) = self._b, self._conv, self._conv.pads
        height, width = top + conv.height + bottom, left + conv.width + right
        padded = b.workspace("padded", F32, [image.shape[0], height, width, conv.in_channels])
        count = cdiv(height, _LINES_A_BLOCK)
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
                    self._fill(padded.at(item, y, left + conv.width, 0), right)
        larger = conv.model_copy(update={"height": height, "width": width, "padding": (0, 0)})
        return Patches(larger, padded)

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
