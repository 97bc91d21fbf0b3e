"""Asks the CUDA driver what it has. Run it in a child, since a driver cannot be unloaded."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from warptune.errors import DeviceError
from warptune.internal.cuda import driver
from warptune.internal.cuda.driver import check, cu
from warptune_compiler.targets import CLUSTER_SIZES, Target, parse_target
from warptune_workers.messages import Message

_OLDEST, _FIRST_WITH_CLUSTERS = 80, 90
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\0"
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
    described: dict[str, Any] = {"kind": "cuda", "arch": f"sm_{driver.capability(index)}", **limits}
    if driver.capability(index) >= _FIRST_WITH_CLUSTERS:
        # A card that is full, or that another process holds, gives no context. The table serves.
        with suppress(DeviceError):
            described["clusters"] = _resident_clusters(index, limits["max_shared_bytes"])
    target = parse_target(described)
    memory = int(check(cu.cuDeviceTotalMem(handle)))
    return Gpu(index=index, name=name, target=target, driver=_driver_version(), memory_bytes=memory)


def _resident_clusters(index: int, shared_bytes: int) -> list[int]:
    """For each cluster size, how many run at once if a block fills its multiprocessor."""
    with driver.on_device(index):
        module = check(cu.cuModuleLoadData(_EMPTY_KERNEL))
        function = check(cu.cuModuleGetFunction(module, b"empty"))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, limit, shared_bytes))
        launches = (_one_cluster(size, shared_bytes) for size in CLUSTER_SIZES)
        return [int(check(cu.cuOccupancyMaxActiveClusters(function, each))) for each in launches]


def _one_cluster(size: int, shared_bytes: int) -> Any:
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster = attribute.value.clusterDim
    cluster.x, cluster.y, cluster.z = size, 1, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 32, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, [attribute], 1
    return config


def _driver_version() -> str:
    major, minor = divmod(int(check(cu.cuDriverGetVersion())) // 10, 100)
    with suppress(OSError):
        if found := re.search(
            r"\s(\d+\.[\d.]+)\s", Path("/proc/driver/nvidia/version").read_text()
        ):
            return f"{found[1]} (CUDA {major}.{minor})"
    return f"CUDA {major}.{minor}"
