"""Attention in 16 bits for sm_80 and up: mma.sync, on keys and values that cp.async brings.

A block takes a tile of rows and a share of their keys. Its warps lie along the rows and, where the
rows are few, along each tile of keys too. The scores stay in registers, where they become the left
operand of the second product.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from warptune.internal.integers import cdiv, round_up
from warptune.operators.attention import Attention
from warptune_compiler.allocator import shared_bytes
from warptune_compiler.intrinsics.mma import TENSOR_OPS, op_for
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import Expr, ceil_div, const, minimum
from warptune_compiler.ir.memory import Tensor
from warptune_compiler.ir.types import DTYPES, F32, U32
from warptune_compiler.parts.attention import AttentionTensors, RowMatrix
from warptune_compiler.parts.cuda import cost
from warptune_compiler.parts.cuda.attention_operands import KeyWalk, Queries, key_stream
from warptune_compiler.parts.cuda.attention_output import JOINED_RUN, PartialRows, write_rows
from warptune_compiler.parts.cuda.elementwise import block_size, elementwise
from warptune_compiler.parts.cuda.mma_multiply import WarpOperand, multiply_registers
from warptune_compiler.parts.cuda.online_softmax import OnlineSoftmax, exponent_scale
from warptune_compiler.parts.cuda.ring import CopyRing, RingShape
from warptune_compiler.parts.cuda.runs import pack
from warptune_compiler.parts.cuda.tiled_template import overlaps
from warptune_compiler.parts.cuda.tiles import Layout, Tile
from warptune_compiler.parts.template import Arguments, Choices, Template, covering
from warptune_compiler.reductions import Counters
from warptune_compiler.space import ESTIMATE, Config
from warptune_compiler.targets import CudaTarget

_JOINING_THREADS = 128
_MOST_PARTIAL_BYTES = 1 << 27


@dataclass(frozen=True)
class _Block:
    """What a schedule makes of one block."""

    workload: Attention
    warp_rows: int
    warp_keys: int
    warps_m: int
    warps_keys: int
    stages: int
    splits: int
    holds_queries: bool  # in registers, and not in shared memory

    @property
    def rows(self) -> int:
        return self.warp_rows * self.warps_m

    @property
    def keys(self) -> int:
        return self.warp_keys * self.warps_keys

    @property
    def width(self) -> int:
        """`head_dim`, in whole instructions."""
        return round_up(self.workload.head_dim, 16)

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_keys

    @property
    def parts(self) -> int:
        """Into which a row's keys are split."""
        return self.splits * self.warps_keys

    @property
    def ring(self) -> RingShape:
        return RingShape([self.layout(self.keys)] * 2, self.stages)

    @property
    def shared_bytes(self) -> int:
        queries = [] if self.holds_queries else [self.layout(self.rows).request()]
        return shared_bytes([[each.request(self.stages) for each in self.ring.layouts] + queries])

    @property
    def registers(self) -> int:
        """An estimate: the sums, the scores, the queries, some operands, and addresses."""
        queries = self.width // 2 if self.holds_queries else 16
        return self.warp_rows * (self.width + self.warp_keys + queries) // 32 + 48

    def layout(self, lines: int) -> Layout:
        return Layout(DTYPES[self.workload.dtype], lines, self.width, self.width % 32 == 0)


