"""What the tables of `native_call.py` hold for a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

from warptune.internal.cuda import driver
from warptune.internal.cuda.steps import SWIZZLES, element_type
from warptune.internal.native_call import address_of_function, expression, listed
from warptune.internal.plan import Im2col, Launch, TensorMapArgument

_FUNCTIONS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
    "cuTensorMapEncodeIm2col",
)


def driver_words(device: int) -> list[int]:
    """The context and the driver's functions, in the order of native_call.c's `call`."""
    context, library = driver.primary_context(device), ctypes.CDLL("libcuda.so.1")
    return [int(context), *(address_of_function(library[name]) for name in _FUNCTIONS)]


def launch_words(launch: Launch, known: Mapping[str, list[int]]) -> list[int]:
    """The launch's shape, and a list of its tensor maps, each after its argument's position."""
    maps = [
        [position, *_map_words(each, known)]
        for position, each in enumerate(launch.arguments)
        if isinstance(each, TensorMapArgument)
    ]
    shape = [launch.threads, launch.shared_bytes, int(launch.overlaps)]
    return [*expression(launch.blocks, known), *shape, *listed(maps)]


def _map_words(argument: TensorMapArgument, known: Mapping[str, list[int]]) -> list[int]:
    window = argument.im2col or Im2col(lower=(), upper=(), steps=())
    steps = (1, *window.steps, 1) if argument.im2col else (1,) * len(argument.box)
    kind = int(element_type(argument))
    words = [int(argument.im2col is not None), kind, SWIZZLES[argument.swizzle_bytes]]
    for sizes in (argument.extents, argument.stride_bytes):
        words += listed([expression(size, known) for size in sizes])
    for numbers in (argument.box, steps, window.lower, window.upper):
        words += [len(numbers), *numbers]
    return words
