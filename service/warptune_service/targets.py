"""Which device a request's target stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Protocol

from warptune.errors import InputError
from warptune_workers.devices import EMULATORS, answering_keys


class Offered(Protocol):
    @property
    def key(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def emulated(self) -> bool: ...


def spelled(target: str | None) -> str | None:
    return None if target is None else target.strip().lower()


def choose(target: str | None, devices: Sequence[Offered]) -> str | None:
    """The key of the one device that matches, if there is one. Raises if there are several."""
    real = [each for each in devices if not each.emulated]
    if target is None:
        target = "cuda" if any(each.kind == "cuda" for each in real) else "cpu"
    named = (
        [each.key for each in real if each.kind == target]
        or [each.key for each in devices if each.key == target]
        or [each.key for each in devices if target in answering_keys(each.key)]
    )
    if len(set(named)) > 1:
        raise InputError(
            "target", f"{target} could be any of {', '.join(dict.fromkeys(named))}: name one"
        )
    return named[0] if named else None


def could_come(target: str | None) -> bool:
    """Whether some worker that attaches later could offer it."""
    if target is None or target in EMULATORS:
        return True
    return re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", target) is not None


def none_matches(target: str | None, devices: Sequence[Offered]) -> str:
    problem = f"there is no device {target!r}"
    if target in (None, "cpu", "cuda"):
        problem = (
            f"there is no {'GPU' if target == 'cuda' else 'CPU worker' if target else 'worker'}"
        )
    names = (f"cpu ({each.key})" if each.kind == "cpu" else each.key for each in devices)
    return f"{problem}; on offer: {', '.join(dict.fromkeys(names)) or 'nothing yet'}"
