"""What the compiler knows of a device."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

from warptune.errors import InputError
from warptune.internal.host import EXTENSIONS, host_cpu

ISAS = ("avx512", "avx2", "sse2", "neon")
CLUSTER_SIZES = range(2, 9)
_KIB = 1024
_SAFE_SHARED_BYTES = 48 * _KIB


class TargetWarning(UserWarning):
    """A limit of the target is unknown, so a conservative one is used."""


class _Architecture(NamedTuple):
    max_shared_bytes: int
    multiprocessors: int  # of a typical card; it only steers default schedules
    l2_bytes: int


_ARCHITECTURES = {
    80: _Architecture(163 * _KIB, 108, 40 << 20),
    86: _Architecture(99 * _KIB, 82, 6 << 20),
    87: _Architecture(163 * _KIB, 16, 4 << 20),
    89: _Architecture(99 * _KIB, 128, 72 << 20),
    90: _Architecture(227 * _KIB, 132, 50 << 20),
    100: _Architecture(227 * _KIB, 148, 126 << 20),
    120: _Architecture(99 * _KIB, 170, 96 << 20),
}
# H100s differ in which multiprocessors are switched off, so this is an uneven one.
_GPC_SIZES = {132: (18, 18, 18, 18, 18, 16, 16, 10)}
_LARGEST_GPC = 18
_UNKNOWN = _ARCHITECTURES[80]._replace(max_shared_bytes=_SAFE_SHARED_BYTES)


@dataclass(frozen=True)
class CudaTarget:
    arch: str
    max_shared_bytes: int
    max_threads_per_block: int
    multiprocessors: int
    l2_bytes: int
    clusters: tuple[int, ...] = ()  # the device's `resident_clusters`, for each of CLUSTER_SIZES

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    def resident_clusters(self, size: int) -> int:
        """How many clusters of this size run at once, with one block on each multiprocessor.

        A cluster must fit in one GPC, so some multiprocessors may be left over.
        """
        if self.clusters and size in CLUSTER_SIZES:
            count = self.clusters[CLUSTER_SIZES.index(size)]
        else:
            count = sum(gpc // size for gpc in _gpc_sizes(self.multiprocessors))
        return max(min(count, self.multiprocessors // size), 1)

    def to_json(self) -> dict[str, Any]:
        data = {"kind": "cuda", **asdict(self), "clusters": list(self.clusters)}
        return {name: value for name, value in data.items() if value != []}


def _gpc_sizes(multiprocessors: int) -> tuple[int, ...]:
    """The multiprocessors in each GPC of a card that has not been asked."""
    whole, rest = divmod(multiprocessors, _LARGEST_GPC)
    return _GPC_SIZES.get(multiprocessors, (*[_LARGEST_GPC] * whole, rest))


@dataclass(frozen=True)
class CpuTarget:
    isa: str
    threads: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    bf16: bool = False  # has `vdpbf16ps`
    int8_dot: bool = False  # has `vpdpbusd`, or `sdot` on ARM
    amd: bool = False  # it only steers default schedules

    @property
    def cache_bytes(self) -> int:
        """How much data the caches can keep from one call to the next."""
        return max(self.l3_bytes, self.l2_bytes * self.threads)

    def to_json(self) -> dict[str, Any]:
        data = {"kind": "cpu", **asdict(self)}
        return {name: value for name, value in data.items() if value is not False}


Target = CudaTarget | CpuTarget


def parse_target(spec: str | Mapping[str, Any]) -> Target:
    """A target from its name or description. What is stated overrides what is looked up."""
    stated = dict(_from_text(spec) if isinstance(spec, str) else spec)
    kind = stated.pop("kind", None)
    if kind not in ("cpu", "cuda"):
        raise InputError("target.kind", 'must be "cpu" or "cuda"')
    stated = {name: value for name, value in stated.items() if value is not None}
    _check_fields(CpuTarget if kind == "cpu" else CudaTarget, stated)
    return _cpu(stated) if kind == "cpu" else _cuda(stated)


def _from_text(spec: str) -> Mapping[str, Any]:
    name = spec.strip().lower().removeprefix("emulator:")
    if name == "cpu":
        return {"kind": "cpu"}
    if name.startswith("sm_"):
        return {"kind": "cuda", "arch": name}
    if not name.startswith("{"):
        raise InputError(
            "target", f"{spec!r} is not cpu, an architecture such as sm_80, or a JSON description"
        )
    try:
        return dict(json.loads(spec))
    except ValueError as error:
        raise InputError("target", f"is not valid JSON: {error}") from error


def _check_fields(kind: type[Target], stated: Mapping[str, Any]) -> None:
    types = {field.name: field.type for field in fields(kind)}
    for name, value in stated.items():
        if name not in types:
            raise InputError(f"target.{name}", f"unknown field; choose from {', '.join(types)}")
        if types[name] == "int" and (type(value) is not int or value < 0):
            raise InputError(f"target.{name}", "must be a whole number")
        if types[name] == "bool" and type(value) is not bool:
            raise InputError(f"target.{name}", "must be true or false")


def _cpu(stated: Mapping[str, Any]) -> CpuTarget:
    host = host_cpu()
    if "isa" in stated:  # it describes some other CPU, whose extensions and maker are stated too
        stated = {**dict.fromkeys([*EXTENSIONS, "amd"], False), **stated}
    target = CpuTarget(**{f.name: getattr(host, f.name) for f in fields(CpuTarget)} | dict(stated))
    if target.isa not in ISAS:
        raise InputError("target.isa", f"must be one of {', '.join(ISAS)}")
    for name, isas in EXTENSIONS.items():
        if getattr(target, name) and target.isa not in isas:
            cause = f"must be false, or true with the isa {' or '.join(isas)}"
            raise InputError(f"target.{name}", cause)
    if target.threads < 1:
        raise InputError("target.threads", "must be at least 1")
    return target


def _clusters(stated: Mapping[str, Any]) -> tuple[int, ...]:
    counts = stated.get("clusters", ())
    is_list = isinstance(counts, list | tuple) and len(counts) in (0, len(CLUSTER_SIZES))
    if not is_list or any(type(count) is not int or count < 0 for count in counts):
        problem = "must be seven whole numbers: how many clusters of 2 to 8 blocks run at once"
        raise InputError("target.clusters", problem)
    return tuple(counts)


def _cuda(stated: Mapping[str, Any]) -> CudaTarget:
    arch = stated.get("arch", "sm_80")
    match = re.fullmatch(r"sm_(\d{2,3})a?", arch) if isinstance(arch, str) else None
    if match is None or int(match[1]) < 80:
        raise InputError("target.arch", f"{arch!r} is not an architecture from sm_80 up")
    table = _ARCHITECTURES.get(int(match[1])) if "arch" in stated else None
    if table is None and "max_shared_bytes" not in stated:
        message = "the target's shared-memory limit is unknown; assuming 48 KiB"
        warnings.warn(f"{message} (state arch or max_shared_bytes)", TargetWarning, stacklevel=3)
    limits = {"max_threads_per_block": 1024, **(table or _UNKNOWN)._asdict(), **stated}
    target = CudaTarget(**{**limits, "arch": f"sm_{match[1]}", "clusters": _clusters(stated)})
    # Below these, some workloads would have no schedule at all.
    least = {"max_threads_per_block": 32, "max_shared_bytes": 16 * _KIB, "multiprocessors": 1}
    for name, value in least.items():
        if getattr(target, name) < value:
            raise InputError(f"target.{name}", f"must be at least {value}")
    if target.max_threads_per_block > 1024:
        raise InputError("target.max_threads_per_block", "no CUDA device has more than 1024")
    return target
