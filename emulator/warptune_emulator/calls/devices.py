"""Errors, devices and contexts."""

from __future__ import annotations

import ctypes
from ctypes import c_int32

from warptune_emulator.context import MEMORY_BYTES, Context
from warptune_emulator.errors import Code, require
from warptune_emulator.state import Int, State, put

_NAMES = {code: f"CUDA_ERROR_{code.name}".encode() for code in Code} | {0: b"CUDA_SUCCESS"}
SHARED_LIMITS = {80: 163 << 10, 90: 227 << 10}


def _address(text: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(text), ctypes.c_void_p).value or 0


class DeviceCalls(State):
    def cuInit(self, flags: Int) -> None:
        require(flags == 0, "flags must be 0")

    def cuDriverGetVersion(self, version: int) -> None:
        put(version, 13000, c_int32)

    def cuGetErrorName(self, code: Int, name: int) -> None:
        require(code in _NAMES, "unknown error")
        put(name, _address(_NAMES[code]))

    def cuGetErrorString(self, code: Int, text: int) -> None:
        require(code in _NAMES, "unknown error")
        put(text, _address(self.messages.get(code, _NAMES[code])))

    def cuDeviceGetCount(self, count: int) -> None:
        put(count, len(self.primaries), c_int32)

    def cuDeviceGet(self, device: int, ordinal: Int) -> None:
        self._require_device(ordinal)
        put(device, ordinal, c_int32)

    def cuDeviceGetName(self, name: int, length: Int, device: Int) -> None:
        text = f"Emulated sm_{self.capability}".encode()[: length - 1] + b"\0"
        ctypes.memmove(name, text, len(text))

    def cuDeviceGetUuid(self, uuid: int, device: Int) -> None:
        self._require_device(device)
        ctypes.memset(uuid, device + 1, 16)

    def cuDeviceTotalMem(self, size: int, device: Int) -> None:
        put(size, MEMORY_BYTES)

    def cuDeviceGetAttribute(self, value: int, attribute: Int, device: Int) -> None:
        self._require_device(device)
        known = {
            1: 1024,  # threads in a block
            8: 48 << 10,  # shared bytes in a block
            10: 32,  # warp size
            16: 132 if self.capability == 90 else 108,  # multiprocessors
            38: 1024,  # L2 bytes: tiny, so that timing needs few sets of tensors
            75: self.capability // 10,
            76: self.capability % 10,
            97: SHARED_LIMITS[self.capability],
        }
        require(attribute in known, f"attribute {attribute} is not emulated", Code.NOT_SUPPORTED)
        put(value, known[attribute], c_int32)

    def cuDevicePrimaryCtxRetain(self, context: int, device: Int) -> None:
        self._require_device(device)
        put(context, self.primaries[device])

    def cuDevicePrimaryCtxRelease(self, device: Int) -> None:
        self._require_device(device)

    def cuCtxGetCurrent(self, context: int) -> None:
        put(context, self.thread.contexts[-1] if self.thread.contexts else 0)

    def cuCtxSetCurrent(self, context: int) -> None:
        del self.thread.contexts[-1:]
        if context:
            self.cuCtxPushCurrent(context)

    def cuCtxPushCurrent(self, context: int) -> None:
        self.find(context, Context)
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, context: int) -> None:
        require(self.thread.contexts, "this thread has no current context", Code.INVALID_CONTEXT)
        put(context, self.thread.contexts.pop())

    def cuCtxGetDevice(self, device: int) -> None:
        put(device, self.context().device, c_int32)

    def cuCtxGetId(self, context: int, number: int) -> None:
        put(number, (self.find(context, Context) if context else self.context()).device + 1)

    def cuCtxSynchronize(self) -> None:
        self.context().synchronize()

    def _require_device(self, ordinal: int) -> None:
        require(ordinal < len(self.primaries), f"there is no device {ordinal}", Code.INVALID_DEVICE)
