"""The CPU's template for Winograd convolution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from warptune.internal.integers import cdiv
from warptune.operators.fields import ends
from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.parts.product import result_of
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu import cost
from warptune_compiler.templates.cpu.base import CpuTemplate
from warptune_compiler.templates.cpu.channels_last import channels_last
from warptune_compiler.templates.cpu.microkernel import (
    PREFETCHES,
    ROWS,
    VECTORS,
    Microkernel,
)
from warptune_compiler.templates.cpu.vectors import Vectors
from warptune_compiler.templates.cpu.winograd_products import (
    Plan,
    Products,
)
from warptune_compiler.templates.cpu.winograd_stages import Stages
from warptune_compiler.templates.cpu.winograd_strided import tiling_of


class CpuWinograd(CpuTemplate[Conv2d]):
    name = "cpu_winograd"
    operators = (Conv2d,)
    algorithm = "winograd"
    exact = False

    @classmethod
    def applies(cls, workload: Conv2d, target: CpuTarget) -> bool:
        if workload.algorithm == "auto":  # under `pack_once`, the weights are implicit GEMM's
            return workload.may_use_winograd("cpu") and not workload.pack_once
        return workload.algorithm == "winograd"

    def choices(self) -> Mapping[str, Sequence[Value]]:
        tiles, channels = self._tiles(2), self.workload.out_channels
        vectors = covering(cdiv(channels, Vectors(self.target).lanes), VECTORS[:6])
        packs_once = self.workload.pack_once  # these two knobs set the weights' layout
        return {
            "tile": (2,) if packs_once else (2, 4),
            "rows": covering(tiles, ROWS),
            "vectors": (min(2, vectors[-1]),) if packs_once else vectors,
            "unroll": (1, 2, 4),
            "prefetch": PREFETCHES,
            "block_tiles": covering(tiles, (7, 14, 20, 28, 36, 50, 100, 200)),
            "block_n": covering(channels, (32, 64, 128, 256, 512)),
            "balanced": (False, True),
            "lookahead": (True, False),
        }

    def choose_default(self) -> Config:
        strict = self.workload.error_bound < self.workload.default_error_bound
        return self.fastest(
            tile=(2,) if strict else (2, 4),
            rows=(1, 4, 5, 6, 7, 8),
            vectors=(1, 2, 4),
            balanced=(False, True),
            block_tiles=(14, 28, 50),
            block_n=(64, 128, 256),
        )

    def why_invalid(self, config: Config) -> str | None:
        return Microkernel.of(self.simd(config), config).why_invalid()

    def features(self, config: Config) -> Mapping[str, float]:
        plan, conv = self._plan(config), self.workload
        kernel, lanes, points = plan.kernel, plan.kernel.simd.lanes, plan.tiling.span**2
        tiles, sources, results = self._tiles(plan.tiling.size), conv.in_channels, conv.out_channels
        down, across = cdiv(tiles, plan.tiles), cdiv(results, plan.channels)
        panels, l2_bytes = cdiv(results, kernel.width), self.target.l2_bytes
        calls = points * cdiv(tiles, kernel.rows) * panels
        inner_bytes = 4 * sources * kernel.width
        weight_bytes = 4 * plan.tiling.weight_span**2 * sources * results
        step = kernel.cycles(kernel.rows, cost.vector_cycles(self.target, inner_bytes))
        edges = 20 + 2 * kernel.rows * kernel.vectors
        transforms = tiles * points * (7 * across * cdiv(sources, lanes) + 6 * cdiv(results, lanes))
        own = 4 * points * plan.tiles * (sources + kernel.width)
        block_bytes = own + weight_bytes / across
        spilled = 4 * points * tiles * sources * panels * max(1 - 0.6 * l2_bytes / own, 0)
        passes = down if block_bytes > 0.8 * l2_bytes else 1
        work = cost.Work(
            blocks=down * across,
            cycles=calls * (sources * step + edges) + transforms,
            padded_flops=2 * calls * kernel.rows * kernel.width * sources,
            useful_flops=self.flops(config),
            traffic_bytes=weight_bytes * passes + spilled + conv.bytes_moved,
            compulsory_bytes=conv.bytes_moved + weight_bytes,
            inner_bytes=inner_bytes,
            block_bytes=block_bytes,
            bytes_in_flight=4 * kernel.width * max(kernel.prefetch, 1),
            balanced=plan.balanced,
            largest_block=min(plan.tiles, tiles) * min(plan.channels, results) / (tiles * results),
            prefetches=plan.lookahead,
        )
        return cost.features(kernel.simd.target, work)

    def flops(self, config: Config) -> int:
        conv, size = self.workload, int(config["tile"])
        points = tiling_of(conv, size).span ** 2
        return 2 * points * self._tiles(size) * conv.in_channels * conv.out_channels

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        plan, result = self._plan(config), result_of(self.workload, arguments)
        conv, moved = channels_last(b, plan.kernel.simd, self.workload, arguments)
        plan = replace(plan, tiling=replace(plan.tiling, conv=conv))
        Stages(b, plan, moved["x"], Products(b, plan, moved["w"]), result).emit()

    def _tiles(self, size: int) -> int:
        return ends(self.workload.batch)[1] * tiling_of(self.workload, size).per_image

    def _plan(self, config: Config) -> Plan:
        kernel, size = Microkernel.of(self.simd(config), config), int(config["tile"])
        return Plan(
            tiling_of(self.workload, size),
            kernel,
            cost.evened(self._tiles(size), int(config["block_tiles"]), kernel.rows),
            cost.evened(self.workload.out_channels, int(config["block_n"]), kernel.columns),
            bool(config["balanced"]),
            bool(config["lookahead"]),
        )
