"""Winograd convolution: three transforms around a batched product, over each main loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar

from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.parts import winograd
from warptune_compiler.parts.template import Arguments, Template
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.main_loop import Choices, MainLoop, deepened
from warptune_compiler.templates.cuda.matmul import can_use, is_precise_enough, overlaps
from warptune_compiler.templates.cuda.mma import Mma
from warptune_compiler.templates.cuda.simt import Simt
from warptune_compiler.templates.cuda.wgmma import Wgmma
from warptune_compiler.templates.cuda.winograd_stages import Stages


class _Winograd(Template[Conv2d, CudaTarget]):
    operators = (Conv2d,)
    algorithm = "winograd"
    exact = False
    loop: ClassVar[type[MainLoop]]

    @classmethod
    def applies(cls, workload: Conv2d, target: CudaTarget) -> bool:
        return winograd.suits(workload) and can_use(cls.loop, workload, target)

    def preferred(self) -> bool:
        _, m, n, k = self._loops[2].product.largest
        large = min(m, n, k) >= 64
        return is_precise_enough(self.loop, self.workload) and (self.loop is not Wgmma or large)

    @cached_property
    def _loops(self) -> dict[int, MainLoop]:
        def sketch(size: int) -> MainLoop:
            stages = Stages(Builder(self.name), winograd.Tiling(self.workload, size), self.sketch())
            return self.loop(self.target, stages.product)

        return {size: sketch(size) for size in (2, 4)}

    def choices(self) -> Choices:
        threads = [n for n in (32, 64, 128, 256) if n <= self.target.max_threads_per_block]
        return {
            "tile": (2, 4),
            "transform_threads": threads,
            "stage_input": (False, True),
            "stage_output": (False, True),
            **self._loops[2].choices(),
            "overlap": overlaps(self.target),
        }

    def choose_default(self) -> Config:
        # F(2x2), whose error is far inside the bound on any data.
        planes = (self.workload.layout == "nchw",)
        own = {"transform_threads": (128,), "stage_input": (True,), "stage_output": planes}
        loop = self._loops[2]
        configs = self.combinations(**loop.default_candidates()[0], **own, overlap=(True,))
        return deepened(self, self.least_estimated(x for x in configs if not loop.may_spill(x)))

    def why_invalid(self, config: Config) -> str | None:
        size, threads = int(config["tile"]), int(config["transform_threads"])
        staged = config["stage_input"] or config["stage_output"]
        if staged and Stages.shared_bytes(size + 2, threads) > self.target.max_shared_bytes:
            return "a transform's tiles do not fit in shared memory"
        return self._loops[size].why_invalid(config)

    def features(self, config: Config) -> Mapping[str, float]:
        loop = self._loops[int(config["tile"])]
        points, tiles, n, k = loop.product.largest
        moved = points * tiles * (k * loop.product.a.type.bytes + 4 * n) + self.workload.bytes_moved
        launches_us = 2 * (cost.LAUNCH_US / (1 + bool(config["overlap"])) + cost.LATENCY_US)
        return loop.features(config, launches_us + cost.streaming_us(self.target, moved))

    def flops(self, config: Config) -> int:
        return 2 * math.prod(self._loops[int(config["tile"])].product.largest)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        stages = Stages(b, winograd.Tiling(self.workload, int(config["tile"])), arguments)
        threads, overlaps = int(config["transform_threads"]), bool(config["overlap"])
        stages.transform_weights(min(128, self.target.max_threads_per_block))
        stages.transform_input(threads, bool(config["stage_input"]), overlaps)
        self.loop(self.target, stages.product, "w" in self.workload.constants).emit(b, config)
        stages.transform_output(threads, bool(config["stage_output"]), overlaps)


class WinogradSimt(_Winograd):
    name, loop = "winograd_simt", Simt


class WinogradMma(_Winograd):
    name, loop, tensor_cores = "winograd_mma", Mma, True


class WinogradWgmma(_Winograd):
    name, loop, tensor_cores = "winograd_wgmma", Wgmma, True
