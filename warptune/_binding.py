"""Runs, once, the launches that only pack or transform bound inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from warptune.internal.plan import Launch, Plan, Size, SizeArgument, evaluate
from warptune.internal.route import Launcher, make_route
from warptune.internal.tensors import Layout, Memory


@dataclass(frozen=True)
class BoundPlan:
    plan: Plan  # less the launches that have been made
    ready: Mapping[str, Memory]


def bind_plans(
    launcher: Launcher,
    device: int,
    plans: Sequence[BoundPlan],
    inputs: Mapping[str, Memory],
    sizes: Mapping[str, int],
) -> list[BoundPlan]:
    """The plans that `sizes` leaves open. Those that prepare alike share the result."""
    made: dict[str, dict[str, Memory]] = {}
    bound = []
    for each in (each for each in plans if may_hold(each.plan.when, sizes)):
        ready, left = {**each.ready, **inputs}, []
        for launch in each.plan.launches:
            if launch.prepares is None or not _can_run(launch, ready, sizes):
                left.append(launch)
                continue
            if launch.prepares not in made:
                made[launch.prepares] = _prepare(launcher, device, each.plan, launch, ready, sizes)
            ready |= made[launch.prepares]
        used = {argument.name for launch in left for argument in launch.arguments}
        workspace = tuple(buffer for buffer in each.plan.workspace if buffer.name in used)
        plan = each.plan.model_copy(update={"launches": tuple(left), "workspace": workspace})
        bound.append(BoundPlan(plan, {name: ready[name] for name in ready if name in used}))
    return bound


def may_hold(condition: Size, sizes: Mapping[str, int]) -> bool:
    """False only if the dimensions known so far rule it out."""
    if isinstance(condition, tuple) and condition[0] == "and":
        return may_hold(condition[1], sizes) and may_hold(condition[2], sizes)
    try:
        return bool(evaluate(condition, sizes))
    except KeyError:
        return True


def _can_run(launch: Launch, ready: Mapping[str, Memory], sizes: Mapping[str, int]) -> bool:
    dimensions = (each.name for each in launch.arguments if isinstance(each, SizeArgument))
    inputs = (each.name for each in launch.buffers if not each.written)
    return all(name in sizes for name in dimensions) and all(name in ready for name in inputs)


def _prepare(
    launcher: Launcher,
    device: int,
    plan: Plan,
    launch: Launch,
    ready: Mapping[str, Memory],
    sizes: Mapping[str, int],
) -> dict[str, Memory]:
    results = {
        buffer.name: launcher.allocate(Layout((evaluate(buffer.bytes, sizes),), "uint8", device))
        for buffer in plan.workspace
        if buffer.name not in ready and any(buffer.name == each.name for each in launch.arguments)
    }
    alone = Plan(module=plan.module, launches=(launch,))
    launcher.settle(make_route(launcher, device, alone, sizes, (), {**ready, **results}))
    return results
