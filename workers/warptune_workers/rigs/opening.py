"""Chooses a device's rig."""

from __future__ import annotations

from warptune_workers.devices import Device
from warptune_workers.rigs.cpu import CpuRig
from warptune_workers.rigs.rig import Rig


def open_rig(device: Device) -> Rig:
    """Call this in a child process: it may load a CUDA driver, which is there to stay."""
    if device.kind == "cpu":
        return CpuRig()
    from warptune_workers.rigs.cuda import CudaRig, EmulatedRig

    return EmulatedRig(device) if device.emulated else CudaRig(device)
