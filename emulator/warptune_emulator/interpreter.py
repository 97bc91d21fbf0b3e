"""Runs one launch in the native core."""

from __future__ import annotations

import ctypes
import math
import re
import zlib
from collections import Counter
from ctypes import c_char, c_char_p, c_int32, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache, cached_property

from warptune_emulator.context import Context
from warptune_emulator.decoding import Tables
from warptune_emulator.errors import Code, CudaError
from warptune_emulator.native import shared_library
from warptune_emulator.ptx import Entry, round_up

PLAIN_SHARED_BYTES = 48 << 10
_SHARED_START = 1024
_COUNTS = ("instructions", "sectors", "shared_wavefronts", "bank_conflicts", "tensor_flops")
_WIDTHS: tuple[int | str, ...] = (1, 2, 4, 8, 16, "tma")

Triple = tuple[int, int, int]


class _Allocation(ctypes.Structure):
    _fields_ = (
        ("base", c_uint64),
        ("size", c_uint64),
        ("loaded", c_uint64 * len(_WIDTHS)),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("code", c_char_p),
        ("operands", c_void_p),
        ("constants", c_void_p),
        ("parameters", c_char_p),
        ("allocations", ctypes.POINTER(_Allocation)),
        ("lengths", c_int32 * 4),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shape", c_uint32 * 6),
        ("backwards", c_uint32),
        ("counts", c_uint64 * len(_COUNTS)),
        ("fault", c_char * 2048),
    )


@cache
def _core() -> ctypes.CDLL:
    library = ctypes.CDLL(str(shared_library('#include "run.cpp"', ["-fvisibility=hidden"])))
    library.operation_names.restype = c_char_p
    return library


@dataclass
class Counts:
    """What launches have done, since the last `clear`."""

    totals: Counter[str] = field(default_factory=Counter)
    loaded: Counter[tuple[int, int | str]] = field(default_factory=Counter)
    """Bytes, by the allocation's size and the width of the access (or "tma")."""

    def clear(self) -> None:
        self.totals.clear()
        self.loaded.clear()


class Function:
    def __init__(self, entry: Entry, source: str) -> None:
        self.entry, self._source = entry, source
        self.tables = Tables(entry, _core().operation_names().decode().split())
        self.shared_limit = PLAIN_SHARED_BYTES - entry.shared.bytes
        self.cluster = math.prod(entry.attribute("reqnctapercluster"))
        self.launches = 0

    @cached_property
    def shift(self) -> int:
        """An odd multiple of 16 that differs between kernels, but not between runs."""
        return 16 + 32 * (zlib.crc32(self.tables.code) % 32)

    def quote(self, report: str) -> str:
        lines = self._source.splitlines()

        def line(match: re.Match[str]) -> str:
            return f"line {match[1]} `{' '.join(lines[int(match[1]) - 1].split())[:120]}`"

        return f"{self.entry.name}: {re.sub(r'@([0-9]+)@', line, report)}"


@dataclass(frozen=True)
class Launch:
    function: Function
    grid: Triple
    block: Triple
    shared_bytes: int
    parameters: bytes
    overlaps: bool
    shift_shared: bool

    def run(self, context: Context, counts: Counts) -> None:
        self.function.launches += 1
        table = self._allocations(context)
        launch = self._describe(table)
        # Blocks that meet through atomics must give the same result in whichever order they come.
        launch.backwards = self.function.tables.has_atomics and self.function.launches % 2 == 0
        if code := _core().run_launch(ctypes.byref(launch)):
            raise CudaError(Code(code), self.function.quote(launch.fault.decode()))
        counts.totals.update(dict(zip(_COUNTS, launch.counts, strict=True)), launches=1)
        for each in table:
            widths = zip(_WIDTHS, each.loaded, strict=True)
            counts.loaded.update({(each.size, width): size for width, size in widths if size})
        context.clock_us += self._duration_us(launch)

    def _duration_us(self, launch: _Launch) -> float:
        """A figure to stand for its time. It is a function of the counts, and no more."""
        instructions, sectors, wavefronts, _, flops = launch.counts
        cycles = instructions / 128 + sectors + wavefronts + flops / 4096
        return float(2 - self.overlaps + cycles / min(math.prod(self.grid), 128) / 1500)

    def _allocations(self, context: Context) -> ctypes.Array[_Allocation]:
        rows = [_Allocation(base, size) for base, size in sorted(context.sizes.items())]
        return (_Allocation * len(rows))(*rows)

    def _describe(self, table: ctypes.Array[_Allocation]) -> _Launch:
        function, entry, tables = self.function, self.function.entry, self.function.tables
        base = _SHARED_START + round_up(entry.shared.bytes, 16)
        if self.shift_shared:
            base += function.shift
        local_bytes = round_up(entry.local.bytes, 16)
        return _Launch(
            tables.code,
            tables.operands.buffer_info()[0],
            tables.constants.buffer_info()[0],
            self.parameters,
            table,
            (len(tables.constants), entry.registers, len(self.parameters), len(table)),
            self.grid,
            self.block,
            (
                function.cluster,
                self.overlaps,
                local_bytes,
                entry.shared.bytes,
                base,
                self.shared_bytes,
            ),
        )
