"""The knobs and constraints of depthwise convolution. `depthwise_kernel` writes it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property

from warptune.internal.integers import cdiv
from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.types import DTYPES
from warptune_compiler.parts.template import Arguments, Template, covering
from warptune_compiler.space import Config, Value
from warptune_compiler.targets import CudaTarget
from warptune_compiler.templates.cuda import cost
from warptune_compiler.templates.cuda.depthwise_kernel import DepthwiseKernel, ThreadTile
from warptune_compiler.templates.cuda.epilogue import widest
from warptune_compiler.templates.cuda.matmul import overlaps

_MOST_OUTPUTS = 64  # of a thread, each of which has its own copy of the epilogue
_MOST_MULTIPLIES = 800  # in the loop's body; more would take long to compile, and gain nothing
_MOST_LOADS = 64  # the same
_DEFAULT_REGISTERS = 160  # by the estimate, which leaves room not to spill


class Depthwise(Template[Conv2d, CudaTarget]):
    name, algorithm = "depthwise", "depthwise"
    operators = (Conv2d,)

    @classmethod
    def applies(cls, workload: Conv2d, target: CudaTarget) -> bool:
        return workload.is_depthwise and workload.algorithm == "auto"

    def choices(self) -> Mapping[str, Sequence[Value]]:
        conv = self.workload
        run = widest(DTYPES[conv.dtype], conv.out_channels) if conv.layout == "nhwc" else 1
        most_threads = self.target.max_threads_per_block
        return {
            "rows": covering(conv.out_height, (1, 2, 4, 7)),
            "columns": covering(conv.out_width, (1, 2, 4, 7, 8)),
            "channels": covering(run, (1, 2, 4, 8)),
            "unroll": ("tap", "row", "filter"),
            "threads": [count for count in (32, 64, 128, 256, 512) if count <= most_threads],
            "overlap": overlaps(self.target),
        }

    def choose_default(self) -> Config:
        configs = self.combinations(
            rows=(1, 2, 4),
            columns=(1, 2, 4, 8),
            channels=(8, 4),
            unroll=("filter", "row", "tap"),
            threads=(128,),
            overlap=(True,),
        )
        lean = (x for x in configs if self._registers(self._tile(x)) <= _DEFAULT_REGISTERS)
        return self.least_estimated(lean)

    def why_invalid(self, config: Config) -> str | None:
        tile = self._tile(config)
        if tile.outputs > _MOST_OUTPUTS:
            return f"a thread has at most {_MOST_OUTPUTS} outputs"
        if tile.outputs * math.prod(tile.taps) > _MOST_MULTIPLIES or tile.loads > _MOST_LOADS:
            return "the loop's body is too long"
        if self._registers(tile) > cost.register_limit(int(config["threads"])):
            return "the sums and loads do not fit in the registers"
        if self._images * tile.count >= 2**30 * int(config["threads"]):
            return "there are more tiles than a grid holds"
        return None

    def features(self, config: Config) -> Mapping[str, float]:
        conv, tile, threads = self.workload, self._tile(config), int(config["threads"])
        element, taps = DTYPES[conv.dtype].bytes, math.prod(tile.taps)
        iterations, blocks = conv.terms // taps, cdiv(self._images * tile.count, threads)
        values = tile.inputs + taps * tile.channels
        conversions = values if element == 2 else 0
        instructions = iterations * (tile.outputs * taps + conversions + 4 * tile.loads)
        instructions += 3 * tile.outputs + 60
        loaded_bytes, bytes_moved = threads * iterations * values * element, conv.bytes_moved
        launch = cost.Launch(
            blocks=blocks,
            threads=threads,
            registers=self._registers(tile),
            shared_bytes=0,
            flops=2 * threads * instructions,
            flops_per_us=cost.SIMT_FLOPS_PER_US,
            # L1, which is the shared memory's hardware, serves most of what neighbours read again.
            traffic_bytes=bytes_moved / blocks + loaded_bytes / 8,
            shared_traffic_bytes=loaded_bytes,
            bytes_in_flight=threads * tile.inputs * element / 2,
            useful_flops=conv.flops,
            compulsory_bytes=bytes_moved,
            serial_us=cost.LATENCY_US * iterations,
        )
        return cost.features(self.target, launch)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        kernel = DepthwiseKernel(b, self._tile(config), arguments)
        kernel.emit(int(config["threads"]), bool(config["overlap"]))

    @cached_property
    def _images(self) -> int:
        return self.sketch()["x"].shape[0].high

    def _tile(self, config: Config) -> ThreadTile:
        kernel = self.workload.kernel
        taps = {"tap": (1, 1), "row": (1, kernel[1]), "filter": kernel}[str(config["unroll"])]
        rows, columns, channels = (int(config[name]) for name in ("rows", "columns", "channels"))
        return ThreadTile(self.workload, rows, columns, channels, taps)

    def _registers(self, tile: ThreadTile) -> int:
        weights = math.prod(tile.taps) * tile.channels
        loaded_words = (weights + tile.inputs // 2) * DTYPES[self.workload.dtype].bytes // 4
        return tile.outputs + loaded_words + 32
