"""Winograd's algorithm for a 3x3 convolution with stride 2: 81 products for 4x4 outputs, not 144.

Along each axis, the outer two taps meet only even inputs, which makes them F(size, 2) with stride
1. The middle tap meets only odd inputs, and is multiplied directly.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from numpy.polynomial.polynomial import polyfromroots, polyval

from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, minimum
from warptune_compiler.parts.winograd import Line, Tiling

_POINTS = {2: (0.0, 1.0), 4: (0.0, 1.0, -1.0, 0.5)}  # of F(size, 2), beside infinity


class StridedTiling(Tiling):
    """A transformed line has the even inputs' `size + 1` values, and then the odd inputs."""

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
