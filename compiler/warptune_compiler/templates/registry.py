"""Which templates apply to a workload, and what their schedules imply."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from warptune.workloads import Workload
from warptune_compiler.space import Schedule, ScheduleError, Space
from warptune_compiler.targets import CpuTarget, Target
from warptune_compiler.templates.cpu import catalogue as cpu
from warptune_compiler.templates.cuda import catalogue as cuda
from warptune_compiler.templates.template import Template

_BY_NAME = {kind.name: kind for kind in (*cpu.TEMPLATES, *cuda.TEMPLATES)}


@lru_cache(maxsize=256)
def templates(workload: Workload, target: Target) -> tuple[Template[Any, Any], ...]:
    """The one that holds the default comes first."""
    kinds = cpu.TEMPLATES if isinstance(target, CpuTarget) else cuda.TEMPLATES
    found = [kind(workload, target) for kind in kinds if kind.applies(workload, target)]
    return tuple(sorted(found, key=lambda template: not template.preferred()))


def search_space(workload: Workload, target: Target) -> Space:
    return Space(templates(workload, target))


def template_of(workload: Workload, target: Target, name: str) -> Template[Any, Any]:
    family = search_space(workload, target).family(name)
    assert isinstance(family, Template)
    return family


def is_exact(workload: Workload, target: Target, schedule: Schedule) -> bool:
    """Whether small-integer inputs must give the rounded reference exactly."""
    return template_of(workload, target, schedule.template).exact


def algorithm(schedule: Schedule) -> str | None:
    return _kind(schedule).algorithm


def uses_tf32(workload: Workload, schedule: Schedule) -> bool:
    return workload.dtype == "float32" and _kind(schedule).tensor_cores


def _kind(schedule: Schedule) -> type[Template[Any, Any]]:
    if schedule.template not in _BY_NAME:
        raise ScheduleError(f"template: there is none called {schedule.template!r}")
    return _BY_NAME[schedule.template]
