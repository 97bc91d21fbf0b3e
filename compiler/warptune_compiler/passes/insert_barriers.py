"""Inserts the barriers that a kernel's shared-memory accesses need."""

from __future__ import annotations

from warptune_compiler.ir.function import Kernel


def insert_barriers(kernel: Kernel) -> Kernel:
    if kernel.launch.shared_bytes:
        raise NotImplementedError("barrier insertion")
    return kernel
