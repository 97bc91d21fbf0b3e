"""The text of `explain`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from warptune.torch._choosing import Decision
from warptune.torch._compiled import CompiledGraph
from warptune.torch._running import Runner


def explanation(runner: Runner) -> str:
    graphs = sorted((each for each in runner.backend.graphs if each.calls), key=_cost, reverse=True)
    lines = [line for graph in graphs for line in _graph_lines(graph)]
    bindings = [each for graph in runner.backend.graphs for each in graph.bindings]
    packed = sum(each.bytes for each in {layer for each in bindings for layer in each.layers})
    if packed:
        originals = {key: size for each in bindings for key, size in each.packed_bytes.items()}
        share = packed / sum(originals.values())
        lines.append(f"Packed weights: {packed / 1e6:.1f} MB ({share:.2f}x their parameters).")
    if cost := cost_of_watching(runner):
        lines.append(cost)
    if runner.backend.quantizer and not runner.why_off:
        lines += runner.backend.quantizer.lines()
    if runner.times_us:
        before, after = (each / 1000 for each in runner.times_us)
        times = f"{before:.3f} ms before, {after:.3f} ms after ({before / after:.2f}x)"
        lines.append(f"The example: {times}.")
    if runner.unprepared:
        counts = ", ".join(f"{count} of {name}" for name, count in runner.unprepared.most_common())
        lines.append(
            f"Calls that were not prepared, and ran in eager mode: {counts}. "
            "Pass such a call to warptune.torch.prepare, or in more_examples."
        )
    if runner.why_off:
        lines.append(f"Using the original model: {runner.why_off}.")
    elif runner.model.training:
        lines.append("Using the original model until it is put in eval() mode.")
    return "\n".join(lines)


def cost_of_watching(runner: Runner) -> str | None:
    """A line about the weights that each call reads to see whether they have changed, if any."""
    bindings = (each for graph in runner.backend.graphs for each in graph.bindings)
    versions = {version for each in bindings for version in each.versions}
    if not (size := sum(each.bytes_read_per_call for each in versions)):
        return None
    return (
        f"Each call reads {size / 1e6:.1f} MB of weights to see whether they have changed. "
        "To spare that, see warptune.torch.assume_no_raw_writes."
    )


def _graph_lines(graph: CompiledGraph) -> list[str]:
    heading = f"{graph.name}, {graph.calls} call{'s' * (graph.calls > 1)}"
    if graph.failure:
        return [f"{heading}: PyTorch runs all of it, after {graph.failure}"]
    groups: dict[tuple[str, str], list[Decision]] = defaultdict(list)
    for each in graph.decisions:
        groups[each.operation, each.reason].append(each)
    ours = sum(each.kernel is not None for each in graph.decisions)
    largest_first = sorted(groups.values(), key=lambda x: sum(map(_time_us, x)), reverse=True)
    summary = f"{heading}: warptune runs {ours} of {len(graph.decisions)} operations"
    return [summary, *map(_line, largest_first)] if groups else []


def _line(alike: Sequence[Decision]) -> str:
    first, count = alike[0], len(alike)
    times = {"warptune": first.ours_us, "PyTorch": first.pytorch_us}
    timed = ", ".join(f"{who} {us:.1f} us" for who, us in times.items() if us is not None)
    names = first.name
    if count > 1:
        patterns = dict.fromkeys(re.sub(r"(?<![^._])\d+(?!\w)", "*", each.name) for each in alike)
        names = f"{count} x {', '.join(patterns)}"
    who = "warptune" if first.kernel else "PyTorch "
    return f"  {who}  {names}: {first.operation}; {first.reason} ({timed or 'not timed'})"


def _cost(graph: CompiledGraph) -> float:
    return graph.calls * sum(map(_time_us, graph.decisions))


def _time_us(decision: Decision) -> float:
    return (decision.ours_us if decision.kernel else decision.pytorch_us) or 0.0
