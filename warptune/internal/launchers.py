"""Chooses the launcher for a bundle's code."""

from __future__ import annotations

from warptune.internal.bundle import Code
from warptune.internal.cpu import CpuLauncher
from warptune.internal.route import Launcher


def open_launcher(code: Code) -> Launcher:
    if code.target.get("kind") == "cpu":
        return CpuLauncher(code)
    from warptune.internal.cuda.launcher import CudaLauncher  # loads cuda-python

    return CudaLauncher(code)
