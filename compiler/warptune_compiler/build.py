"""From a workload and its schedules to a bundle."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import warptune
from warptune.internal.bundle import Bundle, Manifest
from warptune.internal.host import EXTENSIONS
from warptune.internal.plan import Plan, Size
from warptune.operators.workload import KernelTraits
from warptune.workloads import Workload
from warptune_compiler.buckets import Bucket, buckets
from warptune_compiler.ir.function import Function
from warptune_compiler.module import Module, compile_module
from warptune_compiler.passes.pipeline import Dump, lower
from warptune_compiler.space import Schedule, ScheduleError
from warptune_compiler.targets import Target
from warptune_compiler.templates.registry import search_space, template_of


def build(
    workload: Workload,
    target: Target,
    schedule: Schedule | Sequence[Schedule] | None = None,
    *,
    dump: Dump | None = None,
) -> Bundle:
    """One schedule serves every size; a sequence has one per bucket; None takes the defaults."""
    if isinstance(schedule, Schedule):
        return _build_one(workload, target, schedule, dump)
    parts = [bucket.workload for bucket in buckets(workload)]
    if schedule is None:
        schedule = [search_space(part, target).default for part in parts]
    if len(schedule) != len(parts):
        raise ScheduleError(f"buckets: this workload has {len(parts)}, not {len(schedule)}")
    pairs = zip(parts, schedule, strict=True)
    return combine(workload, [_build_one(part, target, each, dump) for part, each in pairs])


def package(function: Function, workload: Workload, target: Target, schedule: Schedule) -> Bundle:
    """The bundle of a function written with the builder."""
    module = compile_module(lower(function, target), target)
    return _bundle(workload, target, schedule, KernelTraits(), [_Variant("kernel", 1, module)])


def functions(
    workload: Workload, target: Target, schedule: Schedule
) -> Iterator[tuple[Size, Function]]:
    """A complete schedule's functions, each with the sizes that it is for. The last takes any."""
    template = template_of(workload, target, schedule.template)
    spans = workload.dynamic
    multiples = {
        name: multiple
        for name, multiple in template.alignment().items()
        if multiple > 1
        and name in spans
        and spans[name].max // multiple * multiple >= spans[name].min
    }
    if multiples:
        tests: list[Size] = [("==", ("%", name, step), 0) for name, step in multiples.items()]
        yield _all(tests), template.function(schedule.knobs, multiples)
    yield 1, template.function(schedule.knobs, {})


def combine(workload: Workload, bundles: Sequence[Bundle]) -> Bundle:
    """Join the bundles of a workload's buckets into one that dispatches on the sizes."""
    if not workload.dynamic:
        (bundle,) = bundles
        return bundle
    plans: list[Plan] = []
    files: dict[str, bytes] = {}
    kernels: list[dict[str, Any]] = []
    for i, (bucket, bundle) in enumerate(zip(buckets(workload), bundles, strict=True)):
        prefix = f"bucket{i}_"
        for plan in bundle.manifest.plans:
            update = {"when": _all([*_within(bucket), plan.when]), "module": prefix + plan.module}
            plans.append(plan.model_copy(update=update))
        files |= {prefix + name: data for name, data in bundle.files.items()}
        described = bundle.manifest.provenance["kernels"]
        kernels += [{**kernel, "module": prefix + kernel["module"]} for kernel in described]
    manifests = [bundle.manifest for bundle in bundles]
    # If one bucket needs sm_90a or a CPU's extension, the whole bundle does.
    targets = (manifest.target for manifest in manifests)
    target = max(targets, key=lambda each: (each.get("arch", ""), len(EXTENSIONS.keys() & each)))
    provenance = {**manifests[0].provenance, "kernels": kernels, "source_hash": _source_hash(files)}
    schedules = [schedule for manifest in manifests for schedule in manifest.schedules]
    return Bundle.create(
        workload, _joint_traits(manifests), target, schedules, plans, provenance, files
    )


@dataclass(frozen=True)
class _Variant:
    name: str
    when: Size
    module: Module


def _build_one(workload: Workload, target: Target, schedule: Schedule, dump: Dump | None) -> Bundle:
    schedule = search_space(workload, target).complete(schedule)
    variants = [
        _Variant(
            "kernel" if when == 1 else "aligned",
            when,
            compile_module(lower(f, target, dump), target),
        )
        for when, f in functions(workload, target, schedule)
    ]
    traits = template_of(workload, target, schedule.template).traits
    return _bundle(workload, target, schedule, traits, variants)


def _bundle(
    workload: Workload,
    target: Target,
    schedule: Schedule,
    traits: KernelTraits,
    variants: Sequence[_Variant],
) -> Bundle:
    files = {
        f"{variant.name}.{suffix}": data
        for variant in variants
        for suffix, data in variant.module.files.items()
    }
    plans = [variant.module.plan(variant.name, variant.when) for variant in variants]
    provenance = {
        "version": warptune.__version__,
        **variants[0].module.provenance,
        "source_hash": _source_hash(files),
        "kernels": [{"module": v.name, **kernel} for v in variants for kernel in v.module.kernels],
    }
    described = target.to_json()
    described.pop("amd", None)  # the code runs on any maker's CPU
    if "arch" in described:
        described["arch"] = max(variant.module.arch for variant in variants)
    for unused in EXTENSIONS.keys() - {variant.module.arch for variant in variants}:
        described.pop(unused, None)
    return Bundle.create(
        workload, traits, described, [schedule.to_json()], plans, provenance, files
    )


def _joint_traits(manifests: Sequence[Manifest]) -> KernelTraits:
    algorithms = {each.traits.algorithm for each in manifests}
    return KernelTraits(
        algorithm=algorithms.pop() if len(algorithms) == 1 else "mixed",
        tf32=any(each.traits.tf32 for each in manifests),
    )


def _source_hash(files: Mapping[str, bytes]) -> str:
    sources = (data for name, data in sorted(files.items()) if name.endswith((".cu", ".c")))
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def _within(bucket: Bucket) -> Iterator[Size]:
    for name, (low, high) in bucket.ranges.items():
        yield "<=", low, name
        yield "<=", name, high


def _all(tests: Sequence[Size]) -> Size:
    def both(a: Size, b: Size) -> Size:
        return a if b == 1 else ("and", a, b)

    return reduce(both, tests)
