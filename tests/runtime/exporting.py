"""Builds a CUDA bundle's C export against a real or an emulated driver, and calls it."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

from tests.emulator import raw
from tests.needs import require
from tests.workers.harness import in_emulator, on_gpu
from warptune.internal.bundle import Bundle
from warptune.internal.export import export_c


def call(target, function, *arguments):
    """In the process that has this target's driver."""
    if target == "cuda":
        return on_gpu(function, *arguments)
    return in_emulator(target.removeprefix("emulator:"), function, *arguments)


def path_of_the_driver():
    raw.use_device()
    paths = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    libraries = (path for path in paths if "/libcuda.so" in path or "/emulator/" in path)
    return next(path for path in libraries if hasattr(ctypes.CDLL(path), "cuInit"))


def exported(target, data, folder):
    """A shared library of the C export, linked with the target's driver."""
    nvcc = require(shutil.which("nvcc", path=f"{os.environ['PATH']}:/usr/local/cuda/bin"), "nvcc")
    for file, text in export_c(Bundle.read(data), "k").items():
        (folder / file).write_text(text)
    flags = ["-shared", "-cudart=none", "-Xcompiler=-fPIC,-Wall,-Werror"]
    driver = f"-Xlinker=--no-undefined,{call(target, path_of_the_driver)}"
    subprocess.run([nvcc, *flags, folder / "k.c", driver, "-o", folder / "k.so"], check=True)
    return str(folder / "k.so")


class Export:
    def __init__(self, path):
        self._library = ctypes.CDLL(path)
        self._library.warptune_k_workspace_bytes.restype = ctypes.c_size_t
        self.workspace_bytes = self._library.warptune_k_workspace_bytes()

    def __call__(self, *tensors, ready=0):
        """The last tensor is the workspace."""
        pointers = (ctypes.c_void_p(each.pointer) for each in tensors)
        size = ctypes.c_size_t(self.workspace_bytes)
        assert self._library.warptune_k(*pointers, size, ready, None) == 0
