"""The steps of `warptune optimize`, from a model that has been read to its new folder."""

from __future__ import annotations

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from warptune.errors import InputError, WarptuneError
from warptune.fusion.graph import Unsupported
from warptune.internal.bundle import Bundle
from warptune.quantization.quantizing import Precision
from warptune.workloads import Workload
from warptune_service.importers.onnx_model.dynamic_quantization import join_dynamic_products
from warptune_service.importers.onnx_model.graph import Graph
from warptune_service.importers.onnx_model.loading import operator
from warptune_service.optimizer.attention import WrittenAttention
from warptune_service.optimizer.choosing import Choice, Chooser
from warptune_service.optimizer.group_query import replace_group_query
from warptune_service.optimizer.layers import Layers
from warptune_service.optimizer.library import LIBRARY_FILE, LibraryBuilder
from warptune_service.optimizer.lowering import Lowering
from warptune_service.optimizer.norms import NORMS, replace_norm
from warptune_service.optimizer.replacement import Names, Replacement
from warptune_service.optimizer.rewriting import calls_in, link, rewritten
from warptune_service.optimizer.saving import save, staging
from warptune_service.optimizer.sessions import Session, Timer, difference
from warptune_service.optimizer.simplifying import simplified
from warptune_service.optimizer.source import Source

MODEL_FILE = "model.onnx"

_ONE_NODE = {"com.microsoft.GroupQueryAttention": replace_group_query} | dict.fromkeys(
    NORMS, replace_norm
)
_TOLERANCE = 1e-3
# Rounding makes small differences grow from layer to layer. Unrelated results differ by 1 or more.
_ROUNDED_TOLERANCE = 0.9
_NOISE = 1.03  # the model is taken to be slower only beyond this
_ROUND_S = 0.1
_DISTURBED = (
    "warning: something else was using the cores, so these times and the choice of layers may be "
    "wrong. Run it again when they are quiet, or pass --replace-all."
)


@dataclass(frozen=True)
class Comparison:
    """Of the two models on one example."""

    example: str
    original_us: float
    optimized_us: float
    difference: float


@dataclass
class Report:
    layers: list[tuple[str, int, Choice]] = field(default_factory=list)  # with a count of each
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def leave_all(self, reason: str) -> None:
        self.layers = [
            (name, count, replace(each, why_not=each.why_not or reason))
            for name, count, each in self.layers
        ]


class Optimizer:
    """Finds what could be replaced. `write` replaces it, given the kernels of `workloads`."""

    def __init__(self, source: Source, precision: Precision | None) -> None:
        if precision:
            join_dynamic_products(source.model)
        self._source, self._names = source, Names.of(source.model)
        self._lowering = Lowering(source.model, source.axes, self._names)
        self._graph = Graph(self._lowering.model, source.axes, at_any_size=True)
        attention = WrittenAttention(self._graph, self._names)
        layers = Layers(self._graph, self._names, attention.packed, precision)
        found, left = [*layers.replacements, *attention.replacements], layers.left
        for node in (each for each in self._graph.nodes if operator(each) in _ONE_NODE):
            try:
                found.append(_ONE_NODE[operator(node)](self._graph, node, self._names))
            except (Unsupported, InputError) as reason:
                left.append((node, str(reason)))
        self._timer = Timer()
        self._kinds: dict[Hashable, list[Replacement]] = defaultdict(list)
        for each in found:
            self._kinds[each.kind].append(each)
        self.workloads = Counter(each.call.workload for each in found if each.call.workload)
        covered = {id(node) for each in attention.replacements for node in each.replaced}
        counts = Counter((node.op_type, why) for node, why in left if id(node) not in covered)
        self.notes = [f"left {n} x {op} to ONNX Runtime: {why}" for (op, why), n in counts.items()]

    def write(
        self,
        bundles: Mapping[Workload, Bundle],
        output: Path,
        takes_slower: bool,
        say: Callable[[str], None],
    ) -> Report:
        """Nothing is written unless the new model's outputs agree with the original's."""
        report = Report(notes=list(self.notes))
        with tempfile.TemporaryDirectory(prefix="warptune-") as name, staging(output) as folder:
            builder = LibraryBuilder(bundles, Path(name))
            say("compiling, and timing each layer against ONNX Runtime's")
            chosen = self._choose(bundles, builder, Path(name), takes_slower, report)
            say("comparing the two models")
            self._write_model(chosen, builder, folder)
            report.comparisons = self._compare(folder, chosen)
            if self._timer.was_disturbed:
                report.notes.append(_DISTURBED)
            elif chosen and not takes_slower and _is_slower(report.comparisons):
                self._write_model([], builder, folder)
                report.leave_all("the whole model was slower with its replacements")
            if genai := self._source.genai:
                genai.write(folder, MODEL_FILE, {self._source.path, *self._source.data_files})
        return report

    def _choose(
        self,
        bundles: Mapping[Workload, Bundle],
        builder: LibraryBuilder,
        folder: Path,
        takes_slower: bool,
        report: Report,
    ) -> list[Replacement]:
        firsts = (alike[0] for alike in self._kinds.values())
        ready = [x for x in firsts if x.call.workload is None or x.call.workload in bundles]
        chooser, chosen = Chooser(self._graph, self._lowering, ready, builder, folder), []
        for alike in self._kinds.values():
            choice = Choice(why_not="it has no record")
            if alike[0] in ready:
                choice = chooser.choose(alike[0], self._timer, takes_slower)
            report.layers.append((alike[0].description, len(alike), choice))
            if choice.why_not is None:
                chosen += alike
        return chosen

    def _write_model(
        self, chosen: list[Replacement], builder: LibraryBuilder, folder: Path
    ) -> None:
        originals = self._lowering.originals(node for each in chosen for node in each.replaced)
        model = rewritten(self._graph.model, [*originals, *(each.nodes for each in chosen)])
        model, added = simplified(model, self._names)
        calls = calls_in(model, [*(each.call for each in chosen), *added])
        for stale in list(folder.iterdir()):
            stale.unlink()
        link(model.proto, calls, builder.build(calls, folder / LIBRARY_FILE))
        save(model, folder / MODEL_FILE, has_data_file=bool(self._source.data_files))

    def _compare(self, folder: Path, chosen: list[Replacement]) -> list[Comparison]:
        is_rounded = any(each.tolerance > _TOLERANCE for each in chosen)
        sessions = self._source.session(), Session(folder / MODEL_FILE, folder / LIBRARY_FILE)
        # All before any timing, which would run the two models' random operators unequally often.
        results = {
            label: [each.run(inputs) for each in sessions]
            for label, inputs in self._source.examples.items()
        }
        comparisons = []
        for label, inputs in self._source.examples.items():
            expected, got = results[label]
            errors = {name: difference(got[name], expected[name]) for name in expected}
            worst = max(errors, key=errors.__getitem__)
            if errors[worst] > (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE):
                raise WarptuneError(
                    f"nothing was written: on {label}, the optimized model's {worst} differs "
                    f"from the original's by {errors[worst]:.1e}"
                )
            runs = [partial(each.run, inputs) for each in sessions]
            original_us, optimized_us = self._timer.times_us(runs, _ROUND_S)
            comparisons.append(Comparison(label, original_us, optimized_us, errors[worst]))
        return comparisons


def _is_slower(comparisons: list[Comparison]) -> bool:
    return all(each.optimized_us > _NOISE * each.original_us for each in comparisons)
