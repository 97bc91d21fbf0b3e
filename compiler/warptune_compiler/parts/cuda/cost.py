"""An analytic model of a GPU launch: features for the search, and an estimate of the time.

`benchmarks/estimate.py` fits `RATES` to times of Triton's matmul that Alnis Murtovi measured on
an H100 and an A100 (github.com/AlnisM/autoheuristic-datasets).
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from warptune.internal.integers import cdiv, round_up
from warptune_compiler.space import ESTIMATE
from warptune_compiler.targets import CudaTarget

LAUNCH_US = 2.0
CLOCKS_PER_US = 1600
LATENCY_US = 0.5  # of a load that misses L2
REGISTER_FILE = 65536
LINE_BYTES = 128  # of L2
SIMT_FLOPS_PER_US = 200 * CLOCKS_PER_US  # per multiprocessor, as all rates below
_WGMMA_FLOPS_PER_US = 4096 * CLOCKS_PER_US
_SHARED_BYTES_PER_US = 128 * CLOCKS_PER_US
_RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


@dataclass(frozen=True)
class Rates:
    """The fitted constants of one architecture."""

    mma_flops_per_us: float
    dram_bytes_per_us: float
    l2_bytes_per_us: float
    partial_line_cost: float  # of each extra L2 line that short runs touch, in whole lines
    latency_us: float  # of a load in a busy kernel
    issue_us: float  # for one warp's addresses, copies and barriers in one step of a main loop
    lone_warp_cost: float  # the slowdown where a scheduler has no second warp to switch to
    serial_share: float  # of `Launch.serial_us` that shows in the time


RATES = {
    80: Rates(2_590_000, 15_600, 43_100, 0.0629, 0.633, 0.0168, 0.0519, 0.235),
    90: Rates(2_290_000, 15_900, 102_000, 0.433, 0.616, 0.0117, 2.16e-06, 0.549),
}


def rates(target: CudaTarget) -> Rates:
    """The H100's for data-centre cards from Hopper on, and the A100's for the rest."""
    return RATES[90 if 90 <= target.capability < 120 else 80]


def tensor_flops_per_us(target: CudaTarget, element_bytes: int, wgmma: bool = False) -> float:
    return (_WGMMA_FLOPS_PER_US if wgmma else rates(target).mma_flops_per_us) * 2 / element_bytes


def launch_us(overlaps: bool) -> float:
    """What one more launch adds to a call."""
    return LAUNCH_US / 2 if overlaps else LAUNCH_US


def streaming_us(target: CudaTarget, size: float) -> float:
    """The time to move this many bytes to or from device memory."""
    return size / (rates(target).dram_bytes_per_us * target.multiprocessors)


def too_much_shared(target: CudaTarget, needed: int) -> str:
    return f"it needs {needed} shared bytes, and the target has {target.max_shared_bytes}"


def register_limit(threads: int, resident_blocks: int = 1) -> int:
    """What `__launch_bounds__` leaves to each thread."""
    warps_per_scheduler = cdiv(threads * resident_blocks, 128)
    return min(255, REGISTER_FILE // (128 * warps_per_scheduler) // 8 * 8)


def blocks_that_fit(target: CudaTarget, threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks one multiprocessor holds at once, and at least one.

    `registers` is what each thread has at launch: with `setmaxnreg`, all of `register_limit`.
    Each of the four schedulers has a quarter of the registers, and hands them out in eights.
    """
    warps = cdiv(threads, 32)
    by_registers = 4 * (REGISTER_FILE // 4 // (32 * round_up(registers, 8))) // warps
    shared_capacity = target.max_shared_bytes + _RESERVED_SHARED_BYTES
    by_shared = shared_capacity // (shared_bytes + _RESERVED_SHARED_BYTES)
    most_warps = 48 if target.capability in (86, 87, 89, 120) else 64
    return max(1, min(by_registers, by_shared, most_warps // warps, 32))


@dataclass(frozen=True)
class Launch:
    """What one launch asks of the device. Work and traffic are per block, padding included."""

    blocks: int
    threads: int
    registers: int  # of each thread, at launch
    shared_bytes: int
    flops: float
    flops_per_us: float
    traffic_bytes: float  # between the multiprocessor and L2
    shared_traffic_bytes: float
    bytes_in_flight: float
    useful_flops: float  # of the whole launch, as are the next
    compulsory_bytes: float
    serial_us: float = 0.0  # a block's start-up and epilogue, which only other blocks can hide
    steps: int = 0  # of the main loop
    copying_warps: float = 0.0  # those that compute addresses and issue copies in each step
    cluster: int = 1
    run_bytes: float = LINE_BYTES  # contiguous in global memory, in one step's loads


def features(target: CudaTarget, launch: Launch, extra_us: float = 0.0) -> dict[str, float]:
    """`extra_us` is the time of the function's other launches."""
    resident = blocks_that_fit(target, launch.threads, launch.registers, launch.shared_bytes)
    usable = launch.cluster * target.resident_clusters(launch.cluster)  # multiprocessors
    busiest = cdiv(launch.blocks, usable)
    together = min(resident, busiest)
    busy_us = busiest / together * _wave_us(rates(target), launch, together)
    memory_us = streaming_us(target, launch.compulsory_bytes)
    peak_us = launch.useful_flops / (launch.flops_per_us * target.multiprocessors)
    return {
        ESTIMATE: LAUNCH_US + _overlapped(2, busy_us, memory_us) + extra_us,
        "roofline_us": max(peak_us, memory_us),
        "memory_share": memory_us / (memory_us + busy_us),
        "waves": launch.blocks / (resident * usable),
        "tail_fill": launch.blocks / (busiest * target.multiprocessors),
        "occupancy": together * launch.threads / 2048,
        "padding_waste": 1 - launch.useful_flops / max(launch.flops * launch.blocks, 1),
        "traffic_bytes": launch.traffic_bytes * launch.blocks,
        "traffic_ratio": launch.traffic_bytes * launch.blocks / launch.compulsory_bytes,
        "bytes_in_flight": together * launch.bytes_in_flight,
        "intensity": launch.flops / launch.traffic_bytes,
        "registers": launch.registers,
        "shared_bytes": launch.shared_bytes,
        "steps": launch.steps,
        "run_bytes": launch.run_bytes,
    }


def _wave_us(fitted: Rates, launch: Launch, together: int) -> float:
    """The time of `together` blocks that share a multiprocessor."""
    warps_per_scheduler = together * launch.threads / 128
    compute_us = launch.flops / (launch.flops_per_us * min(1.0, warps_per_scheduler))
    issue_us = launch.steps * launch.copying_warps * fitted.issue_us
    extra_lines = max(LINE_BYTES / launch.run_bytes - 1, 0)
    l2_bytes = launch.traffic_bytes * (1 + fitted.partial_line_cost * extra_lines)
    units_us = _overlapped(
        8,
        compute_us + issue_us,
        l2_bytes / fitted.l2_bytes_per_us,
        launch.shared_traffic_bytes / _SHARED_BYTES_PER_US,
    )
    units_us *= 1 + fitted.lone_warp_cost / warps_per_scheduler
    # Blocks share the units, but wait for memory side by side and hide each other's stalls.
    waiting_us = launch.traffic_bytes / launch.bytes_in_flight * fitted.latency_us
    serial_us = launch.serial_us * fitted.serial_share / together
    return _overlapped(3, together * units_us, waiting_us) + serial_us


def _overlapped(power: float, *times_us: float) -> float:
    """The time of activities that overlap in part: their sum at power 1, towards their maximum."""
    return math.pow(sum(time**power for time in times_us), 1 / power)
