"""An analytic model of a CPU kernel: features for the search, and a guess that ranks schedules."""

from __future__ import annotations

from dataclasses import dataclass

from warptune.internal.integers import cdiv
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.space import ESTIMATE
from warptune_compiler.targets import CpuTarget

_CYCLES_PER_US = 3000
_BLOCK_CYCLES = 150
_LAUNCH_US = 1.5
_STEALING_US = 2.0  # a stolen block's data is in another core's cache
_UNEVEN_CORES = 0.06  # how much longer the slowest core takes over its share than the others


@dataclass(frozen=True)
class Work:
    blocks: int
    cycles: float  # of all blocks together, padding and packing included, from the nearest caches
    padded_flops: float
    traffic_bytes: float  # from beyond a core's own caches
    inner_bytes: float  # what the innermost loops come back to
    block_bytes: float  # what a block comes back to
    bytes_in_flight: float
    largest_block: float = 0.0  # its share of all the work, if the last blocks are smaller
    prefetches: bool = True  # whether the traffic is under way while the cycles pass
    derived_bytes: int = 0  # of what is made from the tensors ahead of time, and must be read too


def vector_cycles(target: CpuTarget, footprint: float) -> float:
    """To load one vector of a working set of this size."""
    rate = 64 if footprint <= target.l1_bytes * 0.75 else 40 if footprint <= target.l2_bytes else 10
    return 4 * Vectors(target).lanes / rate


def roofline_us(target: CpuTarget, flops: float, size_bytes: float) -> float:
    """The least time in which one core could do this."""
    cycles = max(flops / (4 * Vectors(target).lanes), size_bytes / _byte_rate(target, size_bytes))
    return cycles / _CYCLES_PER_US


def _byte_rate(target: CpuTarget, footprint: float) -> float:
    """Bytes a cycle for each core, from beyond its own caches."""
    return 8 if footprint < target.l3_bytes else 4


def _fill(target: CpuTarget, work: Work, balanced: bool) -> float:
    """The share of the threads' time that goes to blocks, and not to waiting for the last."""
    rounds, block = cdiv(work.blocks, target.threads), work.largest_block or 1 / work.blocks
    longest = rounds * block
    if balanced:
        longest = min(longest, max(block, 1 / target.threads + block / 2))
    return 1 / (min(longest, 1) * target.threads)


def features(
    target: CpuTarget, work: Work, flops: int, tensor_bytes: int, balanced: bool
) -> dict[str, float]:
    least_bytes = tensor_bytes + work.derived_bytes
    fill, rate = _fill(target, work, balanced), _byte_rate(target, least_bytes)
    cached = least_bytes < target.l2_bytes * target.threads / 2
    shorter, longer = sorted((work.cycles, work.traffic_bytes / (32 if cached else rate)))
    busy = (
        longer + (0.2 if work.prefetches or cached else 0.5) * shorter + work.blocks * _BLOCK_CYCLES
    )
    peak = flops / (4 * Vectors(target).lanes)
    estimate = busy / (_CYCLES_PER_US * target.threads * fill)
    if work.blocks > 1 and target.threads > 1:
        unshared = 1 / cdiv(work.blocks, target.threads) if balanced else 1
        estimate *= 1 + _UNEVEN_CORES * unshared
        estimate += _LAUNCH_US + _STEALING_US * balanced
    return {
        ESTIMATE: estimate,
        "roofline_us": roofline_us(target, flops, least_bytes) / target.threads,
        "waves": work.blocks / target.threads,
        "tail_fill": fill,
        "padding_waste": 1 - flops / max(work.padded_flops, flops),
        "overhead": work.cycles / max(peak, 1),
        "traffic_bytes": work.traffic_bytes,
        "traffic_ratio": work.traffic_bytes / least_bytes,
        "bytes_in_flight": work.bytes_in_flight,
        "l1_fill": work.inner_bytes / max(target.l1_bytes, 1),
        "l2_fill": work.block_bytes / max(target.l2_bytes, 1),
    }


def evened(size: int, most: int, step: int) -> int:
    """A multiple of `step` that splits `size` into equal blocks of about `most` at most."""
    return cdiv(cdiv(size, step), cdiv(size, most)) * step
