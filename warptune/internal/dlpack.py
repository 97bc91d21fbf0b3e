"""Reads the header of a DLPack tensor."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_WHOLE_NAMES = {6: "bool", 10: "float8_e4m3fn"}
_LEGACY_STREAM = 1  # DLPack's name for stream 0


class Header(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class Exported(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    dtype: str
    device: tuple[int, int]
    contiguous: bool


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def header_of(capsule: object) -> Header:
    return Header.from_address(_capsule_pointer(capsule, b"dltensor"))


def export(tensor: Any, stream: int) -> Exported:
    """Has the owner order its pending work before `stream`. The memory stays the tensor's."""
    on_host = tensor.__dlpack_device__()[0] == CPU
    # The capsule is left unconsumed, so its own destructor releases it.
    capsule = tensor.__dlpack__(stream=None if on_host else stream or _LEGACY_STREAM)
    header = header_of(capsule)
    shape = tuple(header.shape[: header.ndim])
    dtype = _WHOLE_NAMES.get(header.code, f"{_KINDS.get(header.code, 'unknown')}{header.bits}")
    return Exported(
        (header.data or 0) + header.byte_offset,
        shape,
        dtype if header.lanes == 1 else f"{dtype}x{header.lanes}",
        (header.device_type, header.device_id),
        not header.strides or _is_dense(shape, header.strides[: header.ndim]),
    )


def _is_dense(shape: tuple[int, ...], strides: list[int]) -> bool:
    expected = 1
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride != expected:
            return False
        expected *= extent
    return True
