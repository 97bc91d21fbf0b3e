"""This machine: its CPU, and where warptune keeps its files."""

from __future__ import annotations

import math
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from warptune.errors import InputError

# Best first.
_NEEDED_FLAGS = {
    "avx512": {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx2", "fma", "f16c"},
    "avx2": {"avx2", "fma", "f16c"},
    "sse2": {"sse2"},
    "neon": {"asimd"},
}
EXTENSIONS = {
    "bf16": {"avx512": "avx512_bf16"},
    "int8_dot": {"avx512": "avx512_vnni", "avx2": "avx_vnni", "neon": "asimddp"},
}
"""A target's optional instructions, and their flags. Only a bundle that uses one needs it."""
_USUAL_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}


@dataclass(frozen=True)
class HostCpu:
    model: str
    isa: str
    threads: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    bf16: bool
    int8_dot: bool
    amd: bool


def home() -> Path:
    """The folder of the embedded database and the caches."""
    if chosen := os.environ.get("WARPTUNE_HOME"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "warptune"


@cache
def host_cpu() -> HostCpu:
    isa = _isa()
    model = (
        _cpu_info().get("model name") or f"{platform.machine()} {_cpu_info().get('CPU part', '')}"
    )
    caches = _USUAL_CACHES | _cache_sizes()
    return HostCpu(
        model.strip(),
        isa,
        _threads(),
        caches[1],
        caches[2],
        caches[3],
        amd=_cpu_info().get("vendor_id") == "AuthenticAMD",
        **{name: flags.get(isa) in _flags() for name, flags in EXTENSIONS.items()},
    )


def _isa() -> str:
    """The best that this CPU has, unless WARPTUNE_CPU_ISA asks for an older one."""
    offered = list(filter(can_run, _NEEDED_FLAGS))
    chosen = os.environ.get("WARPTUNE_CPU_ISA")
    if chosen and chosen not in offered:
        raise InputError("WARPTUNE_CPU_ISA", f"this CPU runs {', '.join(offered)}, not {chosen}")
    return chosen or next(iter(offered), platform.machine())


def can_run(isa: str) -> bool:
    return isa in _NEEDED_FLAGS and _NEEDED_FLAGS[isa] <= _flags()


def lacking(target: Mapping[str, Any]) -> str | None:
    """The instruction set or the extension, of a target's JSON, that this CPU cannot run."""
    isa = target["isa"]
    extensions = (flags.get(isa, name) for name, flags in EXTENSIONS.items() if target.get(name))
    return next(
        (flag for flag in extensions if flag not in _flags()), None if can_run(isa) else isa
    )


def _flags() -> set[str]:
    return set((_cpu_info().get("flags") or _cpu_info().get("Features", "")).split())


@cache
def _cpu_info() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def _threads() -> int:
    """How many threads a kernel may use in this process."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # the outermost level
    return min(int(asked) or _cores(), _cores()) if asked.isdecimal() else _cores()


def _cores() -> int:
    """The cores that this process may use, which a container's quota can make fewer."""
    cores = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # absent, or "max"
            words = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0:
                return max(1, min(cores, math.floor(quota / period)))
    return cores


def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = (
                (folder / n).read_text().strip() for n in ("level", "type", "size")
            )
            if kind != "Instruction":
                sizes[int(level)] = int(size.removesuffix("K")) << 10
    return sizes
