"""One kernel launch, made ready so that repeating it costs little."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from warptune.errors import InputError
from warptune.internal.cuda.driver import check, cu
from warptune.internal.plan import KeyArgument, Launch, TensorMapArgument, evaluate
from warptune.internal.route import Picker

_MOST_BLOCKS = 2**31 - 1
_MAPS_KEPT = 256
SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_KEYS = random.Random()  # seeded by the system, whatever the application does with `random`


class CudaStep:
    """Its argument block is reused, so calls must come one at a time."""

    def __init__(
        self, function: Any, launch: Launch, sizes: Mapping[str, int], pick: Picker
    ) -> None:
        blocks = evaluate(launch.blocks, sizes)
        if blocks > _MOST_BLOCKS:
            raise InputError("", f"{launch.kernel} needs {blocks} blocks, more than a grid holds")
        self._function, self._pick = function, pick
        self._shape = (blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes)
        self._config = _overlapping(blocks, launch) if launch.overlaps else None
        count = len(launch.arguments)
        self._cells: Any = (ctypes.c_uint64 * count)()  # a 32-bit size is the low half of its cell
        first = ctypes.addressof(self._cells)
        self._table = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self._address = ctypes.addressof(self._table)
        self._maps = [
            (i, _map_maker(argument, sizes))
            for i, argument in enumerate(launch.arguments)
            if isinstance(argument, TensorMapArgument)
        ]
        keyed = KeyArgument() in launch.arguments
        self._key = launch.arguments.index(KeyArgument()) if keyed else None

    def __call__(self, words: Sequence[int], stream: int) -> None:
        self._cells[:] = arguments = self._pick(words)
        if self._key is not None:
            self._cells[self._key] = _KEYS.getrandbits(64)
        for i, make_map in self._maps:
            self._table[i] = make_map(arguments[i]).getPtr()
        if self._config is None:
            result = cu.cuLaunchKernel(
                self._function, *self._shape, stream_object(stream), self._address, 0
            )
        else:
            self._config.hStream = stream_object(stream)
            result = cu.cuLaunchKernelEx(self._config, self._function, self._address, 0)
        if result[0]:
            check(result)


@lru_cache(maxsize=256)
def stream_object(handle: int) -> Any:
    return cu.CUstream(handle)


def _overlapping(blocks: int, launch: Launch) -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes, config.attrs, config.numAttrs = launch.shared_bytes, [attribute], 1
    return config


def element_type(argument: TensorMapArgument) -> Any:
    name = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * argument.element_bytes}"
    return getattr(cu.CUtensorMapDataType, name)


def _map_maker(argument: TensorMapArgument, sizes: Mapping[str, int]) -> Callable[[int], Any]:
    head = element_type(argument), len(argument.extents)
    extents = [cu.cuuint64_t(evaluate(extent, sizes)) for extent in argument.extents]
    strides = [cu.cuuint64_t(evaluate(stride, sizes)) for stride in argument.stride_bytes]
    box, im2col = [cu.cuuint32_t(side) for side in argument.box], argument.im2col
    shape: list[Any]
    if im2col is None:
        encode, shape, steps = cu.cuTensorMapEncodeTiled, [box], [1] * len(box)
    else:
        encode, steps = cu.cuTensorMapEncodeIm2col, [1, *im2col.steps, 1]
        shape = [list(im2col.lower), list(im2col.upper), *box]
    tail = (
        extents,
        strides,
        *shape,
        [cu.cuuint32_t(step) for step in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cu.CUtensorMapSwizzle(SWIZZLES[argument.swizzle_bytes]),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @lru_cache(maxsize=_MAPS_KEPT)  # allocators hand out the same addresses again and again
    def make_map(pointer: int) -> Any:
        return check(encode(*head, pointer, *tail))

    return make_map
