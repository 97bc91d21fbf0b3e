"""Launches PTX through the driver API, for tests that run inside the emulator's process."""

import ctypes
import math

import numpy as np

from warptune import DeviceError
from warptune.internal.cuda import driver, memory
from warptune.internal.cuda.driver import check, cu
from warptune.internal.tensors import HOST, Layout, Memory
from warptune_emulator.context import Context


def use_device(ordinal=0):
    check(cu.cuCtxSetCurrent(driver.primary_context(ordinal)))


def upload(array, device=0):
    layout = Layout(array.shape, str(array.dtype), HOST)
    flat = memory.upload(Memory(array.ctypes.data, Layout((array.nbytes,), "uint8", HOST)), device)
    return Memory(flat.pointer, layout._replace(device=device), flat)


def download(tensor, dtype):
    array = np.empty(tensor.layout.shape, dtype)
    with driver.on_device(tensor.layout.device):
        check(cu.cuMemcpyDtoH(array.ctypes.data, tensor.pointer, array.nbytes))
    return array


def function_of(ptx, name):
    use_device()
    module = check(cu.cuModuleLoadData(ptx.encode() + b"\0"))
    return check(cu.cuModuleGetFunction(module, name.encode()))


def allow_shared(function, size):
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    check(cu.cuFuncSetAttribute(function, limit, size))


def launch(function, grid, threads, shared, *arguments, stream=0, overlaps=False):
    """An argument is a tensor, a tensor map, or an integer of up to 64 bits."""
    cells = [
        each
        if isinstance(each, cu.CUtensorMap)
        else ctypes.c_uint64(getattr(each, "pointer", each))
        for each in arguments
    ]
    places = [c.getPtr() if isinstance(c, cu.CUtensorMap) else ctypes.addressof(c) for c in cells]
    table = (ctypes.c_void_p * len(places))(*places)
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared, cu.CUstream(stream)
    config.attrs, config.numAttrs = [attribute], int(overlaps)
    check(cu.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0))


def bytes_of(tensor_map):
    return ctypes.string_at(tensor_map.getPtr(), 128)


def strides(shape):
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def tensor_map(tensor, element_bytes, box, swizzle):
    extents = tensor.layout.shape[::-1]
    return check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_FLOAT{8 * element_bytes}"),
            len(extents),
            tensor.pointer,
            [cu.cuuint64_t(each) for each in extents],
            [cu.cuuint64_t(element_bytes * each) for each in strides(tensor.layout.shape)[-2::-1]],
            [cu.cuuint32_t(side) for side in box[::-1]],
            [cu.cuuint32_t(1)] * len(extents),
            cu.CUtensorMapInterleave(0),
            cu.CUtensorMapSwizzle(swizzle),
            cu.CUtensorMapL2promotion(0),
            cu.CUtensorMapFloatOOBfill(0),
        )
    )


def fault_of(function, *arguments):
    """The emulator's report, or "". It is then forgotten, which saves starting a new process."""
    import warptune_emulator

    try:
        function(*arguments)
    except DeviceError as error:
        use_device()
        emulator = warptune_emulator.installed()
        context = emulator.find(emulator.primaries[0], Context)
        context.fault = None
        for stream in context.streams:
            stream.queue.clear()
        return str(error)
    return ""
