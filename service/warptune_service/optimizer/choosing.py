"""Checks one replacement of each kind against the nodes that it replaces, and times both."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.inference import UNKNOWN, Inferred
from warptune_service.optimizer.library import LibraryBuilder
from warptune_service.optimizer.lowering import Lowering
from warptune_service.optimizer.replacement import Replacement, Tensors
from warptune_service.optimizer.rewriting import link, model_like, needed_nodes, producers_of
from warptune_service.optimizer.sessions import RuntimeFailure, Session, Timer, difference
from warptune_service.optimizer.weights import constant

_ROUND_S = 0.01
_KEEP_ELEMENTS = ("Cast", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Choice:
    """The times are geometric means over the least and the greatest sizes."""

    theirs_us: float | None = None
    ours_us: float | None = None
    why_not: str | None = None


class Chooser:
    """Each side runs as a small model in ONNX Runtime, on the same random inputs."""

    def __init__(
        self,
        graph: Graph,
        lowering: Lowering,
        replacements: Sequence[Replacement],
        builder: LibraryBuilder,
        folder: Path,
    ) -> None:
        self._graph, self._lowering, self._library = graph, lowering, folder / "trial.so"
        self._calls = [each.call for each in replacements]
        self._domain = builder.build(self._calls, self._library)

    def choose(self, replacement: Replacement, timer: Timer, takes_slower: bool) -> Choice:
        times: list[list[float]] = []
        for given in replacement.examples or [{}] * len(self._graph.ends):
            end = self._graph.ends[min(len(times), len(self._graph.ends) - 1)]
            try:
                error, calls = self._compare(replacement, end, given)
            except RuntimeFailure as failure:
                return Choice(why_not=f"it could not be run alone: {failure}")
            if error > replacement.tolerance:
                return Choice(why_not=f"its result differs from ONNX Runtime's by {error:.1e}")
            times.append(timer.times_us(calls, _ROUND_S))
        theirs_us, ours_us = map(statistics.geometric_mean, zip(*times, strict=True))
        is_taken = takes_slower or ours_us < theirs_us
        return Choice(theirs_us, ours_us, None if is_taken else "ONNX Runtime's is faster")

    def _compare(
        self, replacement: Replacement, end: Mapping[str, Inferred], given: Tensors
    ) -> tuple[float, list[Any]]:
        """The error of our results, and a run of each side.

        Our call is timed without the transposes around it, which cancel between our layers.
        """
        node, results, values = replacement.call.node, replacement.results, dict(given)
        original = self._lowering.restored_nodes(replacement.replaced)
        theirs = self._session(original, results, values, end)
        between = [name for name in node.input if name in producers_of(replacement.nodes)]
        got = self._session(replacement.nodes, results + between, values, end).run(values)
        error = difference(got, theirs.run(values))
        values |= {name: got[name] for name in between}
        ours = self._session([node], list(node.output), values, end)
        return error, [partial(theirs.run, values), partial(ours.run, values)]

    def _session(
        self,
        nodes: Sequence[Any],
        results: list[str],
        values: dict[str, Any],
        end: Mapping[str, Inferred],
    ) -> Session:
        """Those nodes as a model. Inputs that `values` lacks are drawn, and added to it."""
        made = producers_of(nodes)
        nodes = needed_nodes(made, results)
        inputs, initializers = [], []
        for name in dict.fromkeys(x for node in nodes for x in node.input if x and x not in made):
            known = end.get(name, UNKNOWN)
            if name not in values and (known.constant is not None or self._graph.is_constant(name)):
                array = constant(self._graph, name) if known.constant is None else known.constant
                initializers.append(numpy_helper.from_array(array, name))
                continue
            if name not in values:
                values[name] = _drawn(known, self._seed(name))
            inputs.append(helper.make_value_info(name, Inferred.of(values[name]).type))
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        part = helper.make_graph(nodes, "part", inputs, outputs, initializers)
        proto = model_like(self._graph.model, part)
        link(proto, self._calls, self._domain)
        return Session(proto.SerializeToString(), self._library)

    def _seed(self, name: str) -> list[int]:
        """It is the same for reshapes of one value, which joined products may read."""
        while getattr(self._graph.producers.get(name), "op_type", None) in _KEEP_ELEMENTS:
            name = self._graph.producers[name].input[0]
        return list(name.encode())


def _drawn(known: Inferred, seed: list[int]) -> Any:
    """Real numbers are random. Integers, such as a mask's, are ones."""
    if known.shape is None:
        raise RuntimeFailure("an input's shape is not known")
    dtype = helper.tensor_dtype_to_np_dtype(known.element_type)
    if dtype.kind != "f":
        return np.ones(known.shape, dtype)
    return np.random.default_rng(seed).standard_normal(known.shape, np.float32).astype(dtype)
