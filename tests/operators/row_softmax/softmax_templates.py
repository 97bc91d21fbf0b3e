"""One CPU and one CUDA template for the row softmax."""

import math

from softmax_operator import Softmax

from warptune.internal.integers import cdiv
from warptune_compiler.intrinsics.scalar import exp2, shuffle_xor
from warptune_compiler.ir.expr import cast, ceil_div, maximum, minimum
from warptune_compiler.ir.intrinsic import Intrinsic
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.template import Template
from warptune_compiler.space import ESTIMATE

LOWEST = -3e38
WARP = 32
cpu_exp = Intrinsic("__builtin_expf", "", F32)


def softmax_of_row(b, arguments, row, first, step, exp, combine):
    """Takes every `step`th column from `first`. `combine` joins the threads that share a row."""
    x, out = arguments["x"], arguments["out"]

    def values():
        for column in b.loop("column", x.shape[1], first, step):
            yield column, cast(x[row, column], F32)

    most, total = b.local("most", F32, fill=LOWEST), b.local("total", F32, fill=0.0)
    for _, value in values():
        b.store(most.at(), maximum(most[()], value))
    combine(b, most, maximum)
    for _, value in values():
        b.store(total.at(), total[()] + exp(value - most[()]))
    combine(b, total, lambda ours, theirs: ours + theirs)
    for column, value in values():
        b.store(out.at(row, column), cast(exp(value - most[()]) / total[()], out.type))


class SoftmaxTemplate(Template):
    operators = (Softmax,)

    def choices(self):
        return {"block_rows": (1, 2, 4, 8)}

    def choose_default(self):
        return {"block_rows": 4}

    def why_invalid(self, config):
        return None

    def features(self, config):
        rows, columns = (size.high for size in self.sketch()["x"].shape)
        blocks = cdiv(rows, config["block_rows"])
        return {ESTIMATE: 1 + blocks * config["block_rows"] * columns * 1e-3, "blocks": blocks}


class CpuSoftmax(SoftmaxTemplate):
    name = "cpu_softmax"

    def emit(self, b, arguments, config):
        rows, each = arguments["x"].shape[0], config["block_rows"]
        with b.launch("softmax", ceil_div(rows, each), self.target.threads) as (block, _):
            for row in b.loop("row", minimum(block * each + each, rows), block * each):
                softmax_of_row(b, arguments, row, 0, 1, cpu_exp, combine=lambda *_: None)


class CudaSoftmax(SoftmaxTemplate):
    """A warp takes a row."""

    name = "cuda_softmax"

    def emit(self, b, arguments, config):
        rows, each = arguments["x"].shape[0], config["block_rows"]
        with b.launch("softmax", ceil_div(rows, each), each * WARP) as (block, thread):
            row = b.let("row", block * each + thread // WARP)
            with b.when(row < rows):
                softmax_of_row(b, arguments, row, thread % WARP, WARP, cuda_exp, across_warp)


def cuda_exp(x):
    return exp2(x * math.log2(math.e))


def across_warp(b, value, join):
    for distance in (16, 8, 4, 2, 1):
        b.store(value.at(), join(value[()], b.let("other", shuffle_xor(value[()], distance))))
