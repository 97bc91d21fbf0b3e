"""The verifier's entry."""

from __future__ import annotations

from warptune_compiler.errors import VerifyError
from warptune_compiler.ir.function import Program
from warptune_compiler.targets import CudaTarget, Target


def verify(program: Program, target: Target) -> None:
    for kernel in program.kernels:
        if isinstance(target, CudaTarget) and kernel.launch.shared_bytes > target.max_shared_bytes:
            raise VerifyError(f"{kernel.name}: too much shared memory")
