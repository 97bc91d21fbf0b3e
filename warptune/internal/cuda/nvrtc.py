"""CUDA C++ to PTX and a cubin, through NVRTC. It needs no driver."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from cuda.bindings import nvrtc

from warptune.errors import CompileError

# With these notes ptxas repairs or ignores something, and the kernel is no longer the one meant:
# register reallocation ignored, or wgmma serialised.
_REFUSED_NOTES = re.compile(r"^.*(?:C75(?:08|18|20)|Potential Performance Loss).*$", re.MULTILINE)
_REPORT = re.compile(
    r"Function properties for (\w+)\s.*?(\d+) bytes spill stores"
    r".*?Used (\d+) registers",
    re.DOTALL,
)


@dataclass(frozen=True)
class Usage:
    registers: int
    spill_bytes: int


@dataclass(frozen=True)
class CompiledCuda:
    ptx: bytes
    cubin: bytes
    log: str
    usage: dict[str, Usage]  # by kernel


def version() -> str:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return f"NVRTC {major}.{minor}"


def known_capability(capability: int) -> int:
    """The one to compile for. A device newer than this NVRTC takes the PTX of an older one."""
    (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
    return int(max(each for each in known if each <= capability))


def ptx_for(source: str, capability: int) -> bytes:
    return compile_cuda(source, f"sm_{known_capability(capability)}").ptx


def compile_cuda(source: str, arch: str) -> CompiledCuda:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    # A hit in NVRTC's cache would leave ptxas's report out.
    options = [f"--gpu-architecture={arch}", "--std=c++17", "--ptxas-options=-v", "--no-cache"]
    options.append("--minimal")  # parsing the texture and runtime declarations is wasted time
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC failed ({status.name}): {log[:2000]}")
        ptx, cubin = _output(program, "PTX").rstrip(b"\0"), _output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if note := _REFUSED_NOTES.search(log):
        raise CompileError(note[0])
    return CompiledCuda(ptx, cubin, log, _usage(log, ptx))


def _usage(log: str, ptx: bytes) -> dict[str, Usage]:
    usage = {
        name: Usage(int(registers), int(spills)) for name, spills, registers in _REPORT.findall(log)
    }
    for name in re.findall(r"\.entry (\w+)", ptx.decode()):
        if name not in usage:
            raise CompileError(f"ptxas gave no register report for {name}: {log[:2000]}")
    return usage


def _output(program: Any, what: str) -> bytes:
    (size,) = _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
    # Never a bytes object: CPython shares the one-byte ones, and NVRTC would write into it.
    buffer = bytearray(size)
    _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[1:]
