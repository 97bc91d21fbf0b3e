"""The devices on offer, and the keys under which their records are kept."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from warptune.errors import InputError
from warptune.internal.host import host_cpu
from warptune_compiler.targets import Target, parse_target
from warptune_workers.child import Child, ChildError
from warptune_workers.host_memory import host_memory_bytes

if TYPE_CHECKING:
    from warptune_workers.probe import Gpu

EMULATORS = ("emulator:sm_80", "emulator:sm_90")

_PROBE_S = 60.0
_EXTENSIONS = ("bf16", "dot", "")  # in a CPU's key, after its instruction set
_GPU_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


@dataclass(frozen=True)
class Device:
    key: str
    name: str
    kind: Literal["cpu", "cuda"]
    emulated: bool
    target: Target
    driver: str
    memory_bytes: int
    index: int = 0

    @property
    def uses_host_memory(self) -> bool:
        return self.kind == "cpu" or self.emulated

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "target": self.target.to_json()}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Device:
        return Device(**{**data, "target": parse_target(data["target"])})


def local_devices() -> list[Device]:
    """This machine's GPUs, then its CPU."""
    return [*gpus()[0], cpu_device()]


def find_device(spec: str | None = None) -> Device:
    """The device that a target names. With none: the GPU if there is one, else the CPU."""
    name = spec.strip().lower() if spec is not None else "cuda" if gpus()[0] else "cpu"
    if name in EMULATORS:
        return emulated_device(name)
    if name in ("cpu", *answering_keys(cpu_device().key)):
        return cpu_device()
    cards, why_none = gpus()
    matches = [gpu for gpu in cards if name in ("cuda", gpu.key)]
    if len({gpu.key for gpu in matches}) == 1:
        return matches[0]
    if matches:
        problem = "this machine has several GPU models, so name one"
    elif name == "cuda":
        problem = f"this machine has no usable GPU ({why_none})"
    else:
        problem = f"there is no device {spec!r}"
    offer = [*dict.fromkeys(gpu.key for gpu in cards), f"cpu ({cpu_device().key})", *EMULATORS]
    raise InputError("target", f"{problem}; on offer: {', '.join(offer)}")


def cpu_device() -> Device:
    host = host_cpu()
    extension = "bf16" if host.bf16 else "dot" if host.int8_dot else ""
    key = f"cpu-{slug(host.model)}-{host.isa}{extension}-{host.threads}t"
    return Device(key, host.model, "cpu", False, parse_target("cpu"), "", host_memory_bytes())


def answering_keys(key: str) -> list[str]:
    """The keys whose records serve a device: its own, and those of its CPU with fewer extensions.

    Every CPU that has `vdpbf16ps` also has the int8 dot product.
    """
    found = re.fullmatch(r"(cpu-.*-(?:avx512|avx2|neon))(bf16|dot)(-\d+t)", key)
    if found is None:
        return [key]
    endings = _EXTENSIONS[_EXTENSIONS.index(found[2]) :]
    return [found[1] + ending + found[3] for ending in endings]


def closeness(recorded: str, wanted: str) -> tuple[bool, int] | None:
    """How well one key's records suit the device of another: the least is best, and None is never.

    A CPU's kernels run on any number of threads, but on no more than they were tuned with. So the
    same count comes first, then the nearest above it, and then the nearest below.
    """
    (cpu, threads), (_, wanted_threads) = split_threads(recorded), split_threads(wanted)
    if cpu not in (split_threads(key)[0] for key in answering_keys(wanted)):
        return None
    return threads < wanted_threads, abs(threads - wanted_threads)


def split_threads(key: str) -> tuple[str, int]:
    """A CPU's key without its thread count, and that count. Any other key has the count 0."""
    found = re.fullmatch(r"(cpu-.*)-([1-9]\d{0,5})t", key)
    return (found[1], int(found[2])) if found else (key, 0)


def gpu_device(gpu: Gpu) -> Device:
    key = slug(gpu.name)
    return Device(key, gpu.name, "cuda", False, gpu.target, gpu.driver, gpu.memory_bytes, gpu.index)


def emulated_device(key: str) -> Device:
    name = f"Emulated {key.removeprefix('emulator:')}"
    return Device(key, name, "cuda", True, parse_target(key), "emulator", host_memory_bytes() // 4)


def slug(name: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", name.lower())))


@cache
def gpus() -> tuple[list[Device], str]:
    """The GPUs, and why there might be none. A child asks, since a driver cannot be unloaded."""
    if not any(Path(path).exists() for path in _GPU_FILES):
        return [], "no NVIDIA driver is running"
    from warptune_workers.probe import describe_gpus  # only now, as it loads cuda-python

    with closing(Child()) as child:
        try:
            survey = child.call(describe_gpus, limit_s=_PROBE_S)
        except ChildError as error:
            return [], f"the driver could not be asked: {error}"
    return [gpu_device(gpu) for gpu in survey.usable], survey.why_none
