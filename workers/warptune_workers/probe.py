"""Asks the CUDA driver what it has. Run it in a child, since a driver cannot be unloaded."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from warptune.errors import DeviceError
from warptune.internal.cuda import driver
from warptune.internal.cuda.driver import check, cu
from warptune_compiler.targets import Target, parse_target
from warptune_workers.messages import Message

_OLDEST = 80
_LIMITS = {
    "max_shared_bytes": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "multiprocessors": "MULTIPROCESSOR_COUNT",
    "l2_bytes": "L2_CACHE_SIZE",
}


class Gpu(Message):
    index: int
    name: str
    target: Target
    driver: str
    memory_bytes: int


class Survey(Message):
    usable: list[Gpu]
    why_none: str


def describe_gpus() -> Survey:
    try:
        usable = [i for i in range(driver.device_count()) if driver.capability(i) >= _OLDEST]
        return Survey(
            usable=[_describe(i) for i in usable], why_none=f"none is sm_{_OLDEST} or newer"
        )
    except DeviceError as error:
        return Survey(usable=[], why_none=str(error))


def _describe(index: int) -> Gpu:
    handle = check(cu.cuDeviceGet(index))
    name = check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode().strip()
    limits = {field: driver.attribute(index, attribute) for field, attribute in _LIMITS.items()}
    target = parse_target({"kind": "cuda", "arch": f"sm_{driver.capability(index)}", **limits})
    memory = int(check(cu.cuDeviceTotalMem(handle)))
    return Gpu(index=index, name=name, target=target, driver=_driver_version(), memory_bytes=memory)


def _driver_version() -> str:
    major, minor = divmod(int(check(cu.cuDriverGetVersion())) // 10, 100)
    with suppress(OSError):
        if found := re.search(
            r"\s(\d+\.[\d.]+)\s", Path("/proc/driver/nvidia/version").read_text()
        ):
            return f"{found[1]} (CUDA {major}.{minor})"
    return f"CUDA {major}.{minor}"
