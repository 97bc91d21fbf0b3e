"""Chooses a device's backend."""

from __future__ import annotations

from warptune_workers.backends.backend import DeviceBackend
from warptune_workers.backends.cpu import CpuBackend
from warptune_workers.devices import Device


def open_backend(device: Device) -> DeviceBackend:
    """Call this in a child process: it may load a CUDA driver, which is there to stay."""
    if device.kind == "cpu":
        return CpuBackend()
    from warptune_workers.backends.cuda import CudaBackend, EmulatedBackend

    return EmulatedBackend(device) if device.emulated else CudaBackend(device)
