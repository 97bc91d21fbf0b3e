"""Lays out a bundle for the library: where each of its buffers lies, and what runs when."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from warptune.internal.bundle import Bundle
from warptune.internal.dtypes import ITEM_BYTES
from warptune.internal.export import constant_launches
from warptune.internal.integers import round_up
from warptune.internal.plan import Launch, Plan, Scratch, Size, evaluate
from warptune.internal.route import WORKSPACE_ALIGN
from warptune.operators.fields import ends
from warptune.operators.signature import Signature
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target


@dataclass(frozen=True)
class Step:
    """One launch. Its arguments are expressions in C."""

    symbol: str
    arguments: list[str]


@dataclass(frozen=True)
class BoundPlan:
    when: Size
    workspace: list[Scratch]
    steps: list[Step]


class BoundKernel:
    """A bundle whose constants are a layer's weights. Plans that pack them alike share the result.

    Weights that a call reads as they are, such as a bias, are copied beside the packed ones.
    `dimensions` are the fields of its workload that a call gives, in the operator's order.
    """

    def __init__(self, bundle: Bundle, dimensions: Sequence[str]) -> None:
        manifest, signature = bundle.manifest, bundle.manifest.signature
        self.dimensions, self.threads = dimensions, manifest.target["threads"]
        spans = [ends(getattr(manifest.workload, name)) for name in dimensions]
        self.least, self.most = zip(*spans, strict=True)
        self.weights = [each for each in signature.inputs if each.name in signature.constants]
        self.sources: dict[str, str] = {}  # the C of each plan, by a name that is unique to it
        self.packing: list[Step] = []
        self.weight_bytes = self.packed_bytes = 0
        self._packed: dict[str, dict[str, str]] = {}  # by `Launch.prepares`
        self._places = {"out": "call->out"} | {name: name for name in dimensions}
        for i, spec in enumerate(each for each in signature.inputs if each not in self.weights):
            self._places[spec.name] = f"call->inputs[{i}]"
        self.copies: list[tuple[str, str, int]] = []  # as memcpy's arguments
        read = {name for plan in manifest.plans for name in _read_by_calls(plan, signature)}
        for spec in self.weights:
            size = math.prod(spec.shape_at({})) * ITEM_BYTES[spec.dtype]
            self._places[spec.name] = original = f"weights + {self.weight_bytes}LL"
            self.weight_bytes += round_up(size, WORKSPACE_ALIGN)
            if spec.name in read:
                self._places[spec.name] = self._reserve(size)
                self.copies.append((self._places[spec.name], original, size))
        self.plans = [self._bind(bundle, each) for each in manifest.plans]

    def _bind(self, bundle: Bundle, plan: Plan) -> BoundPlan:
        module, places, steps = self._add_source(bundle, plan), dict(self._places), []
        packs = constant_launches(plan, bundle.manifest.signature.constants)

        def step(launch: Launch) -> Step:
            arguments = [places.get(x.name, f"scratch_{x.name}") for x in launch.arguments]
            return Step(f"{module}_{launch.kernel}_on", arguments)

        for launch in plan.launches:
            if launch.kernel not in packs or launch.prepares is None:
                steps.append(step(launch))
            elif launch.prepares in self._packed:
                places |= self._packed[launch.prepares]
            else:
                pieces = (x for x in plan.workspace if x.name in launch.written - places.keys())
                made = {each.name: self._reserve(evaluate(each.bytes, {})) for each in pieces}
                self._packed[launch.prepares] = made
                places |= self._packed[launch.prepares]
                self.packing.append(step(launch))
        return BoundPlan(plan.when, [x for x in plan.workspace if x.name not in places], steps)

    def _reserve(self, size: int) -> str:
        start = self.packed_bytes
        self.packed_bytes += round_up(size, WORKSPACE_ALIGN)
        return f"packed + {start}LL"

    def _add_source(self, bundle: Bundle, plan: Plan) -> str:
        """Gives the prefix of the plan's entry points, whose own names recur in other plans."""
        source = bundle.files[f"{plan.module}.c"]
        module = f"wt_{hashlib.sha256(source).hexdigest()[:16]}"
        names = (each.kernel + suffix for each in plan.launches for suffix in ("", "_on"))
        renaming = "".join(f"#define {name} {module}_{name}\n" for name in names)
        self.sources[module] = renaming + source.decode()
        return module


def _read_by_calls(plan: Plan, signature: Signature) -> set[str]:
    packs = constant_launches(plan, signature.constants)
    return {x.name for each in plan.launches if each.kernel not in packs for x in each.arguments}


def for_host_threads(bundle: Bundle) -> Bundle:
    """Kernels that releases before 0.4 stored run only on OpenMP, so those are built again."""
    manifest = bundle.manifest
    if all(b"wt_pool" in bundle.files[f"{each.module}.c"] for each in manifest.plans):
        return bundle
    schedules = [Schedule.from_json(each) for each in manifest.schedules]
    chosen = schedules[0] if len(schedules) == 1 else schedules
    return build(manifest.workload, parse_target(manifest.target), chosen)
