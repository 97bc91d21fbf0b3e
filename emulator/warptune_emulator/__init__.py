"""A stand-in CUDA driver that interprets PTX on the CPU, and checks what hardware does not.

Only `install` is public.
"""

from __future__ import annotations

from warptune_emulator.driver import Driver
from warptune_emulator.errors import EmulatorError
from warptune_emulator.library import load_driver

__all__ = ["install"]

_CAPABILITIES = {"sm_80": 80, "sm_90": 90}
_installed: Driver | None = None


def install(arch: str, *, devices: int = 1, shift_shared: bool = False) -> None:
    """Make the emulator this process's CUDA driver. Call it before anything uses CUDA or NVRTC.

    With `shift_shared`, dynamic shared memory has only the 16-byte alignment that CUDA promises.
    """
    global _installed
    if arch not in _CAPABILITIES:
        raise ValueError(f"arch: {arch!r} is not one of {', '.join(_CAPABILITIES)}")
    if _installed is None:
        driver = Driver(_CAPABILITIES[arch], devices, shift_shared)
        load_driver(driver)
        _installed = driver
    elif _installed.capability != _CAPABILITIES[arch]:
        raise EmulatorError(f"this process already emulates sm_{_installed.capability}")


def installed() -> Driver:
    """For tests and benchmarks that read the counts."""
    if _installed is None:
        raise EmulatorError("the emulator is not installed in this process")
    return _installed