class AttentionMma(Template[Attention, CudaTarget]):
    name, operators = "attention_mma", (Attention,)

    # The kernel

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        tensors, block = AttentionTensors(self.workload, arguments), self._block(config)
        tiles, overlap = ceil_div(tensors.rows, block.rows), bool(config["overlap"])
        partial = PartialRows(b, tensors, block.parts) if block.parts > 1 else None
        joins_here = partial is not None and config["reduction"] == "last_block"
        counters = Counters(b, tiles * tensors.matrices) if joins_here else None
        blocks = tiles * tensors.matrices * block.splits
        with b.launch("attention", blocks, block.threads, overlaps=overlap) as (index, thread):
            # The last rows see the most keys, so their tiles start first.
            unit, share = b.let("unit", index // block.splits), index % block.splits
            top = b.let("top", (tiles - 1 - unit // tensors.matrices) * block.rows)
            matrix = tensors.matrix(b, unit % tensors.matrices)
            softmax = self._walk(b, block, matrix, top, share)
            if partial is None:
                write_rows(b, matrix, softmax)
                return
            partial.put(matrix, share * block.warps_keys + thread // 32 // block.warps_m, softmax)
            if counters is not None:
                with counters.last_to_arrive(unit, block.splits):
                    runs = minimum(tensors.rows - top, block.rows) * (block.width // JOINED_RUN)
                    for run in b.loop("run", runs, thread, block.threads, unroll=1):
                        self._join(b, partial, matrix, top, run)
        if counters is None:
            self._launch_join(b, tensors, partial, overlap)

    def _walk(
        self, b: Builder, block: _Block, matrix: RowMatrix, top: Expr, share: Expr
    ) -> OnlineSoftmax:
        """Takes the block's rows through one share of their keys."""
        tensors, warp, strips = matrix.tensors, b.group.thread // 32, block.warp_rows // 16
        first_row = b.let("first_row", warp % block.warps_m * block.warp_rows)
        first_key = b.let("own_key", warp // block.warps_m * block.warp_keys)
        last_row = b.let("last_row", minimum(top + block.rows, tensors.rows) - 1)
        span = matrix.seen_by_any(top, last_row).share(b, share, block.splits, block.keys)
        inner, walk = matrix.seen_by_all(top, last_row), KeyWalk(span, block.keys)
        tile = None if block.holds_queries else block.layout(block.rows).declare(b, "q_tile")
        queries = Queries(b, matrix, top, first_row, block.warp_rows, tile)
        softmax = OnlineSoftmax(b, matrix, top + first_row, strips, block.width)
        streams = [key_stream("k", matrix, tensors.k), key_stream("v", matrix, tensors.v)]
        loop = CopyRing[KeyWalk](b, block.ring, streams)
        for step in loop.steps(walk):
            scores = b.local("scores", F32, [strips, block.warp_keys // 8, 4], fill=0.0)
            _score(b, scores, queries, loop.tiles[0], first_key)
            step.refill()
            softmax.hide(scores, b.let("key", step.k + first_key), inner)
            softmax.update(scores)
            _add_values(b, softmax.sums, scores, loop.tiles[1], first_key)
        return softmax

    def _launch_join(
        self, b: Builder, tensors: AttentionTensors, partial: PartialRows, overlap: bool
    ) -> None:
        runs = tensors.rows * (partial.width // JOINED_RUN)
        threads = block_size(self.target, _JOINING_THREADS)
        with elementwise(b, "join", tensors.matrices * runs, threads, overlaps=overlap) as index:
            self._join(b, partial, tensors.matrix(b, index // runs), const(0), index % runs)

    def _join(
        self, b: Builder, partial: PartialRows, matrix: RowMatrix, top: Expr, run: Expr
    ) -> None:
        across = partial.width // JOINED_RUN
        row, column = b.let("row", top + run // across), b.let("column", run % across * JOINED_RUN)
        partial.join(matrix, row, column, exponent_scale(self.workload))

    # Its knobs

    @classmethod
    def applies(cls, workload: Attention, target: CudaTarget) -> bool:
        return not TENSOR_OPS[workload.dtype].rounds

    def choices(self) -> Choices:
        keys = self.workload.most_keys_seen
        return {
            "warp_rows": covering(self._rows, (16, 32)),
            "warp_keys": covering(keys, (16, 32, 64, 128)),
            "warps_m": covering(cdiv(self._rows, 16), (1, 2, 4, 8)),
            "warps_keys": covering(cdiv(keys, 16), (1, 2, 4, 8)) if self._rows <= 128 else (1,),
            "stages": (1, 2, 3, 4),
            "queries": ("registers", "shared"),
            "split_keys": covering(cdiv(keys, 64), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)),
            "reduction": ("launch", "last_block"),
            "overlap": overlaps(self.target),
        }

    def why_invalid(self, config: Config) -> str | None:
        block, target = self._block(config), self.target
        rows = self._matrices * self.workload.most_rows
        if block.threads > min(target.max_threads_per_block, 512):
            return "the block has too many threads"
        if block.registers > cost.register_limit(block.threads):
            return "the tile does not fit in the registers"
        if block.shared_bytes > target.max_shared_bytes:
            return cost.too_much_shared(target, block.shared_bytes)
        if block.parts == 1:
            return None if config["reduction"] == "launch" else "there are no parts to join"
        if (block.splits - 1) * block.keys >= self.workload.most_keys_seen:
            return "split_keys leaves a share with nothing to do"
        if 4 * rows * block.parts * block.width > _MOST_PARTIAL_BYTES:
            return "there are rows enough without splitting their keys"
        return None

    def _block(self, config: Config) -> _Block:
        names = "warp_rows", "warp_keys", "warps_m", "warps_keys", "stages", "split_keys"
        rows, keys, down, along, stages, splits = (int(config[name]) for name in names)
        in_registers = config["queries"] == "registers"
        return _Block(self.workload, rows, keys, down, along, stages, splits, in_registers)

    @cached_property
    def _rows(self) -> int:
        return self.workload.sizes[1] * self.workload.group

    @cached_property
    def _matrices(self) -> int:
        return self.workload.sizes[0] * self.workload.key_heads

    # Its default and its estimate

    def choose_default(self) -> Config:
        shared = {"overlap": (True,), "queries": ("registers", "shared"), "stages": (2, 3)}
        splits = (1, 2, 4, 8, 16, 32)
        if self._rows <= 32:
            warps = {"warp_keys": (16,), "warps_m": (cdiv(self._rows, 16),), "warps_keys": (4,)}
            configs = self.combinations(**shared, **warps, split_keys=splits)
        else:
            tiles = {"warp_rows": (16, 32), "warp_keys": (32, 64), "warps_m": (4,)}
            configs = self.combinations(**shared, **tiles, split_keys=splits)
        configs = configs or self.combinations(stages=(1, 2), warps_m=(1, 2, 4))
        return min(configs, key=self._rank)

    def _rank(self, config: Config) -> tuple[bool, float]:
        """Whether it may spill, and its estimate."""
        block = self._block(config)
        may_spill = block.registers + 12 > cost.register_limit(block.threads)
        return may_spill, self.features(config)[ESTIMATE]

    def features(self, config: Config) -> Mapping[str, float]:
        block, workload = self._block(config), self.workload
        seen = workload.flops / (4 * workload.head_dim * self._matrices * self._rows)
        if workload.causal:  # a tile of rows also walks the keys along its diagonal
            seen += min(block.rows, self._rows) / workload.group / 2
        steps, stage_bytes = cdiv(round(seen), block.keys * block.splits), block.ring.stage_bytes
        query_reads = (
            0 if block.holds_queries else block.warps_keys * block.layout(block.rows).bytes
        )
        row_bytes = 4 * block.width * block.parts * (block.parts > 1)
        launch = cost.Launch(
            blocks=self._matrices * cdiv(self._rows, block.rows) * block.splits,
            threads=block.threads,
            registers=block.registers,
            shared_bytes=block.shared_bytes,
            # The softmax of a score takes about as long as 32 more columns would.
            flops=4 * steps * block.rows * block.keys * (block.width + 32),
            flops_per_us=cost.tensor_flops_per_us(self.target, 2),
            traffic_bytes=steps * stage_bytes + 4 * min(block.rows, self._rows) * block.width,
            shared_traffic_bytes=steps * (stage_bytes * (1 + block.warps_m) + query_reads),
            bytes_in_flight=stage_bytes * max(block.stages - 1, 0.5),
            useful_flops=workload.flops,
            compulsory_bytes=workload.bytes_moved + self._matrices * self._rows * row_bytes,
            serial_us=4 * cost.LATENCY_US,
            steps=steps,
            copying_warps=block.threads / 32,
        )
        return cost.features(self.target, launch, self._joining_us(block, config))

    def _joining_us(self, block: _Block, config: Config) -> float:
        if block.parts == 1:
            return 0.0
        reading_us = cost.LATENCY_US * cdiv(block.parts, 8)
        if config["reduction"] == "launch":
            return cost.launch_us(bool(config["overlap"])) + reading_us
        runs = min(block.rows, self._rows) * block.width // JOINED_RUN
        return 2 * cost.LATENCY_US + reading_us * cdiv(runs, block.threads)


def _score(b: Builder, scores: Tensor, queries: Queries, tile: Tile, first_key: Expr) -> None:
    """Adds q times k to the scores, for the warp's keys of a tile."""
    count = scores.shape[1].high * 8
    keys = WarpOperand(
        op_for(tile.layout.type), tile, True, False, first_key, count, b.group.thread % 32
    )
    for part in b.unrolled("part", tile.layout.inner // 16):
        right = b.local("k_fragments", U32, [count // 16, 4]).at(0, 0)
        left = queries.fragments(part)
        keys.load(b, right, part * 16)
        multiply_registers(b, keys.op, scores, left, right)


def _add_values(b: Builder, sums: Tensor, weights: Tensor, tile: Tile, first_key: Expr) -> None:
    """Adds the weights times v to the sums. Two fragments of weights are one left operand."""
    width, strips = tile.layout.inner, sums.shape[0].high
    values = WarpOperand(
        op_for(tile.layout.type), tile, False, False, const(0), width, b.group.thread % 32
    )
    for part in b.unrolled("part", weights.shape[1] // 2):
        left = b.local("p_fragments", U32, [strips, 4])
        right = b.local("v_fragments", U32, [width // 16, 4]).at(0, 0)
        for strip in b.unrolled("strip", strips):
            for i in range(4):
                pair = [weights[strip, part * 2 + i // 2, i % 2 * 2 + j] for j in range(2)]
                b.store(left.at(strip, i), pack(pair, tile.layout.type))
        values.load(b, right, first_key + part * 16)
        multiply_registers(b, values.op, sums, left.at(0, 0), right)
