"""How much of the host's memory this process may use, and how much of that is free."""

from __future__ import annotations

import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By the controller's name, which version 2 leaves empty: the file that has a group's limit, and
# the line of its statistics that has the memory which cannot be reclaimed.
_GROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}
_RESOURCE_LIMITS = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}


class _Limit(NamedTuple):
    total: int
    used: int


@cache
def host_memory_bytes() -> int:
    """The least of the machine's memory, its control groups' limits, and `ulimit`'s."""
    return min(limit.total for limit in _limits())


def free_host_bytes() -> int:
    """What this process could still allocate now."""
    return max(0, min(limit.total - limit.used for limit in _limits()))


def _limits() -> Iterator[_Limit]:
    machine, own = _sizes(Path("/proc/meminfo")), _sizes(Path("/proc/self/status"))
    yield _Limit(machine["MemTotal"], machine["MemTotal"] - machine["MemAvailable"])
    for kind, usage in _RESOURCE_LIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield _Limit(limit, own.get(usage, 0))
    for controller, folder in _control_groups():
        limit_file, usage = _GROUP_FILES[controller]
        with suppress(OSError, ValueError):  # absent, or "max"
            limit = int((folder / limit_file).read_text())
            yield _Limit(limit, _sizes(folder / "memory.stat").get(usage, 0))


def _control_groups() -> Iterator[tuple[str, Path]]:
    """This process's groups and all above them, since each one's limit holds."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _GROUP_FILES:
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield controller, _GROUPS / controller / group


def _sizes(path: Path) -> dict[str, int]:
    """In bytes, from lines such as `MemTotal: 1024 kB` and `anon 4096`."""
    sizes = {}
    with suppress(OSError):
        for words in map(str.split, path.read_text().splitlines()):
            if len(words) > 1 and words[1].isdigit():
                sizes[words[0].rstrip(":")] = int(words[1]) * (1024 if words[-1] == "kB" else 1)
    return sizes
