"""Attention: `softmax(scale * q @ k.T + mask) @ v`, where several heads may share their keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from warptune.errors import InputError
from warptune.operators.fields import Dimension, Factor, Model, Size, ends, one_of
from warptune.operators.fused import chunks
from warptune.operators.signature import TensorSpec
from warptune.operators.workload import Exact, InputKind, RangeRule, Tensors, Workload

Layout = Literal["bhld", "blhd", "packed"]
KvLayout = Literal["bhld", "blhd"]
Mask = Literal["none", "bool", "additive"]
MaskAxes = Literal["bqk", "bk", "qk", "k", "bhqk", "bhk", "hqk", "hk"]

MAX_HEAD_DIM = 256

_SCORE_RMS = 2.5  # of real inputs, so that even a long row has a few keys that matter
_LARGE_SCORE = 400  # far past where float32's exp overflows
_MEAN_SQUARE = 2.5  # of the small integers
_LOWEST = {"float32": -3.4028234e38, "float16": -65504.0, "bfloat16": -3.3895313e38}

T = TypeVar("T")
Array = NDArray[Any]


class TunedAt(Model):
    """The usual sizes within ranges that are too wide to be tuned at their ends."""

    batch: Size | None = None
    q_length: Size | None = None
    kv_length: Size | None = None


class Attention(Workload):
    op: Literal["attention"] = "attention"
    batch: Dimension = 1
    heads: Size
    kv_heads: Size | None = None
    q_length: Dimension
    kv_length: Dimension | None = None
    """Required, except in the `packed` layout, where it is `q_length`."""
    head_dim: Size
    scale: Factor | None = None
    lengths: bool = False
    causal: bool = False
    window: Size | None = None
    mask: Annotated[Mask, one_of(*get_args(Mask))] = "none"
    mask_axes: Annotated[MaskAxes, one_of(*get_args(MaskAxes))] = "bqk"
    """Which of batch, heads, queries and keys the mask has. Its other axes have the size 1."""
    layout: Annotated[Layout, one_of(*get_args(Layout))] = "bhld"
    """The order of batch, heads, length and head_dim. `packed` is q, k and v in one `blhd`."""
    kv_layout: Annotated[KvLayout, one_of(*get_args(KvLayout))] | None = None
    """That of k and v, where it is not `layout`."""
    tuned_at: TunedAt | None = None

    constraints: ClassVar[tuple[str, ...]] = (*Workload.constraints, "tuned_at")
    major_fields: ClassVar[tuple[str, ...]] = ("head_dim", "causal")

    @property
    def key_heads(self) -> int:
        """`kv_heads`, which is `heads` unless it is stated."""
        return self.kv_heads or self.heads

    @property
    def group(self) -> int:
        """How many heads share one kv head."""
        return self.heads // self.key_heads

    @property
    def score_scale(self) -> float:
        return self.scale or self.head_dim**-0.5

    @property
    def key_layout(self) -> str:
        """That of k and v."""
        return self.kv_layout or self.layout

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The batch, the queries and the keys: as in `tuned_at`, or else at their largest."""
        return self._most("batch"), self._most("q_length"), self._most(self._key_dimension)

    @property
    def most_rows(self) -> int:
        """The most queries that can share one head's keys, in any call."""
        return ends(self.q_length)[1] * self.group

    @property
    def usual_sizes(self) -> Mapping[str, int]:
        return {name: self._most(name) for name in self.dynamic} if self.tuned_at else {}

    @property
    def most_keys_seen(self) -> int:
        """By all of one head's queries together."""
        _, queries, keys = self.sizes
        return min(keys, self.window + queries - 1) if self.window else keys

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        if self.layout == "packed":
            specs = [self._spec("qkv", self.heads + 2 * self.key_heads, "q_length", "blhd")]
        else:
            layout = self.key_layout
            specs = [self.output._replace(name="q")]
            specs += [self._spec(name, self.key_heads, "kv_length", layout) for name in "kv"]
        if self.lengths:
            specs.append(TensorSpec("lengths", "int32", self._axes("batch")))
        if self.mask != "none":
            sizes = self._axes("batch", "heads", "q_length", self._key_dimension)
            pairs = zip("bhqk", sizes, strict=True)
            shape = tuple(size if axis in self.mask_axes else 1 for axis, size in pairs)
            specs.append(TensorSpec("mask", "bool" if self.mask == "bool" else self.dtype, shape))
        return tuple(specs)

    @property
    def output(self) -> TensorSpec:
        return self._spec("out", self.heads, "q_length", self.layout)

    @property
    def flops(self) -> int:
        """Of both products, for the keys that causality and the window leave."""
        batch, queries, keys = self.sizes
        pairs = queries * keys
        if self.causal:
            reach = self.window or keys
            pairs = _causal_pairs(keys, reach) - _causal_pairs(max(keys - queries, 0), reach)
        return 4 * batch * self.heads * self.head_dim * pairs

    @property
    def bytes_moved(self) -> int:
        """Less the keys and values that lie before every query's window."""
        keys = self.sizes[2]
        cache = sum(self._bytes(spec) for spec in self.inputs if spec.name in ("k", "v"))
        return super().bytes_moved - cache // keys * (keys - self.most_keys_seen)

    @property
    def range_rules(self) -> Mapping[str, RangeRule]:
        # A schedule depends far more on the queries than on the keys, which a loop walks through.
        queries = RangeRule(4, one_is_alone=True)
        return {"batch": RangeRule(4), "q_length": queries, "kv_length": RangeRule(1024)}

    @property
    def independent_dimensions(self) -> tuple[str, ...]:
        return ("batch",)

    def describe(self) -> str:
        heads = f"{self.heads}/{self.key_heads}" if self.group > 1 else self.heads
        sizes = self.batch, heads, self.q_length, getattr(self, self._key_dimension), self.head_dim
        layout = f"{self.layout}/{self.kv_layout}" if self.kv_layout else self.layout
        present = {
            f"scale={self.score_scale:g}": self.scale is not None,
            "lengths": self.lengths,
            "causal": self.causal,
            f"window={self.window}": self.window is not None,
            f"{self.mask} mask {self.mask_axes}": self.mask != "none",
        }
        outline = f"attention {'x'.join(map(str, sizes))} {layout} {self.dtype}"
        return " +".join([outline, *(name for name, holds in present.items() if holds)])

    def by_head(self, tensors: Tensors) -> tuple[Array, Array, Array]:
        """Views of q, k and v, each as [batch, heads, length, head_dim]."""
        if self.layout == "packed":
            starts = [self.heads, self.heads + self.key_heads]
            q, k, v = np.split(tensors["qkv"].swapaxes(1, 2), starts, axis=1)
            return q, k, v
        k, v = (_as_bhld(tensors[name], self.key_layout) for name in "kv")
        return _as_bhld(tensors["q"], self.layout), k, v

    def seen(self, queries: NDArray[np.intp], length: int) -> tuple[Array, Array]:
        """The first key that each of these queries sees, and the one after its last."""
        end = np.full_like(queries, length)
        if self.causal:
            end = np.maximum(queries + 1 + length - self.sizes[1], 0)
        return (np.maximum(end - self.window, 0) if self.window else 0 * end), end

    def reference(self, tensors: Tensors) -> Exact:
        q, k, v = self.by_head(tensors)
        result = np.zeros(self.output.shape_at({}))
        out, (batch, queries, keys) = _as_bhld(result, self.layout), self.sizes
        mask = np.broadcast_to(tensors.get("mask", True), (batch, self.heads, queries, keys))
        for item, kv_head in np.ndindex(batch, self.key_heads):
            length = self._length(tensors, item)
            own_k, own_v = (x[item, kv_head, :length].astype(np.float64) for x in (k, v))
            heads = slice(kv_head * self.group, (kv_head + 1) * self.group)
            for rows in chunks(queries, self.group * keys):
                first, end = self.seen(np.arange(rows.start, rows.stop), length)
                near, key = slice(first[0], end[-1]), np.arange(first[0], end[-1])
                scores = q[item, heads, rows].astype(np.float64) @ own_k[near].T * self.score_scale
                scores = self._masked(scores, mask[item, heads, rows, near])
                scores[:, (key < first[:, None]) | (key >= end[:, None])] = -np.inf
                out[item, heads, rows] = _softmax(scores) @ own_v[near]
        return result

    def draw(
        self, spec: TensorSpec, kind: InputKind, count: int, rng: np.random.Generator
    ) -> NDArray[Any]:
        if spec.name == "lengths":
            return np.full(count, self.sizes[2])
        if spec.dtype == "bool":
            return rng.random(count, np.float32) < 0.9
        if kind == "integer":
            return super().draw(spec, kind, count, rng)
        # Uniform, since a query that sees one key gives it back, and a long tail would round badly.
        values = (rng.random(count, np.float32) - 0.5) * math.sqrt(12)
        if spec.name in ("v", "mask"):
            return values
        return values * math.sqrt(_SCORE_RMS / abs(self.score_scale) / math.sqrt(self.head_dim))

    def add_hard_cases(self, tensors: Tensors, rng: np.random.Generator) -> None:
        """Large scores, queries that see nothing, and NaN beyond `lengths`."""
        (batch, _, keys), (_, k, v) = self.sizes, self.by_head(tensors)
        if self.lengths:
            tensors["lengths"][:] = rng.integers((keys + 1) // 2, max(keys, 2), batch)
            tensors["lengths"][1:4] = (0, min(keys, 3), keys)[: batch - 1]
        if self.mask != "none":
            self._hide_some(tensors["mask"], rng)
        for item in range(batch):
            self._aim_at_edges(tensors, item, rng)
            length = self._length(tensors, item)
            k[item, :, length:] = v[item, :, length:] = np.nan
            if self.mask == "additive" and "b" in self.mask_axes:
                tensors["mask"][item, ..., length:] = np.nan

    def _aim_at_edges(self, tensors: Tensors, item: int, rng: np.random.Generator) -> None:
        """Makes each query a large multiple of one key, mostly at an edge of what it sees.

        That key then decides the result, so a kernel that is off by one key is far off.
        """
        (q, k, _), (_, queries, keys) = self.by_head(tensors), self.sizes
        first, end = self.seen(np.arange(queries), self._length(tensors, item))
        shape = self.heads, queries
        edges = [end - 1, first, end, first - 1, rng.integers(keys, size=shape)]
        turns = (np.arange(self.heads)[:, None] + np.arange(queries)) % len(edges)
        aims = np.clip(np.choose(turns, edges), 0, keys - 1)
        factor = _LARGE_SCORE / (_MEAN_SQUARE * self.head_dim * abs(self.score_scale))
        factor = math.copysign(2.0 ** min(round(math.log2(factor)), 14), self.score_scale)
        for head in range(self.heads):
            q[item, head] = k[item, head // self.group, aims[head]].astype(np.float32) * factor

    def _hide_some(self, mask: Array, rng: np.random.Generator) -> None:
        """A long run of keys from all queries, and all keys from some queries."""
        rows, keys = mask.reshape(-1, mask.shape[-1]), mask.shape[-1]
        hidden = False if self.mask == "bool" else -np.inf
        start = rng.integers(keys // 2 + 1)
        rows[:, start : start + keys // 2] = hidden
        rows[1::7] = hidden
        if self.mask == "additive":  # models hide keys with the lowest number too
            rows[2::7] = rows[3::7, ::2] = _LOWEST[self.dtype]

    def _masked(self, scores: Exact, mask: Array) -> Exact:
        if self.mask == "additive":
            scores += mask.astype(np.float64)
        elif self.mask == "bool":
            scores[~mask] = -np.inf
        return scores

    def _length(self, tensors: Tensors, item: int) -> int:
        keys = self.sizes[2]
        return min(max(int(tensors["lengths"][item]), 0), keys) if self.lengths else keys

    @property
    def _key_dimension(self) -> str:
        return "q_length" if self.layout == "packed" else "kv_length"

    def _most(self, name: str) -> int:
        return getattr(self.tuned_at, name, None) or super()._most(name)

    def _spec(self, name: str, heads: int, length: str, layout: str) -> TensorSpec:
        batch, positions = self._axes("batch", length)
        return TensorSpec(
            name, self.dtype, ordered((batch, heads, positions, self.head_dim), layout)
        )

    def _check(self) -> None:
        if self.heads % self.key_heads:
            raise InputError("kv_heads", f"must divide heads, which is {self.heads}")
        if self.head_dim > MAX_HEAD_DIM:
            raise InputError("head_dim", f"must be at most {MAX_HEAD_DIM}, not {self.head_dim}")
        if self.window and not self.causal:
            raise InputError("window", "needs causal")
        if self.mask == "none" and self.mask_axes != "bqk":
            raise InputError("mask_axes", "needs a mask")
        self._check_layout()
        self._settle_tuned_at()
        self._normalise(kv_heads=self.key_heads)
        if np.float32(self.score_scale) == np.float32(self.head_dim**-0.5):
            self._normalise(scale=None)

    def _settle_tuned_at(self) -> None:
        """Each size moves into its range. That of a fixed dimension says nothing."""
        stated = self.tuned_at.model_dump(exclude_none=True) if self.tuned_at else {}
        spans = {name: span for name, span in self.dynamic.items() if name in stated}
        sizes = {name: min(max(stated[name], span.min), span.max) for name, span in spans.items()}
        self._normalise(tuned_at=TunedAt(**sizes) if sizes else None)

    def _check_layout(self) -> None:
        if self.layout == "packed":
            if self.kv_length not in (None, self.q_length):
                raise InputError("kv_length", "is q_length in the packed layout: leave it out")
            if self.kv_layout:
                raise InputError("kv_layout", "has no meaning in the packed layout")
            self._normalise(kv_length=None)
        elif self.kv_length is None:
            raise InputError("kv_length", "is required")
        if self.kv_layout == self.layout:
            self._normalise(kv_layout=None)


def ordered(axes: Sequence[T], layout: str) -> tuple[T, ...]:
    """Batch, heads, length and head_dim, in a layout's order. It also undoes itself."""
    batch, heads, length, head_dim = axes
    return tuple(axes) if layout == "bhld" else (batch, length, heads, head_dim)


def _as_bhld(array: Array, layout: str) -> Array:
    return array.transpose(ordered(range(4), layout))


def _causal_pairs(queries: int, window: int) -> int:
    """How many keys the first `queries` positions see, together."""
    growing = min(queries, window)
    return growing * (growing + 1) // 2 + (queries - growing) * window


def _softmax(scores: Exact) -> Exact:
    """Along the last axis, in place. A row that is all minus infinity gives zeros."""
    scores -= scores.max(axis=-1, keepdims=True, initial=np.finfo(np.float64).min)
    np.exp(scores, out=scores)
    scores /= np.maximum(scores.sum(axis=-1, keepdims=True), 1)
    return scores
