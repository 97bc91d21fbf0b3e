"""Which templates apply to a workload."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any

from warptune.operators.registry import load_entry_points, operators
from warptune.workloads import Workload
from warptune_compiler.parts.template import Template
from warptune_compiler.space import Schedule, ScheduleError, Space
from warptune_compiler.targets import CpuTarget, Target
from warptune_compiler.templates.cpu import catalogue as cpu
from warptune_compiler.templates.cuda import catalogue as cuda

_Kinds = tuple[type[Template[Any, Any]], ...]


@cache
def _catalogue(is_cpu: bool) -> _Kinds:
    """Ours, then those of installed packages."""
    if is_cpu:
        return (*cpu.TEMPLATES, *load_entry_points("warptune.cpu_templates").values())
    return (*cuda.TEMPLATES, *load_entry_points("warptune.cuda_templates").values())


def served_operators(target: Target) -> list[str]:
    """The operators that have a template, in this installation, for that kind of target."""
    kinds = _catalogue(isinstance(target, CpuTarget))
    served = tuple(each for kind in kinds for each in kind.operators)
    return [op for op, workload_type in operators().items() if issubclass(workload_type, served)]


@lru_cache(maxsize=256)
def templates(workload: Workload, target: Target) -> tuple[Template[Any, Any], ...]:
    """The one that holds the default comes first."""
    found = [
        kind(workload, target)
        for kind in _catalogue(isinstance(target, CpuTarget))
        if isinstance(workload, kind.operators)
        and (kind.takes_8_bits or not workload.has_8_bit_operand)
        and kind.applies(workload, target)
    ]
    if not found:
        raise ScheduleError(f"no template computes {workload.describe()} on this target")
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
