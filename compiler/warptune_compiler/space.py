"""Search spaces: all that the tuner knows of a kernel."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, Protocol

Value = int | bool | str
Config = Mapping[str, Value]

ESTIMATE = "estimate_us"
"""The feature that holds a template's own guess of the time. It ranks; it is never reported."""

_SAMPLE_ATTEMPTS = 2000


class ScheduleError(ValueError):
    """A schedule that is malformed, or that its workload and target rule out."""


@dataclass(frozen=True)
class Knob:
    """One choice. Neighbouring integer values are expected to behave alike."""

    name: str
    values: tuple[Value, ...]

    @cached_property
    def is_size(self) -> bool:
        return all(type(value) is int and value > 0 for value in self.values)

    def nearest(self, wanted: object) -> Value:
        """The value on offer that is most like another workload's; else the first."""
        alike = [value for value in self.values if type(value) is type(wanted)]
        if type(wanted) is int and alike:
            return min((abs(int(value) - wanted), int(value)) for value in alike)[1]
        return next((value for value in alike if value == wanted), self.values[0])


@dataclass(frozen=True, eq=False)
class Schedule:
    """A template's name and its knob values."""

    template: str
    knobs: Config

    @cached_property
    def key(self) -> str:
        """The same text for equal schedules, whatever the order of their knobs."""
        return json.dumps(self.to_json(), sort_keys=True, separators=(",", ":"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def to_json(self) -> dict[str, Any]:
        return {"template": self.template, "knobs": dict(self.knobs)}

    @staticmethod
    def from_json(data: object) -> Schedule:
        if not isinstance(data, Mapping) or not isinstance(data.get("template"), str):
            raise ScheduleError('a schedule is an object like {"template": "...", "knobs": {...}}')
        if unknown := sorted(set(data) - {"template", "knobs"}):
            raise ScheduleError(f"{unknown[0]}: a schedule has only `template` and `knobs`")
        knobs = data.get("knobs", {})
        if not isinstance(knobs, Mapping):
            raise ScheduleError("knobs: must be an object")
        return Schedule(data["template"], dict(knobs))


class Family(Protocol):
    """The schedules of one template, for one workload and target."""

    @property
    def name(self) -> str: ...

    @property
    def knobs(self) -> Sequence[Knob]: ...

    def default(self) -> Config:
        """A valid, rule-based value for every knob."""

    def why_invalid(self, config: Config) -> str | None:
        """The constraint that these values break, if any. Cheap: the search calls it a lot."""

    def features(self, config: Config) -> Mapping[str, float]:
        """What the template knows of a valid config, under names that all workloads share."""


@dataclass(frozen=True)
class Space:
    """Every schedule of a workload on a target. The first family holds the default."""

    families: tuple[Family, ...]

    @property
    def default(self) -> Schedule:
        return Schedule(self.families[0].name, self.families[0].default())

    @property
    def defaults(self) -> list[Schedule]:
        return [Schedule(family.name, family.default()) for family in self.families]

    def family(self, name: str) -> Family:
        for family in self.families:
            if family.name == name:
                return family
        names = ", ".join(family.name for family in self.families)
        raise ScheduleError(f"template: {name!r} does not apply here; choose from {names}")

    def complete(self, schedule: Schedule) -> Schedule:
        """Give missing knobs their defaults, so that older schedules keep building, and check."""
        family = self.family(schedule.template)
        choices = {knob.name: knob.values for knob in family.knobs}
        for name, value in schedule.knobs.items():
            _check_choice(family.name, choices, name, value)
        plain = {**{name: values[0] for name, values in choices.items()}, **schedule.knobs}
        config = plain
        if len(schedule.knobs) < len(choices):  # only then, since a default is slow to work out
            config = {**family.default(), **schedule.knobs}
        if reason := family.why_invalid(config):
            # A schedule that is older than a knob may not suit the default's value for it.
            # The knob's first value is what kernels did before it existed.
            if family.why_invalid(plain):
                raise ScheduleError(f"{family.name}: {reason}")
            config = plain
        return Schedule(family.name, config)

    def sample(self, rng: Random, template: str | None = None) -> Schedule:
        """A random valid schedule; the default where valid ones are too rare to hit."""
        family = self.family(template) if template else rng.choice(self.families)
        for _ in range(_SAMPLE_ATTEMPTS):
            config = {knob.name: rng.choice(knob.values) for knob in family.knobs}
            if family.why_invalid(config) is None:
                return Schedule(family.name, config)
        return Schedule(family.name, family.default())

    def samples(self, count: int, seed: int, template: str) -> list[Schedule]:
        """Up to `count` distinct schedules of one template, starting with its default."""
        rng = Random(seed)
        found = {Schedule(template, self.family(template).default()): None}
        for _ in range(20 * count):
            if len(found) >= count:
                break
            found[self.sample(rng, template)] = None
        return list(found)[:count]


def nearest_schedule(space: Space, schedule: Schedule) -> Schedule | None:
    """Another workload's schedule, with each knob moved to the closest value on offer here."""
    try:
        knobs = space.family(schedule.template).knobs
        config = {
            k.name: k.nearest(schedule.knobs[k.name]) for k in knobs if k.name in schedule.knobs
        }
        return space.complete(Schedule(schedule.template, config))
    except ScheduleError:
        return None


def _check_choice(
    template: str, choices: Mapping[str, tuple[Value, ...]], name: str, value: object
) -> None:
    if name not in choices:
        raise ScheduleError(f"knobs.{name}: {template} has only {', '.join(choices)}")
    # True == 1 in Python, yet they are different schedules in JSON.
    if not any(type(value) is type(option) and value == option for option in choices[name]):
        options = json.dumps(choices[name])
        raise ScheduleError(f"knobs.{name}: {json.dumps(value)} is not one of {options}")
