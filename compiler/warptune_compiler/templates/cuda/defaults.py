"""Chooses a default schedule by the estimate, from a main loop's short lists."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from warptune_compiler.space import ESTIMATE, Config, ScheduleError
from warptune_compiler.templates.cuda.main_loop import Choices
from warptune_compiler.templates.template import Template

_MOST_STAGES = 8


def choose_default(template: Template[Any, Any], lists: Iterable[Choices]) -> Config:
    found = []
    for candidates in lists:
        with suppress(ScheduleError):  # such as a split of too short a k
            found.append(template.fastest(**candidates))
    if not found:
        raise ScheduleError(f"{template.name}: no schedule fits the target's limits")
    return _deepened(template, min(found, key=lambda each: template.features(each)[ESTIMATE]))


def _deepened(template: Template[Any, Any], config: Config) -> Config:
    """With as many more stages as shared memory holds, while they cost no resident block."""
    features, offered = template.features(config), template.choices()["stages"]
    most = _MOST_STAGES if config.get("persistent") else min(_MOST_STAGES, features["steps"] + 1)
    estimate = features[ESTIMATE]
    while (stages := int(config["stages"]) + 1) <= most and stages in offered:
        deeper = {**config, "stages": stages}
        if template.why_invalid(deeper) or (new := template.features(deeper)[ESTIMATE]) > estimate:
            break
        config, estimate = deeper, new
    return config
