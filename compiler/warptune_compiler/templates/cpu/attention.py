"""Attention for many rows, such as a prompt's. Each lane of a vector has a row of its own.

So the softmax never adds across lanes, and keys and values are broadcast from where they lie. Both
products are the matmul's micro-kernel: k times the transposed queries, and the transposed v times
the weights. A *panel* is the rows that one micro-kernel holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.integers import cdiv
from warptune_compiler.ir.builder import Builder
from warptune_compiler.ir.expr import ceil_div, minimum
from warptune_compiler.ir.types import F32
from warptune_compiler.parts.attention import Span
from warptune_compiler.parts.cpu import cost
from warptune_compiler.parts.cpu.attention_panel import RowPanel, TileLookahead, key_tile
from warptune_compiler.parts.cpu.attention_template import CpuAttentionTemplate
from warptune_compiler.parts.cpu.instructions import FMA
from warptune_compiler.parts.cpu.microkernel import Microkernel
from warptune_compiler.parts.cpu.packing import odd_lines
from warptune_compiler.parts.cpu.vectors import Vectors
from warptune_compiler.parts.gating import UNGATED
from warptune_compiler.parts.template import Arguments, covering
from warptune_compiler.space import Config, Value

_SOFTMAX_CYCLES = 7  # for a vector of scores
_TRANSPOSING_CYCLES = 5  # for a vector


class CpuAttention(CpuAttentionTemplate):
    name = "cpu_attention"

    def emit(self, b: Builder, arguments: Arguments, config: Config) -> None:
        kernel, size, threads = self._kernel(config), self._keys(config), int(config["threads"])
        block_rows = self._block_rows(config)
        shape = [threads, block_rows // kernel.width, 2, self.width + 2, kernel.width]
        state, copies = b.workspace("panels", F32, shape), None
        if config["copy"]:
            copies = b.workspace("copies", F32, [threads, 2, size, odd_lines(self.width)])
        with self.launch(b, arguments, config, block_rows) as block:
            count = b.let("count", ceil_div(block.rows, kernel.width))

            def panels() -> Iterator[RowPanel]:
                return (RowPanel(block, kernel, state, i) for i in b.loop("panel", count))

            for panel in panels():
                panel.start()
            for start in b.loop("start", block.keys.end, block.keys.first, size):
                keys = Span(start, b.let("end", minimum(start + size, block.keys.end)))
                tile = key_tile(block, keys, size, copies)
                lookahead = (
                    TileLookahead(block, tile, kernel, block_rows) if config["prefetch"] else None
                )
                for panel in panels():
                    panel.add(tile, lookahead)
            for panel in panels():
                panel.finish()

    # Its knobs

    def own_choices(self) -> Mapping[str, Sequence[Value]]:
        vectors = cdiv(self.rows, Vectors(self.target).lanes)
        return {
            "rows": (4, 5, 6, 8, 12, 14),
            "vectors": covering(vectors, (1, 2, 3, 4)),
            "unroll": (1, 2, 4, 8),
            "block_rows": covering(self.rows, (16, 32, 64, 128, 256, 512, 1024)),
            "block_keys": covering(self.workload.most_keys_seen, (32, 48, 64, 96, 128, 192, 256)),
            "copy": (False, True) if self.workload.dtype == "float32" else (True,),
            "prefetch": (False, True),
        }

    def registers(self, config: Config) -> int:
        return self._kernel(config).registers

    def _kernel(self, config: Config) -> Microkernel:
        return Microkernel.of(self.simd(config), {**config, "prefetch": 0}, UNGATED, FMA)

    def _block_rows(self, config: Config) -> int:
        return cost.evened(self.rows, int(config["block_rows"]), self._kernel(config).width)

    def _keys(self, config: Config) -> int:
        """Of a tile."""
        keys = self.workload.most_keys_seen
        return cost.evened(keys, int(config["block_keys"]), int(config["rows"]))

    # Its default and its estimate

    def choose_default(self) -> Config:
        return self.fastest(
            rows=(4, 6, 8, 12),
            vectors=(1, 2, 3, 4),
            unroll=(2,),
            block_rows=(32, 128, 512),
            block_keys=(96,),
            copy=(self._is_strided,),
            prefetch=(True,),
            split_keys=self.default_splits,
            balanced=(True,) if self.workload.causal else (False, True),  # later rows take longer
        )

    @property
    def _is_strided(self) -> bool:
        return self.workload.key_layout != "bhld"

    def work(self, config: Config) -> cost.Work:
        workload, kernel, size = self.workload, self._kernel(config), self._keys(config)
        block_rows, head_dim = self._block_rows(config), workload.head_dim
        blocks, splits = self.blocks(config, block_rows), int(config["split_keys"])
        panels = self.matrices * cdiv(self.rows, kernel.width)
        keys, copied = self.keys_a_row, self.keys_a_row
        if workload.causal:  # rows that go together also take the keys along their diagonal
            keys += min(kernel.width, self.rows) / workload.group / 2
            copied += min(block_rows, self.rows) / workload.group / 2
        step = kernel.cycles(kernel.rows, 0.5) / kernel.rows
        a_key = 2 * head_dim * step + kernel.vectors * (_SOFTMAX_CYCLES + 2 * head_dim / size)
        ends = 2 * self.width * kernel.vectors * _TRANSPOSING_CYCLES * splits
        key_bytes = 2 * head_dim * ITEM_BYTES[workload.dtype]
        traffic = blocks / splits * copied * key_bytes
        copying = traffic / 16 if config["copy"] else 0.0
        if self._is_strided and not config["copy"]:
            a_key *= 1.1
        return cost.Work(
            blocks=blocks,
            cycles=panels * (keys * a_key + ends) + copying + self.joining_cycles(config),
            padded_flops=4 * panels * kernel.width * keys * head_dim,
            traffic_bytes=traffic + self.matrices * self.rows * key_bytes,
            inner_bytes=4 * (kernel.width * (size + head_dim) + size * head_dim),
            block_bytes=8 * self.width * (block_rows + size),
            bytes_in_flight=size * key_bytes * int(config["prefetch"]),
            prefetches=bool(config["prefetch"]),
        )
