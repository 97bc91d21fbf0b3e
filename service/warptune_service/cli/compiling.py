"""`warptune build` and `warptune check`, which need no device and no database."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warptune.errors import InputError
from warptune.internal.bundle import Bundle
from warptune.internal.files import parse_json, read_json
from warptune.workloads import Workload
from warptune_compiler.buckets import buckets
from warptune_compiler.space import Schedule, ScheduleError
from warptune_compiler.targets import Target, parse_target
from warptune_service.cli import options as o
from warptune_service.cli.output import Destination, notes, print_json
from warptune_service.importers.options import ModelOptions

if TYPE_CHECKING:
    from warptune_workers.building import Candidate, Choice

DumpIr = Annotated[bool, o.option("dump-ir", "Print the IR after each pass, on standard error.")]


def build(
    file: o.File,
    target: o.Architecture,
    output: Annotated[str, o.OUTPUT],
    schedule: Annotated[
        str | None, o.option("schedule", "A schedule as JSON, or a file that holds one.")
    ] = None,
    sample: Annotated[
        int | None, o.option("sample", "Take a random valid schedule, from this seed.")
    ] = None,
    format: o.AsFormat = o.Format.WTK,
    dump_ir: DumpIr = False,
    dtype: o.Dtype = None,
    batch: o.Batch = None,
    dim: o.Dim = None,
    fuse: o.Fuse = False,
    tensor_parallel: o.TensorParallel = None,
    epilogues: o.Epilogues = False,
    quantize: o.Quantize = None,
    json: o.Json = False,
) -> None:
    """Build a kernel without tuning: the default schedule, a given one, or a random one."""
    from warptune_compiler.build import build as compile_bundle

    if schedule is not None and sample is not None:
        raise InputError("schedule", "cannot be given together with --sample")
    model_options = ModelOptions.parse(
        dtype, batch, dim, fuse, tensor_parallel, epilogues, quantize
    )
    (workloads, is_model), described = o.workloads_in(file, model_options), _target(target)
    destination = Destination.checked(output, is_model or len(workloads) > 1, format)
    dump = _dumper() if dump_ir else None
    made = [
        compile_bundle(w, described, _choice(w, described, schedule, sample), dump=dump)
        for w in workloads
    ]
    results = []
    for workload, bundle in zip(workloads, made, strict=True):
        files, manifest = destination.write(workload, bundle.to_bytes()), bundle.manifest
        results.append(
            {
                "workload": workload.to_json(),
                "target": manifest.target,
                "schedules": manifest.schedules,
                "files": files,
            }
        )
        if not json:
            print(f"{workload.describe()}: wrote {' and '.join(files)}")
    if json:
        print_json(results)


def check(
    file: o.File,
    target: o.Architecture,
    samples: Annotated[
        int, o.option("samples", "How many schedules: the default, and then others.", min=1)
    ] = 1,
    seed: Annotated[int, o.option("seed", "For the samples.")] = 0,
    dump_ir: DumpIr = False,
    dtype: o.Dtype = None,
    batch: o.Batch = None,
    dim: o.Dim = None,
    fuse: o.Fuse = False,
    tensor_parallel: o.TensorParallel = None,
    epilogues: o.Epilogues = False,
    quantize: o.Quantize = None,
    json: o.Json = False,
) -> None:
    """Build, verify and run schedules, CUDA ones on the emulator; print each kernel's launch."""
    from warptune_workers.sampling import Checker, sample_choices

    model_options = ModelOptions.parse(
        dtype, batch, dim, fuse, tensor_parallel, epilogues, quantize
    )
    (workloads, _), described = o.workloads_in(file, model_options), _target(target)
    results = []
    with Checker(described) as checker:
        for workload in workloads:
            choices = sample_choices(workload, described, samples, seed)
            if dump_ir:
                _dump_passes(workload, described, choices)
            checked = []
            for candidate in checker.check(workload, choices):
                checked.append(_described(candidate))
                if not json:
                    _print_sample(workload, checked[-1])
            results.append(
                {
                    "workload": workload.to_json(),
                    "ok": all(c["status"] == "ok" for c in checked),
                    "samples": checked,
                }
            )
    if json:
        print_json(results)
    raise typer.Exit(0 if all(each["ok"] for each in results) else 1)


def _target(text: str) -> Target:
    """Also takes the name of one of this machine's devices."""
    from warptune_workers.devices import find_device

    name = text.strip().lower()
    return (
        parse_target(text)
        if name == "cpu" or name.startswith(("sm_", "{"))
        else find_device(name).target
    )


def _choice(workload: Workload, target: Target, schedule: str | None, sample: int | None) -> Choice:
    from warptune_compiler.templates.registry import search_space

    if sample is not None:
        rng = Random(sample)
        return [search_space(each.workload, target).sample(rng) for each in buckets(workload)]
    if schedule is None:
        return None
    data = (
        parse_json(schedule.encode(), "schedule")
        if schedule.lstrip()[:1] in "{["
        else read_json(schedule)
    )
    if not isinstance(data, dict) or "buckets" not in data:
        return Schedule.from_json(data)
    if not isinstance(data["buckets"], list):
        raise ScheduleError("buckets: must be a list")
    return [Schedule.from_json(each) for each in data["buckets"]]


def _dumper() -> Callable[[str, str], None]:
    latest = ""

    def dump(name: str, text: str) -> None:
        nonlocal latest
        notes.print(
            f"=== after {name}: no change" if text == latest else f"=== after {name}\n{text}\n"
        )
        latest = text

    return dump


def _dump_passes(workload: Workload, target: Target, choices: list[Choice]) -> None:
    from warptune_compiler.build import build as compile_bundle

    for choice in choices:
        compile_bundle(workload, target, choice, dump=_dumper())


def _described(candidate: Candidate) -> dict[str, Any]:
    outcome, bundle = candidate
    kernels = Bundle.read(bundle).manifest.provenance["kernels"] if bundle else []
    return {
        **outcome.model_dump(include={"schedule", "status", "message", "error"}),
        "kernels": kernels,
    }


def _print_sample(workload: Workload, sample: dict[str, Any]) -> None:
    error = "" if sample["error"] is None else f", error {sample['error']:.1e}"
    print(f"{workload.describe()}: {sample['status']}{error}")
    for schedule in sample["schedule"].get("buckets", [sample["schedule"]]):
        print(
            f"  {schedule['template']}",
            *(f"{name}={value}" for name, value in schedule["knobs"].items()),
        )
    if sample["message"]:
        print(f"  {sample['message']}")
    for kernel in sample["kernels"]:
        name = f"{kernel['module']}.{kernel['kernel']}".removeprefix("kernel.")
        registers = f", {kernel['registers']} registers" if kernel["registers"] else ""
        shape = f"{kernel['blocks']} blocks of {kernel['threads']} threads"
        print(f"  kernel {name}: {shape}, {kernel['shared_bytes']} shared bytes{registers}")
        for each in sorted(kernel["shared_map"], key=lambda each: each["offset"]):
            print(f"    {each['offset']:>7}..{each['offset'] + each['bytes']:<7} {each['name']}")
