"""A first launch that rounds activations to 8 bits, with a scale for each row and group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warptune.internal.integers import cdiv, round_up
from warptune.operators.product import ProductWorkload
from warptune.operators.quant import LARGEST
from warptune_compiler.intrinsics.scalar import shuffle_xor
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, maximum, select, vector
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import F32, U8
from warptune_compiler.parts.cuda import bytes, cost
from warptune_compiler.parts.cuda.elementwise import block_size
from warptune_compiler.parts.cuda.operands import Matrix
from warptune_compiler.parts.cuda.runs import store_run, unpack
from warptune_compiler.parts.product import Dense
from warptune_compiler.targets import CudaTarget

_RUN = 8  # elements that a thread takes at a time; every group is a multiple of it
_THREADS = 256
_KEPT_RUNS = 8  # that a thread holds in registers between its two passes


class _Group(NamedTuple):
    """The row and the group that some neighbouring threads share."""

    row: Expr
    number: Expr
    lane: Expr  # of this thread among them


@dataclass(frozen=True)
class Rounding:
    """`rounded` has the codes, whose `scales` are [group, row]; or else the values themselves."""

    workload: ProductWorkload
    rounded: Matrix
    scales: Tensor | None

    @staticmethod
    def declare(b: Builder, workload: ProductWorkload, a: Tensor, as_codes: bool) -> Rounding:
        type, rows = U8 if as_codes else a.type, a.shape[1]
        length = round_up(workload.terms, max(_RUN, 16 // type.bytes))
        rounded = Matrix(Dense(b.workspace("rounded", type, [1, rows, length]), k_major=True))
        scales = b.workspace("row_scales", F32, [workload.groups, rows]) if as_codes else None
        return Rounding(workload, rounded, scales)

    @staticmethod
    def if_asked(b: Builder, workload: ProductWorkload, a: Tensor) -> Rounding | None:
        """The rounding to values, for a product that does not multiply in 8 bits."""
        asked = workload.quant is not None and workload.quant.rounds_activations
        return Rounding.declare(b, workload, a, as_codes=False) if asked else None

    def time_us(self, target: CudaTarget, overlaps: bool) -> float:
        moved = 3 * self.rounded.view.tensor.buffer.bytes
        return cost.launch_us(overlaps) + 2 * cost.LATENCY_US + cost.streaming_us(target, moved)

    def emit(self, b: Builder, source: Matrix, target: CudaTarget, overlaps: bool) -> None:
        """Some threads share each group: they find its largest magnitude, and then round it."""
        threads = 1 << block_size(target, _THREADS).bit_length() - 1
        lanes = min(1 << (self._runs - 1).bit_length(), threads)
        count, turns = source.view.rows * self.workload.groups, cdiv(self._runs, lanes)
        blocks, is_kept = ceil_div(count, threads // lanes), turns <= _KEPT_RUNS
        with b.launch("quantize", blocks, threads, overlaps=overlaps) as (block, thread):
            index, groups = block * (threads // lanes) + thread // lanes, self.workload.groups
            row, number = b.let("row", index // groups), b.let("group", index % groups)
            group, largest = _Group(row, number, thread % lanes), b.local("largest", F32, fill=0.0)
            kept = b.local("kept", F32, [turns if is_kept else 1, _RUN])
            for turn, k, is_own in self._turns(b, group, lanes, turns):
                for i, x in enumerate(_read(b, source, row, k)):
                    b.store(kept.at(turn if is_kept else 0, i), x)
                    b.store(
                        largest.at(), maximum(largest[()], select(is_own, bytes.magnitude(x), 0.0))
                    )
            scale = b.let("scale", _largest_of(b, largest[()], lanes) / LARGEST[self._format])
            with b.when(row < source.view.rows):
                self._store_scale(b, group, scale)
                for turn, k, is_own in self._turns(b, group, lanes, turns):
                    with b.when(is_own):
                        held = [kept[turn if is_kept else 0, i] for i in range(_RUN)]
                        self._store(b, row, k, held if is_kept else _read(b, source, row, k), scale)

    @property
    def _format(self) -> str:
        assert self.workload.quant is not None
        return self.workload.quant.activations

    @property
    def _length(self) -> int:
        return self.rounded.view.tensor.shape[2].high

    @property
    def _runs(self) -> int:
        """The runs in a group. A single group includes the padding."""
        return (self.workload.group_size if self.workload.groups > 1 else self._length) // _RUN

    def _turns(
        self, b: Builder, group: _Group, lanes: int, turns: int
    ) -> Iterator[tuple[Expr, Expr, Expr]]:
        """A loop over a thread's runs. It gives their number, their k, and whether they exist."""
        for turn in b.loop("turn", turns, unroll=min(turns, _KEPT_RUNS)):
            run = turn * lanes + group.lane
            k = b.let("k", (group.number * self._runs + run) * _RUN)
            yield turn, k, (run < self._runs) & (k < self._length)

    def _store_scale(self, b: Builder, group: _Group, scale: Expr) -> None:
        """Codes hold no NaN, so a group with an infinity gets a NaN for its scale."""
        if self.scales is not None:
            with b.when(group.lane.eq(0)):
                b.store(self.scales.at(group.number, group.row), scale + (scale - scale))

    def _store(self, b: Builder, row: Expr, k: Expr, values: list[Expr], scale: Expr) -> None:
        divisor = b.let("divisor", select(scale.eq(0.0), 1.0, scale))
        codes = [bytes.rounded(b, x / divisor, self._format) for x in values]
        to = self.rounded.view.tensor.at(0, row, k)
        if self.scales is None:
            store_run(b, to, [code * scale for code in codes])
        else:
            b.store(to, vector(*(bytes.encode(codes[i : i + 4], self._format) for i in (0, 4))))


def _read(b: Builder, source: Matrix, row: Expr, k: Expr) -> list[Expr]:
    step = min(_RUN, 16 // source.type.bytes)
    words = (source.read(b, const(0), row, k + i, step) for i in range(0, _RUN, step))
    return [b.let("x", x) for each in words for x in unpack(each, source.type)]


def _largest_of(b: Builder, own: Expr, lanes: int) -> Expr:
    """The largest value among each `lanes` neighbouring threads."""
    for bit in range(min(lanes, 32).bit_length() - 1):
        own = b.let("largest", maximum(own, shuffle_xor(own, 1 << bit)))
    if lanes <= 32:
        return own
    thread, warps = b.group.thread, lanes // 32
    of_warps = b.shared("of_warps", F32, [b.group.threads // 32])
    with b.when((thread % 32).eq(0)):
        b.store(of_warps.at(thread // 32), own)
    for i in range(warps):
        own = b.let("largest", maximum(own, of_warps[thread // lanes * warps + i]))
    return own
