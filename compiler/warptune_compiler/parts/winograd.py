"""Winograd's F(2x2, 3x3) and F(4x4, 3x3): the tiling and the transforms, for any target.

F(4x4) interpolates at 0, +-2/3, +-3/2 and infinity. The textbook's 0, +-1, +-2 have more than
twice the error, which float16 cannot afford.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from numpy.polynomial.polynomial import polyfromroots, polyval

from warptune.internal.integers import cdiv
from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, minimum
from warptune_compiler.ir.memory import Index, Ref, Tensor

_A, _B = 2 / 3, 3 / 2
_POINTS = {2: (0.0, 1.0), 4: (0.0, 1.0, -1.0, 0.5)}  # of F(size, 2), beside infinity

Line = Sequence[Expr]
Transform = Callable[[Builder, Line], list[Expr]]


def suits(conv: Conv2d) -> bool:
    return conv.algorithm != "implicit_gemm" and conv.why_not_winograd is None


@dataclass(frozen=True)
class Tiling:
    conv: Conv2d
    size: int  # of an output tile's side

    @property
    def span(self) -> int:
        """An input tile's side."""
        return self.size + 2

    @property
    def weight_span(self) -> int:
        """The side of a transformed filter."""
        return self.size + 2

    def weight_index(self, point: Expr) -> Expr:
        """Which element of a transformed filter meets this one of a transformed tile."""
        return point

    @property
    def across(self) -> int:
        return cdiv(self.conv.out_width, self.size)

    @property
    def per_image(self) -> int:
        return cdiv(self.conv.out_height, self.size) * self.across

    def corner(self, b: Builder, tile: Expr) -> tuple[Expr, Expr, Expr]:
        """The image, and the row and column of the tile's first output."""
        within = b.let("within", tile % self.per_image)
        return (
            b.let("image", tile // self.per_image),
            b.let("top", within // self.across * self.size),
            b.let("left", within % self.across * self.size),
        )

    def weight(self, w: Tensor, y: Index, x: Index, source: Index, result: Index) -> Ref:
        nhwc = self.conv.layout == "nhwc"
        return w.at(y, x, source, result) if nhwc else w.at(result, source, y, x)

    def weights(self, b: Builder, g: Line) -> list[Expr]:
        """Three taps to `weight_span` values."""
        rows = [g[0]]
        pairs = [(1.0, 0.5)] if self.size == 2 else [(_A, _scale(_A, _B)), (_B, _scale(_B, _A))]
        for point, scale in pairs:
            even = b.let("even", (g[0] + g[2] * point**2) * scale)
            rows += _both(b, even, g[1] * (point * scale))
        return [*rows, g[2]]

    def inputs(self, b: Builder, d: Line) -> list[Expr]:
        if self.size == 2:
            return [b.let("t", x) for x in (d[0] - d[2], d[2] + d[1], d[2] - d[1], d[3] - d[1])]
        first, last = (b.let("t", d[i] + d[i + 4] - d[i + 2] * (_A**2 + _B**2)) for i in (0, 1))
        rows = [first]
        for point, other in ((_A, _B), (_B, _A)):
            even = b.let("even", d[4] - d[2] * other**2)
            rows += _both(b, even, b.let("odd", d[3] - d[1] * other**2) * point)
        return [*rows, last]

    def outputs(self, b: Builder, m: Line) -> list[Expr]:
        """`span` products to `size` outputs."""
        sum_a, difference_a = _both(b, m[1], m[2])
        if self.size == 2:
            return [b.let("y", m[0] + sum_a), b.let("y", difference_a + m[3])]
        sum_b, difference_b = _both(b, m[3], m[4])
        values = (
            m[0] + sum_a + sum_b,
            difference_a * _A + difference_b * _B,
            sum_a * _A**2 + sum_b * _B**2,
            m[5] + difference_a * _A**3 + difference_b * _B**3,
        )
        return [b.let("y", value) for value in values]


class StridedTiling(Tiling):
    """For a stride of 2, where 4x4 outputs take 81 products and not 144.

    Along each axis, the outer two taps meet only even inputs, which makes them F(size, 2) with
    stride 1. The middle tap meets only odd inputs, and is multiplied directly. A transformed line
    has the even inputs' `size + 1` values, and then the odd inputs.
    """

    @property
    def span(self) -> int:
        return 2 * self.size + 1

    def weight_index(self, point: Expr) -> Expr:
        """All of the odd inputs share the last weight."""
        y, x = (minimum(each, self.size + 1) for each in (point // self.span, point % self.span))
        return y * self.weight_span + x

    def weights(self, b: Builder, g: Line) -> list[Expr]:
        scales = (1 / polyval(point, self._basis(point)) for point in _POINTS[self.size])
        rows = (
            (scale, 0, scale * point)
            for point, scale in zip(_POINTS[self.size], scales, strict=True)
        )
        return [*(_dot(b, row, g) for row in rows), g[2], g[1]]

    def inputs(self, b: Builder, d: Line) -> list[Expr]:
        rows = [*map(self._basis, _POINTS[self.size]), polyfromroots(_POINTS[self.size])]
        return [*(_dot(b, row, d[::2]) for row in rows), *d[1::2]]

    def outputs(self, b: Builder, m: Line) -> list[Expr]:
        size, values = self.size, []
        for i, odd in enumerate(m[size + 1 :]):
            row = [*(point**i for point in _POINTS[size]), i == size - 1, 1]
            values.append(_dot(b, row, [*m[: size + 1], odd]))
        return values

    def _basis(self, point: float) -> Sequence[float]:
        """The coefficients of the polynomial that is zero at the other points."""
        return list(polyfromroots([other for other in _POINTS[self.size] if other != point]))


def tiling_of(conv: Conv2d, size: int) -> Tiling:
    return (Tiling if conv.stride == (1, 1) else StridedTiling)(conv, size)


def _dot(b: Builder, coefficients: Iterable[float], values: Line) -> Expr:
    """Values past the last coefficient count for nothing."""
    pairs = zip(coefficients, values, strict=False)
    first, *rest = (value * float(each) for each, value in pairs if each)
    return b.let("t", sum(rest, first))


def both_ways(b: Builder, transform: Transform, rows: Sequence[Line]) -> list[list[Expr]]:
    """Transform a square's columns, and then its rows."""
    columns = [transform(b, column) for column in zip(*rows, strict=True)]
    return [transform(b, row) for row in zip(*columns, strict=True)]


def _scale(point: float, other: float) -> float:
    return 1 / (2 * point**2 * (point**2 - other**2))


def _both(b: Builder, even: Expr, odd: Expr) -> list[Expr]:
    return [b.let("t", even + odd), b.let("t", even - odd)]
