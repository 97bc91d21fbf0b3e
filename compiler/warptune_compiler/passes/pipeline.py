"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from warptune_compiler.ir.function import Function, Kernel, Program
from warptune_compiler.ir.text import text
from warptune_compiler.passes.check_bindings import check_bindings
from warptune_compiler.passes.elect_leaders import elect_leaders
from warptune_compiler.passes.insert_barriers import insert_barriers
from warptune_compiler.passes.lower_rings import lower_rings
from warptune_compiler.passes.match_cluster_barriers import match_cluster_barriers
from warptune_compiler.passes.merge_shared import merge_shared
from warptune_compiler.passes.overlap_launches import overlap_launches
from warptune_compiler.passes.split import split
from warptune_compiler.targets import Target
from warptune_compiler.verify.verifier import verify

Dump = Callable[[str, str], None]
"""Takes a pass's name and the IR after it."""


def lower(function: Function, target: Target, dump: Dump | None = None) -> Program:
    """Verified kernels, ready to print."""

    def show(name: str, unit: Function | Program) -> None:
        if dump is not None:
            dump(name, text(unit))

    def each_kernel(program: Program, change: Callable[[Kernel], Kernel]) -> Program:
        program = replace(program, kernels=tuple(map(change, program.kernels)))
        show(change.__name__, program)
        return program

    show("template", function)
    check_bindings(function)
    program = split(function)
    show("split", program)
    # Merging comes after the split, so that no allocation can span two kernels.
    program = each_kernel(program, merge_shared)
    # Barriers come after merging, so that hazards between buffers that share bytes show.
    program = each_kernel(program, insert_barriers)
    program = each_kernel(program, match_cluster_barriers)
    program = overlap_launches(program)
    show("overlap_launches", program)
    verify(program, target)
    return each_kernel(each_kernel(program, lower_rings), elect_leaders)
