"""Guards on state that Dynamo does not watch by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext


def guard(holds: Callable[[], bool], description: str) -> None:
    """The graph that is being compiled will be used only while `holds` does."""

    def install(builder: Any, _: Guard) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    TracingContext.get().guards_context.dynamo_guards.add(Guard(GlobalStateSource(), install))
