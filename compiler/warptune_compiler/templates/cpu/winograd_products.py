"""Winograd's middle stage on the CPU: a product for each point, and the weights that it needs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, const
from warptune_compiler.ir.memory import Ref, Tensor
from warptune_compiler.ir.types import F32
from warptune_compiler.parts import winograd
from warptune_compiler.templates.cpu.lookahead import PanelPrefetch
from warptune_compiler.templates.cpu.microkernel import Lookahead, Microkernel, Row
from warptune_compiler.templates.cpu.packing import Runs, odd_lines


@dataclass(frozen=True)
class Plan:
    tiling: winograd.Tiling
    kernel: Microkernel
    tiles: int  # in a block
    channels: int  # output channels in a block
    balanced: bool
    lookahead: bool


class Products:
    """Multiplies `inputs` [thread, point, tile x pitch] into `sums` [thread, point, tile x width].

    Making one writes the launch that transforms the weights.
    """

    def __init__(self, b: Builder, plan: Plan, w: Tensor) -> None:
        self._b, self._plan, self._simd, self._conv = b, plan, plan.kernel.simd, plan.tiling.conv
        threads, points, width = self._simd.target.threads, plan.tiling.span**2, plan.kernel.width
        panels, sources = cdiv(self._conv.out_channels, width), self._conv.in_channels
        self.pitch = round_up(sources, 16)
        self._weights = b.workspace(
            "weights", F32, [panels, plan.tiling.weight_span**2, sources, width]
        )
        self.inputs = b.workspace(
            "inputs", F32, [threads, points, odd_lines(plan.tiles * self.pitch)]
        )
        self.sums = b.workspace("products", F32, [threads, points, odd_lines(plan.tiles * width)])
        self._transform_weights(w)

    def multiply(self, thread: Expr, count: Expr, channel: Expr) -> None:
        """A thread's `count` tiles, for the panel of output channels that starts at `channel`."""
        b, kernel, depth = self._b, self._plan.kernel, const(self._conv.in_channels)
        for point in b.loop("point", self._plan.tiling.span**2):
            index = b.let("index", self._plan.tiling.weight_index(point))
            weights = self._weights.at(channel // kernel.width, index, 0, 0)
            for i in b.loop("i", count, step=kernel.rows):
                acc, first = kernel.zeros(b), self.inputs.at(thread, point, i * self.pitch)
                rows = [Row(first.shifted(row * self.pitch)) for row in range(kernel.rows)]
                lookahead = self._lookahead(weights, i) if self._plan.lookahead else None
                kernel.accumulate(b, acc, rows, kernel.panel_from(weights), depth, lookahead)
                for (row, j), total in acc.items():
                    at = (i + row) * kernel.width + j * self._simd.lanes
                    b.store(self.sums.at(thread, point, at), total[()])

    def _lookahead(self, weights: Ref, i: Expr) -> Lookahead:
        """Fetches the weights of the next point, which follow these."""
        kernel, depth = self._plan.kernel, self._conv.in_channels
        following = Runs([weights.shifted(depth * kernel.width)], depth * kernel.width)
        tiles, done = self._plan.tiles // kernel.rows, i // kernel.rows * depth
        prefetch = PanelPrefetch(following, tiles, depth, done)
        return Lookahead(partial(prefetch.fetch, self._b), prefetch.spacing)

    def _transform_weights(self, w: Tensor) -> None:
        b, simd, tiling = self._b, self._simd, self._plan.tiling
        panels, _, sources, width = self._weights.shape
        blocks, threads = panels * sources, simd.packing_threads
        with b.launch("transform_weights", blocks, threads, prepares=True) as (block, _):
            panel, source = b.let("panel", block // sources), b.let("source", block % sources)
            for j in b.loop("j", width, step=simd.lanes):
                result = b.let("result", panel * width + j)
                left = b.let("left", self._conv.out_channels - result)
                places = ([w.at(y, x, source, result) for x in range(3)] for y in range(3))
                taps = [[b.let("g", simd.load(at, left)) for at in line] for line in places]
                for y, row in enumerate(winograd.both_ways(b, tiling.weights, taps)):
                    for x, value in enumerate(row):
                        b.store(
                            self._weights.at(panel, y * tiling.weight_span + x, source, j), value
                        )
