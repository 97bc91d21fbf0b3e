"""Tunes a suite of workloads, and times each winner beside the peers in the same run."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import comparison
import peers

import warptune
from warptune.internal.files import replacing
from warptune_service.cli.embedded import connect
from warptune_service.cli.output import print_table
from warptune_workers.child import Child, ChildError
from warptune_workers.devices import find_device

COMPARING_S = 15  # kept back from each workload's share of a time limit


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suite", type=Path)
    add("--target", help="by default the GPU, else the CPU")
    add("--trials", type=int, help="for each workload; by default 256 on a GPU, else 128")
    add("--seed", type=int, default=0)
    add(
        "--subset",
        help="all, quick (two of each operator; a GPU's default), an op, or places such as 0,4",
    )
    add(
        "--time-limit",
        type=float,
        help="seconds for the whole run; by default 540 for a GPU's quick subset",
    )
    add(
        "--output",
        "-o",
        type=Path,
        help="JSON, saved after each workload; a later run resumes from it",
    )
    add("--compile", action="store_true", help="add torch.compile with max-autotune")
    add("--json", action="store_true", help="print the JSON in place of the table")
    return parser.parse_args()


def choose(suite, subset):
    if subset == "all":
        return suite
    if subset == "quick":  # of each operator, the first and the one with the most work
        groups = [
            [each for each in suite if each.op == op] for op in dict.fromkeys(w.op for w in suite)
        ]
        return list(
            dict.fromkeys(w for g in groups for w in (g[0], max(g[1:] or g, key=lambda w: w.flops)))
        )
    parts = subset.split(",")
    chosen = [each for i, each in enumerate(suite) if str(i) in parts or each.op in parts]
    if not chosen:
        raise warptune.InputError(
            "subset", f"{subset!r} chooses none of the {len(suite)} workloads"
        )
    return chosen


def tune(service, workload, **budget):
    start, task = time.monotonic(), service.submit(workload, **budget)
    while not task.finished:
        time.sleep(0.5)
        task = service.refresh(task)
    trials = [
        each.model_dump(mode="json", include={"schedule", "status", "latency_us", "message"})
        for each in service.trials(task)
    ]
    return task, {"tuning_s": time.monotonic() - start, "trials": trials}


def time_beside_peers(device, workload, bundle, with_compile):
    names = list(peers.peers_for(workload, device.kind == "cuda", with_compile))

    def run(chosen):
        with closing(Child()) as child:
            return child.call(
                comparison.compare,
                device.to_json(),
                workload.to_json(),
                bundle,
                chosen,
                with_compile,
            )

    try:
        return run(names)
    except ChildError:
        result = run([])
    for name in names:  # one of them crashed, so each gets a process of its own
        try:
            alone = run([name])
        except ChildError as error:
            alone = {
                "peers": {},
                "failures": {name: str(error).splitlines()[0]},
                "rates": result["rates"],
            }
        result |= {key: result[key] | alone[key] for key in ("peers", "failures", "rates")}
    return result


def measure(service, device, workload, options, time_limit_s):
    budget = {
        "target": device.key,
        "trials": options.trials,
        "seed": options.seed,
        "time_limit_s": time_limit_s,
    }
    task, row = tune(service, workload, **budget)
    row |= {"workload": workload.to_json(), "description": workload.describe()}
    if task.best is None:
        return row | {"failure": task.reason}
    row |= {"schedule": task.best.schedule, "error": task.best.error}
    row |= time_beside_peers(device, workload, service.download(task.best), options.compile)
    if row["peers"]:
        row["speedup"] = min(row["peers"].values()) / row["latency_us"]
    if rates := row.pop("rates"):
        row["floor_us"] = max(
            workload.bytes_moved / rates["bytes"], workload.flops / rates["flops"]
        )
        row |= {"limit_gb_s": rates["bytes"] / 1e3, "limit_gflop_s": rates["flops"] / 1e3}
    return row | {
        "gb_s": workload.bytes_moved / row["latency_us"] / 1e3,
        "gflop_s": workload.flops / row["latency_us"] / 1e3,
    }


def summarise(report):
    speedups = {key: row for key, row in report["workloads"].items() if "speedup" in row}
    groups = {"all": list(speedups.values())}
    for row in speedups.values():
        groups.setdefault(row["workload"]["op"], []).append(row)
    report["geometric_mean"] = {
        op: statistics.geometric_mean(r["speedup"] for r in rows)
        for op, rows in groups.items()
        if rows
    }
    report["least"] = min((row["speedup"] for row in speedups.values()), default=None)


def print_report(report):
    def cells(row):
        if "failure" in row:
            return [row["description"], f"failed: {row['failure']}"]
        others = [f"{name} {time:.1f}" for name, time in row["peers"].items()] + [
            f"{name} -" for name in row["failures"]
        ]
        rates = [
            f"{row[x]:.0f} of {row[f'limit_{x}']:.0f}" if "floor_us" in row else "-"
            for x in ("gflop_s", "gb_s")
        ]
        figures = [
            f"{row[x]:.{digits}f}" if x in row else "-"
            for x, digits in (("speedup", 2), ("floor_us", 1))
        ]
        return [row["description"], f"{row['latency_us']:.1f}", ", ".join(others), *figures, *rates]

    rows = report["workloads"].values()
    device = report["device"]
    print(device["name"] + " (emulated: these are not times)" * device["emulated"])
    print_table(
        ["workload", "ours, us", "peers, us", "speedup", "floor, us", "GFLOP/s", "GB/s"],
        [cells(row) for row in rows],
    )
    for row in rows:
        for name, why in row.get("failures", {}).items():
            print(f"{name} on {row['description']}: {why}")
    for op, mean in report["geometric_mean"].items():
        print(f"geometric mean of the speedups, {op}: {mean:.2f}")


def resume(path, device):
    fresh = {"device": device.to_json(), "version": warptune.__version__, "workloads": {}}
    report = json.loads(path.read_text()) if path and path.exists() else fresh
    if report["device"]["key"] != device.key:
        raise warptune.InputError("output", f"{path} has the results of {report['device']['key']}")
    return report


def run(options):
    device, suite = find_device(options.target), warptune.read_workloads(options.suite)
    on_gpu = device.kind == "cuda" and not device.emulated
    subset, report = (
        options.subset or ("quick" if on_gpu else "all"),
        resume(options.output, device),
    )
    options.trials = options.trials or (256 if on_gpu else 128)
    limit_s = options.time_limit or (540 if on_gpu and subset == "quick" else None)
    waiting = [
        each
        for each in choose(suite, subset)
        if "latency_us" not in report["workloads"].get(each.key, {})
    ]
    if ranged := [each for each in waiting if each.dynamic]:
        raise warptune.InputError(
            "suite", f"{ranged[0].describe()} has a range, and peers need one size"
        )
    start = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        connect(None, f"{folder}/benchmark.db") as service,
    ):
        for done, workload in enumerate(waiting):
            left_s = limit_s and limit_s - (time.monotonic() - start)
            if done and left_s is not None and left_s < COMPARING_S:
                print(f"out of time, with {len(waiting) - done} workloads left", file=sys.stderr)
                break
            print(f"tuning {workload.describe()}", file=sys.stderr)
            share_s = left_s and max(1.0, left_s / (len(waiting) - done) - COMPARING_S)
            report["workloads"][workload.key] = measure(service, device, workload, options, share_s)
            summarise(report)
            if options.output:
                options.output.parent.mkdir(parents=True, exist_ok=True)
                with replacing(options.output) as file:
                    file.write(json.dumps(report).encode())
    return report


def main():
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would hobble NumPy
        os.environ.pop(name, None)
    options = parse_options()
    try:
        report = run(options)
    except warptune.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(json.dumps(report)) if options.json else print_report(report)


if __name__ == "__main__":
    main()
