"""What the driver's management library knows of a GPU: its clock, and who else is on it."""

from __future__ import annotations

from contextlib import suppress
from uuid import UUID

import pynvml

# A power cap is left out: a large product reaches it by itself, and will in production too.
_SLOWDOWNS = {
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "the power supply",
    pynvml.nvmlClocksEventReasonHwSlowdown: "the hardware's protection",
}
_LEAST_CLOCK = 0.9  # of the highest


class Card:
    """Where NVML is missing or declines to answer, as under WSL or MIG, it reports nothing."""

    def __init__(self, uuid: UUID) -> None:
        self._handle = None
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def throttling(self) -> str | None:
        if self._handle is None:
            return None
        try:
            reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)
            clock = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
            highest = pynvml.nvmlDeviceGetMaxClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        except pynvml.NVMLError:
            return None
        cause = next((cause for bit, cause in _SLOWDOWNS.items() if reasons & bit), None)
        if cause is None or clock >= _LEAST_CLOCK * highest:
            return None
        return f"{cause} has throttled the GPU to {clock} of {highest} MHz"

    def other_processes(self) -> int:
        """Those that hold a context, busy or idle. In a container, their ids would say nothing."""
        if self._handle is None:
            return 0
        try:
            return max(len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) - 1, 0)
        except pynvml.NVMLError:
            return 0
