"""Tunes a suite of workloads, and times each winner beside the peers in the same run.

It ends with status 1 if the device or a row failed, or every peer did, and 2 on bad input.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import peers
from comparison import Comparer, summary
from report import load_report, markdown, progress_line, save_report, summarise

import warptune
from warptune_service.cli.embedded import connect
from warptune_workers.child import ChildError
from warptune_workers.devices import find_device

COMPARING_S = 8  # kept back from each workload's share of a time limit


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suite", type=Path)
    add("--target", help="by default the GPU, else the CPU")
    add(
        "--trials",
        type=int,
        help="for each workload; by default 256 on a GPU, else 128; 0 times the default schedule",
    )
    add("--peers-only", action="store_true", help="time no kernel of ours")
    add("--isa", choices=["avx2"], help="hold ours and the peers to this instruction set")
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
    add("--row-limit", type=float, help="seconds for each search, in place of an equal share")
    add("--peer-limit", type=float, default=300, help="seconds for a peer to prepare and run once")
    add(
        "--output",
        "-o",
        type=Path,
        help="JSON, saved after each workload; a later run resumes from it, worst speedup first",
    )
    add("--compile", action="store_true", help="add torch.compile with max-autotune")
    add("--json", action="store_true", help="print the JSON in place of the table")
    add("--no-table", action="store_true", help="print only each row as it finishes")
    return parser.parse_args()


def choose(suite, subset):
    if subset == "all":
        return suite
    if subset == "quick":  # of each operator, the first and the one with the most work
        chosen = []
        for op in dict.fromkeys(each.op for each in suite):
            first, *rest = (each for each in suite if each.op == op)
            chosen += [first, max(rest, key=lambda each: each.flops)] if rest else [first]
        return chosen
    parts = [part.strip() for part in subset.split(",")]
    known = {*map(str, range(len(suite))), *(each.op for each in suite)}
    for part in parts:
        if part not in known:
            cause = f"{part!r} is neither an operator nor a place among the {len(suite)} workloads"
            raise warptune.InputError("subset", cause)
    return [each for i, each in enumerate(suite) if str(i) in parts or each.op in parts]


def still_to_do(workloads, rows, options):
    """Those that the saved rows do not answer: the worst speedup first, and failures last."""

    def is_done(row):
        if options.peers_only:
            return "peers" in row
        is_tuned = row.get("trials") or not options.trials
        return "latency_us" in row and "failure" not in row and is_tuned

    def urgency(workload):
        row = rows.get(workload.key, {})
        return "failure" in row, row.get("speedup", math.inf)

    for workload in workloads:
        if workload.dynamic:
            cause = f"{workload.describe()} has a range, and peers need one size"
            raise warptune.InputError("suite", cause)
    waiting = (each for each in dict.fromkeys(workloads) if not is_done(rows.get(each.key, {})))
    return sorted(waiting, key=urgency)


def tune(service, workload, **budget):
    start, task = time.monotonic(), service.submit(workload, **budget)
    while not task.finished:
        time.sleep(0.2)
        task = service.refresh(task)
    trials = [
        each.model_dump(mode="json", include={"schedule", "status", "latency_us", "message"})
        for each in service.trials(task)
    ]
    return task, {"tuning_s": time.monotonic() - start, "trials": trials}


def measure(service, comparer, workload, options, time_limit_s):
    """A row's times, or its failure."""
    kernel, row = None if options.peers_only else "default", {}
    if options.trials and not options.peers_only:
        budget = {"trials": options.trials, "seed": options.seed, "time_limit_s": time_limit_s}
        task, row = tune(service, workload, target=options.target, **budget)
        if task.best is None:
            return row | {"failure": task.reason}
        kernel = service.download(task.best)
    try:
        row |= comparer.compare(workload, kernel)
    except ChildError as error:
        return row | {"failure": summary(error)}
    if kernel is not None:
        per_ns = 1 / row["latency_us"] / 1e3
        row |= {"gb_s": workload.bytes_moved * per_ns, "gflop_s": workload.flops * per_ns}
        if row["peers"]:
            row["speedup"] = min(row["peers"].values()) / row["latency_us"]
    return row


def search_limit_s(options, left_s, rows_left):
    if left_s == math.inf:
        return options.row_limit
    share_s = options.row_limit or left_s / rows_left - COMPARING_S
    return max(1.0, min(share_s, left_s - COMPARING_S))


def settle_defaults(options, device):
    on_gpu = device.kind == "cuda" and not device.emulated
    if options.isa and (device.kind != "cpu" or device.target.isa != options.isa):
        raise warptune.InputError("isa", f"{device.key} cannot be held to {options.isa}")
    options.target = device.key
    options.subset = options.subset or ("quick" if on_gpu else "all")
    if options.trials is None:
        options.trials = 256 if on_gpu else 128
    if options.trials < 0:
        raise warptune.InputError("trials", "must not be negative")
    if not options.trials or options.peers_only:
        options.row_limit = None  # there is no search to leave time for
    if options.time_limit is None:
        options.time_limit = 540 if on_gpu and options.subset == "quick" else math.inf


def run(options):
    """The report, and the rows that this run added to it."""
    start = time.monotonic()
    device, suite = find_device(options.target), warptune.read_workloads(options.suite)
    settle_defaults(options, device)
    report, added = load_report(options.output, device), []
    rows = report["workloads"]
    waiting = still_to_do(choose(suite, options.subset), rows, options)
    with (
        tempfile.TemporaryDirectory() as folder,
        connect(None, f"{folder}/benchmark.db") as service,
        closing(Comparer(device, options.peer_limit, options.compile)) as comparer,
    ):
        comparer.open_device()
        for done, workload in enumerate(waiting):
            left_s, rows_left = start + options.time_limit - time.monotonic(), len(waiting) - done
            if done and left_s < COMPARING_S + (options.row_limit or 0) / 2:
                print(f"out of time, with {rows_left} workloads left", file=sys.stderr)
                break
            limit_s = search_limit_s(options, left_s, rows_left)
            row = measure(service, comparer, workload, options, limit_s)
            if "failure" in row:  # the default schedule's times are still worth having
                row = rows.get(workload.key, {}) | row
            row |= {"workload": workload.to_json(), "description": workload.describe()}
            if device.kind == "cpu" and (why := peers.why_unfair(workload)):
                row["left_out"] = why
            rows[workload.key] = row = row | {"place": suite.index(workload)}
            added.append(row)
            summarise(report)
            if options.output:
                save_report(options.output, report)
            print(progress_line(row), file=sys.stderr, flush=True)
    return report | {"workloads_left": len(waiting) - len(added)}, added


def main():
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # they would hobble NumPy
        os.environ.pop(name, None)
    options = parse_options()
    if options.isa:
        os.environ.update(peers.AVX2_ONLY, WARPTUNE_CPU_ISA=options.isa)
    try:
        report, added = run(options)
    except warptune.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except ChildError as error:
        sys.exit(f"error: the device could not be set up: {summary(error)}")
    if options.output:
        save_report(options.output, report)
    if options.json:
        print(json.dumps(report))
    elif not options.no_table:
        print(markdown(report))
    if failed := sum("failure" in row for row in added):
        sys.exit(f"error: {failed} of {len(added)} workloads failed")
    if added and not any(row["peer_errors"] for row in added):
        sys.exit("error: every peer failed")


if __name__ == "__main__":
    main()
