"""A model as a list of linear layers, whichever way they were found."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Config = Mapping[str, Any]


def stated(config: Config, *names: str) -> Any:
    """The first of these fields that the config, or its language model's, has."""
    inner = config.get("text_config")
    places = (config, inner) if isinstance(inner, dict) else (config,)
    return next((place[name] for place in places for name in names if place.get(name)), None)


@dataclass(frozen=True)
class Layer:
    """A linear layer, or several that have been joined."""

    name: str  # such as model.layers.0.mlp.down_proj
    n: int
    k: int
    bias: bool = False
    kind: Literal["linear", "router", "head"] = "linear"
    layout: Literal["nt", "nn"] = "nt"
    quant: Mapping[str, Any] | None = None
    why_not: str | None = None  # why it has no workload
    epilogue: Mapping[str, Any] = field(default_factory=dict)  # more fields of its workload

    @property
    def parent(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]


class Fusion(NamedTuple):
    """The layers that one kernel computes, and the fields of its epilogue."""

    names: tuple[str, ...]
    epilogue: dict[str, Any]


@dataclass
class Architecture:
    """Of a mixture's experts, `layers` has as many as one token goes through."""

    layers: list[Layer] = field(default_factory=list)
    heads: int | None = None
    head_size: int | None = None
    attentions: list[dict[str, Any] | None] = field(default_factory=list)  # each one's fields
    unread: list[tuple[str, str]] = field(default_factory=list)  # each part's name, and why
    fusions: list[Fusion] = field(default_factory=list)  # if the model was traced


# What the families call their projections.
QUERIES = ("q_proj", "query", "q", "q_lin", "wq", "query_proj")
KEYS_AND_VALUES = (
    "k_proj", "v_proj", "key", "value", "k", "v", "k_lin", "v_lin", "wk", "wv",
    "key_proj", "value_proj",
)  # fmt: skip
GATES_AND_UPS = ("gate_proj", "up_proj", "wi_0", "wi_1", "w1", "w3")
