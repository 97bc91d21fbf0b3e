"""An image whose patches the micro-kernel reads where they lie, with no gathering."""

from __future__ import annotations

from collections.abc import Iterator

from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const, minimum
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.templates.cpu.packing import cut_into_runs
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
        self._patches = self._copy(patches.image) if needs_copy(patches) else patches

    def corner(self, pixel: Expr) -> Ref:
        """Where the patch of an output pixel starts."""
        ref, _ = self._patches.tap(pixel, const(0), const(0))
        return Ref(ref.type, ref.buffer, self._b.let("corner", ref.index))

    def runs(self, start: Expr, depth: Expr) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loops over a stretch of k: a run's first k, its length, and its offset from a corner."""
        length = run_length(self._patches)
        for run, low, high in cut_into_runs(self._b, start, depth, length):
            first, _ = self._patches.tap(const(0), run * (length // self._conv.in_channels), low)
            yield run * length + low, high - low, self._b.let("offset", first.index)

    def _copy(self, image: Tensor) -> Patches:
        """The same patches, of a larger image that needs no padding."""
        b, conv, (top, left) = self._b, self._conv, self._conv.padding
        height, width = conv.height + 2 * top, conv.width + 2 * left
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
                    self._fill(padded.at(item, y, left + conv.width, 0), left)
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
