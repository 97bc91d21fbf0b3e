"""A library named libcuda.so.1 whose entry points call a Python driver's methods."""

from __future__ import annotations

import ctypes
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from warptune_emulator.driver import Driver
from warptune_emulator.errors import EmulatorError
from warptune_emulator.native import shared_library

_SONAME = "libcuda.so.1"
_HEAD = """\
#include <cstring>
using Word = unsigned long long;
extern "C" {{
void* entry_points[{count}];
{forwarders}
static void* const symbols[] = {{{symbols}}};
static const char* names[] = {{{names}}};
int cuGetProcAddress_v2(const char* name, void** found, int, Word, int* status) {{
  *found = nullptr;
  for (int i = 0; i < {count}; ++i)
    if (!std::strcmp(name, names[i])) *found = symbols[i];
  if (status) *status = *found == nullptr;
  return 0;
}}
}}
"""

_IDLE = """
extern "C" {{
int succeed() {{ return 0; }}
int current(unsigned long long* context) {{ return *context = {context}ull, 0; }}
}}
"""

_kept: list[object] = []


def load_driver(driver: Driver) -> None:
    with suppress(OSError):
        ctypes.CDLL(_SONAME, mode=os.RTLD_NOLOAD)
        raise EmulatorError(f"another {_SONAME} is already loaded; install the emulator first")
    methods = {name: getattr(driver, name) for name in dir(driver) if _is_entry_point(name)}
    path = shared_library(_source(methods), [f"-Wl,-soname,{_SONAME},-Bsymbolic"])
    library = ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
    table = (ctypes.c_void_p * len(methods)).in_dll(library, "entry_points")
    for i, method in enumerate(methods.values()):
        types = [_argument_type(each) for each in inspect.signature(method).parameters.values()]
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *types)(partial(driver.answer, method))
        table[i] = ctypes.cast(callback, ctypes.c_void_p)
        _kept.append(callback)


def make_idle(context: int) -> None:
    """From now on a launch does nothing, in native code. For timing a launcher by itself."""
    names = [name for name in dir(Driver) if _is_entry_point(name)]
    table = (ctypes.c_void_p * len(names)).in_dll(ctypes.CDLL(_SONAME), "entry_points")
    idle = ctypes.CDLL(str(shared_library(_IDLE.format(context=context))))
    launches = dict.fromkeys(("cuLaunchKernel", "cuLaunchKernelEx"), idle.succeed)
    for name, function in {**launches, "cuCtxGetCurrent": idle.current}.items():
        table[names.index(name)] = ctypes.cast(function, ctypes.c_void_p)


def _is_entry_point(name: str) -> bool:
    return name.startswith("cu") and name[2].isupper()


def _argument_type(parameter: inspect.Parameter) -> Any:
    return ctypes.c_uint32 if parameter.annotation == "Int" else ctypes.c_uint64


def _source(methods: dict[str, Callable[..., None]]) -> str:
    """Each is also a symbol, plain and as `_v2`, for programs that link against the driver."""
    lines = []
    for i, (name, method) in enumerate(methods.items()):
        names = [f"a{n}" for n in range(len(inspect.signature(method).parameters))]
        declared = ", ".join(f"Word {each}" for each in names)
        call = f"((int (*)({declared}))entry_points[{i}])({', '.join(names)})"
        lines += [f"int {name}{suffix}({declared}) {{ return {call}; }}" for suffix in ("", "_v2")]
    return _HEAD.format(
        count=len(methods),
        forwarders="\n".join(lines),
        symbols=", ".join(f"(void*){name}" for name in methods),
        names=", ".join(f'"{name}"' for name in methods),
    )
