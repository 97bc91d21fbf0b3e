"""A 1x1 convolution in `nchw`, as the weights times each image: nothing is transposed."""

from __future__ import annotations

from warptune.workloads import Conv2d
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import const
from warptune_compiler.ir.memory import Index, Ref
from warptune_compiler.parts.epilogue import epilogue_of
from warptune_compiler.parts.product import Dense, ProductOrConv
from warptune_compiler.parts.template import Arguments
from warptune_compiler.targets import CpuTarget
from warptune_compiler.templates.cpu.matmul import CpuImplicitGemm
from warptune_compiler.templates.cpu.operands import Operands
from warptune_compiler.templates.cpu.output import ChannelRows
from warptune_compiler.templates.cpu.vectors import Vectors

_MANY_PIXELS = 512  # in an image, from which its last, partial tile wastes little


class _Shared(Dense):
    """One matrix for the whole batch."""

    def at(self, batch: Index, row: Index, k: Index, half: Index = 0) -> Ref:
        return super().at(0, row, k, half)


class CpuPointwise(CpuImplicitGemm):
    name = "cpu_pointwise"

    @classmethod
    def applies(cls, workload: ProductOrConv, target: CpuTarget) -> bool:
        if not isinstance(workload, Conv2d) or workload.layout != "nchw" or workload.pack_once:
            return False
        window = workload.kernel, workload.stride, workload.padding
        return window == ((1, 1), (1, 1), (0, 0)) and workload.groups == 1

    def preferred(self) -> bool:
        return self._product.n.high >= _MANY_PIXELS

    @property
    def _b_is_constant(self) -> bool:
        return "x" in self.workload.constants

    def _operands(self, b: Builder, simd: Vectors, arguments: Arguments) -> Operands:
        images, channels, height, width = arguments["out"].shape
        pixels, sources = height * width, const(self.workload.terms)
        weights = _Shared(arguments["w"].reshape(1, channels, sources), k_major=True)
        image = Dense(arguments["x"].reshape(images, sources, pixels), k_major=False)
        out = arguments["out"].reshape(images, channels, pixels)
        result = ChannelRows(out, epilogue_of(self.workload), arguments.tensors)
        return Operands(images, channels, pixels, sources, weights, image, result)
