"""The whole driver."""

from __future__ import annotations

from warptune_emulator.calls.devices import DeviceCalls
from warptune_emulator.calls.kernels import KernelCalls
from warptune_emulator.calls.memory import MemoryCalls
from warptune_emulator.calls.streams import StreamCalls


class Driver(DeviceCalls, KernelCalls, MemoryCalls, StreamCalls):
    """Any entry point that it lacks is missing from the library, so a call to it fails."""
