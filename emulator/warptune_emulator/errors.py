"""The emulator's own errors, and the driver's result codes."""

from __future__ import annotations

from enum import IntEnum


class EmulatorError(RuntimeError):
    """The emulator cannot be built or installed."""


class Code(IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_IMPLICIT = 906
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999


class CudaError(Exception):
    """Becomes a driver call's result. `cuGetErrorString` then gives the message."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


def require(condition: object, message: str, code: Code = Code.INVALID_VALUE) -> None:
    if not condition:
        raise CudaError(code, message)
