"""Checks the passes' result. It reads only the IR, and shares no analysis with them."""

from __future__ import annotations

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir.function import Program
from warptune_compiler.targets import Target
from warptune_compiler.verify.allocation import check_allocation
from warptune_compiler.verify.convergence import check_convergence
from warptune_compiler.verify.device_memory import check_arrivals, check_overlap
from warptune_compiler.verify.iterations import check_iterations
from warptune_compiler.verify.names import check_names
from warptune_compiler.verify.simulate import simulate


def verify(program: Program, target: Target) -> None:
    """Raises `VerifyError`, naming the kernel and the buffer."""
    for kernel in program.kernels:
        try:
            check_names(kernel)
            offsets = check_allocation(kernel, target)
            divergent = check_convergence(kernel.region)
            check_overlap(kernel)
            check_arrivals(kernel.region)
            if offsets:
                simulate(kernel.region, offsets, divergent)
                check_iterations(kernel.region)
        except VerifyError as error:
            raise VerifyError(f"kernel {kernel.name}: {error}") from None
