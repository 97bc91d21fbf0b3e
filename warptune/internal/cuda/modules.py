"""Loads a bundle's code on a device that can run it."""

from __future__ import annotations

from functools import cache
from typing import Any

from warptune.errors import DeviceError
from warptune.internal.bundle import Code
from warptune.internal.cuda import driver
from warptune.internal.cuda.driver import check, cu

PLAIN_SHARED_BYTES = 48 * 1024  # a kernel must opt in to more


def why_unfit(code: Code, device: int) -> str | None:
    arch, have = code.target["arch"], driver.capability(device)
    need = int(arch.removeprefix("sm_").removesuffix("a"))
    if have < need or (arch.endswith("a") and have != need):
        scope = "alone" if arch.endswith("a") else "or newer"
        return f"the bundle is for sm_{need} {scope}, and GPU {device} is sm_{have}"
    asked = max(launch.shared_bytes for plan in code.plans for launch in plan.launches)
    limit = driver.attribute(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    if asked > limit:
        return f"the bundle needs {asked} bytes of shared memory, and GPU {device} has {limit}"
    return None


class Modules:
    """Every kernel of a bundle, on one device."""

    def __init__(self, code: Code, device: int) -> None:
        self.functions: dict[tuple[str, str], Any] = {}
        self.from_cubins = True
        with driver.on_device(device), driver.despite_capture():
            for plan in code.plans:
                images = (code.files[f"{plan.module}.{kind}"] for kind in ("cubin", "ptx"))
                module, from_cubin = _module(device, *images)
                self.from_cubins &= from_cubin
                for launch in plan.launches:
                    function = _function(module, launch.kernel, launch.shared_bytes)
                    self.functions[plan.module, launch.kernel] = function


@cache
def _module(device: int, cubin: bytes, ptx: bytes) -> tuple[Any, bool]:
    """Never unloaded: a launch may be in flight, and waiting for it would break a capture."""
    result = cu.cuModuleLoadData(cubin)
    if result[0] != cu.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU:
        return check(result), True
    return check(cu.cuModuleLoadData(ptx + b"\0")), False  # a newer GPU's driver compiles it


def _function(module: Any, name: str, shared_bytes: int) -> Any:
    function = check(cu.cuModuleGetFunction(module, name.encode()))
    if shared_bytes > PLAIN_SHARED_BYTES:
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        try:
            check(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        except DeviceError as error:
            raise DeviceError(f"{name} cannot have {shared_bytes} shared bytes: {error}") from None
    return function
