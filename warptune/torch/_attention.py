"""A graph's `scaled_dot_product_attention`, as a call of our attention operator."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import getitem
from typing import Any

import torch
from torch.fx import Node

from warptune.errors import InputError
from warptune.fusion.aten import all_arguments
from warptune.fusion.graph import Unsupported
from warptune.operators.attention import Attention, ordered
from warptune.torch import _attention_operands as operands
from warptune.torch._layers import Layer, hint, value_of
from warptune.workloads import Range, parse_workload

aten = torch.ops.aten

_GPU_FLASH = aten._scaled_dot_product_flash_attention.default
_KERNELS = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    _GPU_FLASH,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_RANGES = {"batch": 2**12, "q_length": 2**20, "kv_length": 2**20}
_USUAL_QUERIES = 128, 512  # the least and the most that a varying length is tuned at
_USUAL_CACHE = 1024, 4096
_MOST_USUAL_BATCH = 8


@dataclass(eq=False)
class AttentionLayer:
    node: Node
    result: Node
    q: Node  # like k and v, it is [batch, heads, length, head_dim]
    k: Node
    v: Node
    mask: Node | None
    causal: bool
    scale: float | None
    repeats_keys: bool  # the graph copies k and v for each head that shares them
    length_of: Node | None = None  # only as many keys exist as this node has positions
    packed: tuple[Node, ...] = ()  # whose rows, side by side, are q, k and v
    why_ours = None  # nothing but its time speaks for our kernel

    @property
    def input(self) -> torch.Tensor:
        return value_of(self.q)

    @property
    def results(self) -> tuple[Node, ...]:
        return (self.result,)

    @cached_property
    def workload(self) -> Attention:
        """Sizes that vary get ranges that no call will leave. Raises `Unsupported`."""
        sizes = {name: hint(size) for name, size in self._sizes.items()}
        varying = {name for name, size in self._sizes.items() if not isinstance(size, int)}
        varying |= {"batch"} if varying else set()  # Dynamo takes a batch of one for fixed
        ranges = {name: Range(min=1, max=_RANGES[name]) for name in varying}
        try:
            workload = parse_workload(
                {**self._fields, **sizes, **ranges, "tuned_at": _usual(sizes)}
            )
        except InputError as error:
            raise Unsupported(str(error)) from None
        assert isinstance(workload, Attention)
        return workload

    @property
    def identity(self) -> Attention:
        """The same for all layers that one kernel serves."""
        return self.workload.model_copy(update={"tuned_at": None})

    @property
    def timed(self) -> Attention:
        return self.workload.with_sizes(self.workload.usual_sizes)

    def guard_sizes(self, ranges: Mapping[str, Range]) -> None:
        """Testing a symbolic size makes a guard, so the graph takes no call beyond them."""
        for name, span in ranges.items():
            bool(self._sizes[name] <= span.max)

    def insert(
        self,
        graph: torch.fx.Graph,
        call: Callable[..., torch.Tensor],
        table: Node,
        joined: Mapping[tuple[Node, ...], Node],
    ) -> Node:
        """Adds the call to the graph. `joined` has the nodes that give several results at once."""
        workload, mask_axes = self.workload, self._mask_axes
        layouts = workload.layout, workload.key_layout, workload.key_layout

        def attend(table: Any, sources: list[Any], q: Any, length_of: Any, mask: Any) -> Any:
            batch, heads, queries, head_dim = q
            if workload.layout == "packed":
                rows = [each.reshape(batch, queries, -1, head_dim) for each in sources]
                inputs = [torch.cat(rows, dim=2) if len(rows) > 1 else rows[0]]
            else:
                pairs = zip(sources, layouts, strict=True)
                inputs = [each.permute(ordered(range(4), layout)) for each, layout in pairs]
            if length_of is not None:
                inputs.append(inputs[0].new_full([batch], length_of[2], dtype=torch.int32))
            if mask is not None:
                keys = queries if workload.layout == "packed" else sources[1].shape[2]
                inputs.append(_with_axes(mask, mask_axes, (batch, heads, queries, keys)))
            return call(table, inputs).permute(ordered(range(4), workload.layout))

        sources = [joined[self.packed]] if self.packed in joined else self.packed
        with graph.inserting_before(self.node):
            shapes = [x and graph.call_method("size", (x,)) for x in (self.q, self.length_of)]
            sources = list(sources or (self.q, self.k, self.v))
            return graph.call_function(attend, (table, sources, *shapes, self.mask))

    @property
    def _sizes(self) -> dict[str, Any]:
        batch, _, queries, _ = self.input.shape
        sizes = {"batch": batch, "q_length": queries}
        return sizes if self.packed else {**sizes, "kv_length": value_of(self.k).shape[2]}

    @property
    def _fields(self) -> dict[str, Any]:
        """Those that are no range. Taking a symbol for a number makes a guard."""
        q, k = self.input, value_of(self.k)
        fields = {
            "op": "attention",
            "heads": int(q.shape[1]),
            "kv_heads": int(k.shape[1]),
            "head_dim": int(q.shape[3]),
            "dtype": str(q.dtype),
            "scale": self.scale,
            "causal": self.causal,
            "lengths": self.length_of is not None,
        }
        if self.mask is not None:
            kind = "bool" if value_of(self.mask).dtype == torch.bool else "additive"
            fields |= {"mask": kind, "mask_axes": self._mask_axes}
        if self.packed:
            return {**fields, "layout": "packed"}
        return {**fields, "layout": _layout(q, "blhd"), "kv_layout": _layout(k, "bhld")}

    @cached_property
    def _mask_axes(self) -> str:
        """Those that the mask is not broadcast along. An axis of one counts, but for the heads."""
        if self.mask is None:
            return ""
        mask = value_of(self.mask)
        mask = mask[(None,) * (4 - mask.ndim)]
        kept = {
            axis
            for axis, size, stride, full in zip(
                "bhq", mask.shape, mask.stride(), self.input.shape, strict=False
            )
            if (operands.same(full, 1) and axis != "h")
            or not (operands.same(size, 1) or operands.same(stride, 0))
        }
        return "".join(axis for axis in "bhq" if axis in kept) + "k"


AnyLayer = Layer | AttentionLayer


def find_attention(
    layers: Sequence[Layer], others: Mapping[Node, str]
) -> tuple[list[AttentionLayer], dict[Node, str]]:
    """Those of the `others` that our operator computes; and the rest, each with why it is left."""
    found, rest = [], {}
    for node, reason in others.items():
        try:
            if node.target not in _KERNELS:
                raise Unsupported(reason)
            layer = _layer(node, layers)
            layer.workload  # noqa: B018
            found.append(layer)
        except Unsupported as why:
            rest[node] = str(why)
    return found, rest


def _layer(node: Node, layers: Sequence[Layer]) -> AttentionLayer:
    names = (each.name for each in node.target._schema.arguments)
    given = dict(zip(names, all_arguments(node), strict=True))
    q, k, v, mask = (given.get(name) for name in ("query", "key", "value", "attn_mask"))
    mask = operands.plain_mask(mask or given.get("attn_bias"))
    results = [each for each in node.users if each.users]
    if [(each.target, each.args[1:]) for each in results] != [(getitem, (0,))]:
        raise Unsupported("more than its result is used")
    if given["dropout_p"] or isinstance(given["scale"], Node):
        raise Unsupported("it has dropout, or a scale that varies")
    if value_of(q).device.type not in ("cpu", "cuda") or not operands.are_alike(q, k, v):
        raise Unsupported("its queries, keys and values are not shaped as ours are")
    if mask is not None and value_of(mask).dtype not in (torch.bool, value_of(q).dtype):
        raise Unsupported("its mask is of another type than its queries")
    own_k, own_v = operands.unrepeated(k, v)
    causal = bool(given["is_causal"])
    layer = AttentionLayer(
        node, results[0], q, own_k, own_v, mask, causal, given["scale"], own_k is not k
    )
    queries, keys = value_of(q).shape[2], value_of(k).shape[2]
    if causal and queries != keys:
        # PyTorch aligns at the top left, so no query sees a key beyond the number of queries.
        if queries > keys or node.target == _GPU_FLASH:
            raise Unsupported("it is causal, with keys and queries of different lengths")
        layer.length_of = q
    if mask is None and (cache := operands.whole_cache(own_k, own_v)):
        layer.length_of = layer.length_of or own_k
        layer.k, layer.v = cache
    if layer.length_of is None:
        layer.packed = operands.packed(q, own_k, own_v, layers)
    return layer


def _usual(sizes: Mapping[str, int]) -> dict[str, int]:
    """The example's sizes, moved to where attention's time matters and is quick to take."""

    def within(size: int, limits: tuple[int, int]) -> int:
        return min(max(1 << (size - 1).bit_length(), limits[0]), limits[1])

    keys = sizes.get("kv_length", sizes["q_length"])
    return {
        "batch": min(sizes["batch"], _MOST_USUAL_BATCH),
        "q_length": within(sizes["q_length"], _USUAL_QUERIES),
        "kv_length": within(keys, _USUAL_CACHE if sizes["q_length"] == 1 else _USUAL_QUERIES),
    }


def _layout(heads: torch.Tensor, otherwise: str) -> str:
    """The one in which a tensor already lies. With one head or one position, it lies in both."""
    if operands.same(heads.shape[1], 1) or operands.same(heads.shape[2], 1):
        return otherwise
    return "bhld" if hint(heads.stride(1)) > hint(heads.stride(2)) else "blhd"


def _with_axes(mask: torch.Tensor, axes: str, sizes: Sequence[Any]) -> torch.Tensor:
    """A mask with these axes in full, and the others of size one."""
    index = tuple(slice(None) if axis in axes else slice(1) for axis in "bhqk")
    return mask.expand(*sizes)[index]
