"""Attention in float32, which tensor cores would round. It is made to be right, and not fast.

A warp takes one row, and one key at a time. Its lanes share out `head_dim`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from warptune.internal.integers import cdiv
from warptune.operators.attention import Attention
from warptune_compiler.intrinsics.scalar import exp2, shuffle_xor
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, maximum
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.attention import (
    LOG2_E,
    LOWEST,
    AttentionTensors,
    RowMatrix,
    inverse_of_total,
    masked,
)
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.online_softmax import mask_elements
from warptune_compiler.parts.template import Arguments, Choices, Template
from warptune_compiler.space import Config
from warptune_compiler.targets import CudaTarget

_KEY_INSTRUCTIONS = 24  # of each lane, beside those for its own elements


class AttentionSimt(Template[Attention, CudaTarget]):
    name, operators = "attention_simt", (Attention,)

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        tensors, warps = AttentionTensors(self.workload, arguments), int(config["warps"])
        tiles = ceil_div(tensors.rows, warps)
        with b.launch("attention", tensors.matrices * tiles, 32 * warps) as (block, thread):
            row = b.let("row", block % tiles * warps + thread // 32)
            with b.when(row < tensors.rows):
                self._row(b, tensors.matrix(b, block // tiles), row, int(config["unroll"]))

    def _row(self, b: Builder, matrix: RowMatrix, row: Expr, unroll: int) -> None:
        workload, seen = self.workload, matrix.seen(row)
        query, sums = (b.local(name, F32, [self._own], fill=0.0) for name in ("query", "sums"))
        most, total = b.local("most", F32, fill=LOWEST), b.local("total", F32, fill=0.0)
        for i, element in self._elements(b):
            b.store(query.at(i), matrix.query(row, element).load())
        for key in b.loop("key", b.let("end", seen.end), seen.first, unroll=unroll):
            dot = b.local("dot", F32, fill=0.0)
            for i, element in self._elements(b):
                b.store(dot.at(), dot[()] + query[i] * matrix.key(key, element).load())
            for distance in (16, 8, 4, 2, 1):
                b.store(dot.at(), dot[()] + b.let("other", shuffle_xor(dot[()], distance)))
            score = dot[()] * workload.score_scale
            if workload.mask != "none":
                score = masked(score, *mask_elements(b, matrix.mask(row, key), 1))
            score, before = b.let("score", score), b.let("before", most[()])
            b.store(most.at(), maximum(before, score))
            shrink = b.let("shrink", exp2((before - most[()]) * LOG2_E))
            weight = b.let("weight", exp2((score - most[()]) * LOG2_E))
            b.store(total.at(), total[()] * shrink + weight)
            for i, element in self._elements(b):
                b.store(sums.at(i), sums[i] * shrink + weight * matrix.value(key, element).load())
        inverse = b.let("inverse", inverse_of_total(total[()]))
        for i, element in self._elements(b):
            b.store(matrix.result(row, element), sums[i] * inverse)

    def _elements(self, b: Builder) -> Iterator[tuple[Expr, Expr]]:
        """A loop over the lane's elements of a head: each one's number, and its place."""
        for i in b.unrolled("i", self._own):
            element = i * 32 + b.group.thread % 32
            with b.when(element < self.workload.head_dim):
                yield i, element

    @property
    def _own(self) -> int:
        return cdiv(self.workload.head_dim, 32)

    @classmethod
    def applies(cls, workload: Attention, target: CudaTarget) -> bool:
        return workload.dtype == "float32"

    def choices(self) -> Choices:
        return {"warps": (1, 2, 4, 8), "unroll": (1, 2, 4)}

    def why_invalid(self, config: Config) -> str | None:
        fits = 32 * int(config["warps"]) <= self.target.max_threads_per_block
        return None if fits else "the block has too many threads"

    def choose_default(self) -> Config:
        return self.fastest(warps=(4, 1), unroll=(4,))

    def features(self, config: Config) -> Mapping[str, float]:
        workload, warps, unroll = self.workload, int(config["warps"]), int(config["unroll"])
        batch, queries, _ = workload.sizes
        rows, key_bytes = batch * workload.heads * queries, 8 * workload.head_dim
        keys = cdiv(workload.flops, 4 * workload.head_dim * rows)
        launch = cost.Launch(
            blocks=cdiv(rows, warps),
            threads=32 * warps,
            registers=32 + 2 * self._own * (1 + unroll),
            shared_bytes=0,
            flops=64 * warps * keys * (5 * self._own + _KEY_INSTRUCTIONS),
            flops_per_us=cost.SIMT_FLOPS_PER_US,
            traffic_bytes=keys * key_bytes,
            shared_traffic_bytes=warps * keys * key_bytes,
            bytes_in_flight=unroll * key_bytes,
            useful_flops=workload.flops,
            compulsory_bytes=workload.bytes_moved,
            steps=keys,
        )
        return cost.features(self.target, launch)
