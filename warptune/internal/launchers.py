"""Chooses between the CPU and CUDA, and loads cuda-python only for the latter."""

from __future__ import annotations

import ctypes

from warptune.internal.bundle import Code
from warptune.internal.cpu import CpuLauncher
from warptune.internal.route import Launcher
from warptune.internal.tensors import HOST, Memory


def open_launcher(code: Code) -> Launcher:
    if code.target.get("kind") == "cpu":
        return CpuLauncher(code)
    from warptune.internal.cuda.launcher import CudaLauncher

    return CudaLauncher(code)


def copy_to_host(pointer: int, source: Memory) -> None:
    if source.layout.device == HOST:
        ctypes.memmove(pointer, source.pointer, source.layout.bytes)
        return
    from warptune.internal.cuda import driver, memory

    with driver.on_device(source.layout.device):
        driver.check(driver.cu.cuCtxSynchronize())  # any stream may still be writing it
    memory.download(pointer, source)
