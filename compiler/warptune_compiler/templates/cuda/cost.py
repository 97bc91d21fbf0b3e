"""An analytic model of a GPU launch: features for the search, and a guess that ranks schedules.

The rates are those of data-centre cards, rounded. Only their proportions matter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.space import ESTIMATE
from warptune_compiler.targets import CudaTarget

LAUNCH_US = 2.0
CLOCKS_PER_US = 1600
LATENCY_US = 0.5  # of a load that misses L2
REGISTER_FILE = 65536
_DRAM_BYTES_PER_US = 20_000  # per multiprocessor, as all rates below
_L2_BYTES_PER_US = 45_000
_SHARED_BYTES_PER_US = 128 * CLOCKS_PER_US
SIMT_FLOPS_PER_US = 200 * CLOCKS_PER_US


def tensor_flops_per_us(target: CudaTarget, element_bytes: int, wgmma: bool = False) -> float:
    per_clock = 4096 if wgmma else 2700 if target.is_hopper else 2048
    return per_clock * CLOCKS_PER_US * 2 / element_bytes


def too_much_shared(target: CudaTarget, needed: int) -> str:
    return f"it needs {needed} shared bytes, and the target has {target.max_shared_bytes}"


def register_limit(threads: int, resident_blocks: int = 1) -> int:
    """What `__launch_bounds__` leaves to each thread."""
    warps_per_scheduler = cdiv(threads * resident_blocks, 128)
    return min(255, REGISTER_FILE // (128 * warps_per_scheduler) // 8 * 8)


@dataclass(frozen=True)
class Launch:
    """What one launch asks of the device. Work and traffic are per block, padding included."""

    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    flops: float
    flops_per_us: float
    traffic_bytes: float  # between the multiprocessor and L2
    shared_traffic_bytes: float
    bytes_in_flight: float
    useful_flops: float  # of the whole launch, as are the next
    compulsory_bytes: float
    serial_us: float = 0.0  # a block's start-up and epilogue, which only other blocks can hide


def resident_blocks(target: CudaTarget, launch: Launch) -> int:
    by_shared = (target.max_shared_bytes + 1024) // (launch.shared_bytes + 1024)
    by_registers = REGISTER_FILE // (launch.registers * launch.threads)
    return max(1, min(by_shared, by_registers, 2048 // launch.threads, 32))


def features(target: CudaTarget, launch: Launch, extra_us: float = 0.0) -> dict[str, float]:
    """`extra_us` is the time of the function's other launches."""
    resident = resident_blocks(target, launch)
    busiest = math.ceil(launch.blocks / target.multiprocessors)
    together = min(resident, busiest)
    waves = launch.blocks / (resident * target.multiprocessors)
    warps = together * launch.threads / 32
    in_flight = together * launch.bytes_in_flight
    compute_us = launch.flops / (launch.flops_per_us * min(1.0, warps / 4))
    traffic_us = launch.traffic_bytes / min(_L2_BYTES_PER_US, in_flight / LATENCY_US)
    costs = (compute_us, traffic_us, launch.shared_traffic_bytes / _SHARED_BYTES_PER_US)
    # The units overlap, the better the more warps there are to switch between.
    block_us = max(costs) + (sum(costs) - max(costs)) / (1 + warps)
    busy_us = busiest * block_us + math.ceil(waves) * launch.serial_us / together
    memory_us = streaming_us(target, launch.compulsory_bytes)
    peak_us = launch.useful_flops / (launch.flops_per_us * target.multiprocessors)
    return {
        ESTIMATE: LAUNCH_US + max(busy_us, memory_us) + 0.05 * min(busy_us, memory_us) + extra_us,
        "roofline_us": max(peak_us, memory_us),
        "waves": waves,
        "tail_fill": launch.blocks / (busiest * target.multiprocessors),
        "occupancy": warps / 64,
        "padding_waste": 1 - launch.useful_flops / max(launch.flops * launch.blocks, 1),
        "traffic_bytes": launch.traffic_bytes * launch.blocks,
        "traffic_ratio": launch.traffic_bytes * launch.blocks / launch.compulsory_bytes,
        "bytes_in_flight": in_flight,
        "intensity": launch.flops / launch.traffic_bytes,
        "registers": launch.registers,
        "shared_bytes": launch.shared_bytes,
    }


def streaming_us(target: CudaTarget, size: float) -> float:
    """The time to move this many bytes to or from device memory."""
    return size / (_DRAM_BYTES_PER_US * target.multiprocessors)
