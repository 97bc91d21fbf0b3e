"""The driver's errors, devices and contexts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from warptune.errors import DeviceError

__all__ = ["attribute", "capability", "check", "cu", "current_device", "device_count", "on_device"]


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned beside its status."""
    if result[0]:
        meaning = cu.cuGetErrorString(result[0])[1]
        raise DeviceError(f"{result[0].name}: {(meaning or b'no description').decode()}")
    return result[1] if len(result) > 1 else None


@cache
def device_count() -> int:
    try:
        check(cu.cuInit(0))
    except RuntimeError as error:  # how cuda-python says that there is no driver
        raise DeviceError(f"there is no CUDA driver on this machine ({error})") from None
    return int(check(cu.cuDeviceGetCount()))


def attribute(device: int, name: str) -> int:
    kind = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(kind, check(cu.cuDeviceGet(device)))))


def capability(device: int) -> int:
    major, minor = (attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return 10 * major + minor


def current_device() -> int | None:
    """The device of the calling thread's context, if it has one."""
    return int(check(cu.cuCtxGetDevice())) if int(check(cu.cuCtxGetCurrent())) else None


@cache
def primary_context(device: int) -> Any:
    """The context that PyTorch and the CUDA runtime use too."""
    device_count()
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(device))))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    check(cu.cuCtxPushCurrent(primary_context(device)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@contextmanager
def despite_capture() -> Iterator[None]:
    """Allows allocating and loading while a graph is being captured, which takes no note."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)
