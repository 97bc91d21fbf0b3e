"""Resolves a launch plan for one set of sizes, so that a call only has to fill in addresses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol

from warptune.internal.integers import round_up
from warptune.internal.plan import (
    Argument,
    KeyArgument,
    Launch,
    Plan,
    SizeArgument,
    evaluate,
)
from warptune.internal.tensors import Layout, Memory

WORKSPACE_ALIGN = 256

Picker = Callable[[Sequence[int]], tuple[int, ...]]
"""Takes a launch's arguments out of a call's words."""

Step = Callable[[Sequence[int], int], None]
"""Makes one launch, given a call's words and its stream."""


@dataclass(frozen=True)
class Route:
    """A call's words are its tensors' addresses, then `fixed`, then the workspace's buffers."""

    device: int
    steps: tuple[Step, ...]
    fixed: tuple[int, ...]
    offsets: tuple[int, ...]
    workspace_bytes: int

    def run(self, pointers: list[int], workspace: int, stream: int) -> None:
        words = [*pointers, *self.fixed]
        if self.offsets:
            start = workspace + -workspace % WORKSPACE_ALIGN
            words += [start + offset for offset in self.offsets]
        for step in self.steps:
            step(words, stream)


class Launcher(Protocol):
    """Runs a bundle's code on one kind of device."""

    def device_for(self, layouts: Mapping[str, Layout]) -> int:
        """Where these tensors are to be worked on. Raises if that is impossible."""

    def step(
        self, device: int, module: str, launch: Launch, sizes: Mapping[str, int], pick: Picker
    ) -> Step: ...

    def allocate(self, layout: Layout) -> Memory: ...

    def keep(self, tensor: Memory, device: int) -> Memory:
        """A copy, on `device`, of an input to be bound."""

    def settle(self, route: Route, workspace: int = 0) -> None:
        """Run a route that has no tensors of a caller, and wait for it."""

    def caller(self, route: Route, layouts: Sequence[Layout], like: object) -> Caller:
        """For calls with such tensors, the result last, of which `like` is one."""


Caller = Callable[[list[int], int | None, int | None], Any]
"""Takes the tensors' addresses, and the stream and the workspace if the user gave them."""


def workspace_layout(
    plan: Plan, sizes: Mapping[str, int], ready: Mapping[str, Memory]
) -> tuple[dict[str, int], int]:
    """Each buffer's offset, and the total with room to align the start."""
    offsets, end = {}, 0
    for buffer in plan.workspace:
        if buffer.name not in ready:
            offsets[buffer.name] = end
            end += round_up(evaluate(buffer.bytes, sizes), WORKSPACE_ALIGN)
    return offsets, end and end + WORKSPACE_ALIGN


def make_route(
    launcher: Launcher,
    device: int,
    plan: Plan,
    sizes: Mapping[str, int],
    passed: Sequence[str],
    ready: Mapping[str, Memory],
) -> Route:
    """`passed` names the tensors that each call brings, and `ready` holds those that stay."""
    offsets, total = workspace_layout(plan, sizes, ready)
    numbers = [0, *sizes.values()]
    words: list[str | int] = [*passed, *ready, *numbers, *offsets]

    def word(argument: Argument) -> str | int:
        """A buffer's name, or a number."""
        match argument:
            case SizeArgument():
                return sizes[argument.name]
            case KeyArgument():
                return 0  # the step draws it
        return argument.name

    def step(launch: Launch) -> Step:
        slots = [words.index(word(each)) for each in launch.arguments]
        return launcher.step(device, plan.module, launch, sizes, _picker(slots))

    fixed = (*(memory.pointer for memory in ready.values()), *numbers)
    return Route(device, tuple(map(step, plan.launches)), fixed, tuple(offsets.values()), total)


def _picker(slots: Sequence[int]) -> Picker:
    if len(slots) > 1:
        return itemgetter(*slots)
    return lambda words: tuple(words[slot] for slot in slots)
