"""A function of two kernels, written with the IR builder and run on the emulator."""

import numpy as np

import warptune_emulator
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.text import text
from warptune_compiler.ir.types import F32
from warptune_compiler.passes.pipeline import lower
from warptune_compiler.targets import parse_target
from warptune_compiler.testing import run_function


def two_kernels():
    b = Builder("two_kernels")
    a, c = b.tensor("A", F32, [8]), b.tensor("C", F32, [8])
    between = b.workspace("B", F32, [8])
    with b.launch("add_one", blocks=1, threads=8) as (_, i):
        b.store(between.at(i), a[i] + 1.0)
    with b.launch("join", blocks=1, threads=4) as (_, i):
        left, right = b.shared("left", F32, [4]), b.shared("right", F32, [4])
        joined = b.shared("joined", F32, [8])
        b.store(left.at(i), between[i])
        b.store(right.at(i), c[i])
        b.store(joined.at(i), left[i])
        b.store(joined.at(i + 4), right[i])
        for j in b.loop("j", 2):
            b.store(a.at(2 * i + j), joined[2 * i + j])
    return b.finish()


if __name__ == "__main__":
    warptune_emulator.install("sm_80")
    function, target = two_kernels(), parse_target("sm_80")
    print(text(lower(function, target)))  # split, merged, given barriers, and verified
    a, c = np.arange(8, dtype=np.float32), np.arange(8, dtype=np.float32)
    run_function(function, target, A=a, C=c)
    print(a)
