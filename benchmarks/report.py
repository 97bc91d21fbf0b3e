"""The kernel benchmark's results. As a command, it prints a saved file's table in Markdown."""

import argparse
import json
import statistics
from pathlib import Path

import warptune
from warptune.internal.files import read_json, replacing

_FUSION_LIMIT = 1.1  # of a fused layer's time over the plain product's
_SOURCES = {"cpu": {"cache": "cache"}, "cuda": {"cache": "L2"}}


def load_report(path, device):
    """The results so far, so that a run goes on from the last."""
    if not (path and path.exists()):
        return {"device": device.to_json(), "version": warptune.__version__, "workloads": {}}
    report = _read(path)
    if report["device"]["key"] != device.key:
        raise warptune.InputError("output", f"{path} has the results of {report['device']['key']}")
    return report


def _read(path):
    report = read_json(path)
    if not isinstance(report, dict) or not {"device", "workloads"} <= report.keys():
        raise warptune.InputError(str(path), "holds no results of kernels.py")
    return report


def save_report(path, report):
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(json.dumps(report).encode())


def summarise(report):
    """Add the geometric means of the speedups, for all rows and by operator, and the least."""
    ranked = [row for row in report["workloads"].values() if _counts(row)]
    speedups = {}
    for row in ranked:
        for group in ("all", row["workload"]["op"]):
            speedups.setdefault(group, []).append(row["speedup"])
    report["geometric_mean"] = {
        group: statistics.geometric_mean(values) for group, values in speedups.items()
    }
    report["least"] = min(speedups.get("all", []), default=None)


def progress_line(row):
    """A row as it finishes, with every peer's time."""
    times = {"ours": row["latency_us"]} if "latency_us" in row else {}
    times |= row.get("peers", {})
    parts = [f"{name} {_time(time)}" for name, time in times.items()]
    parts += [f"({name}: {_time(time)})" for name, time in row.get("unranked_peers", {}).items()]
    if "speedup" in row:
        parts.append(f"speedup {row['speedup']:.2f}")
    if "unfused_us" in row:
        parts.append(f"fused/plain {_fusion_cost(row):.2f}")
    if "floor_us" in row:
        parts.append(
            f"limits {row['limit_gflop_s']:,.0f} GFLOP/s and {row['limit_gb_s']:,.0f} GB/s"
        )
    return "\n  ".join([f"[{row['place']}] {row['description']}: {', '.join(parts)}", *_notes(row)])


def markdown(report):
    """The table, less the columns that no row fills, and what a reader must know of it."""
    device = report["device"]
    rows = sorted(report["workloads"].values(), key=lambda row: row.get("place", 0))
    remark = "emulated: these are not times" if device["emulated"] else device["key"]
    lines = [f"{device['name']} ({remark})"]
    table = [_cells(row, device["kind"]) for row in rows]
    headings = [name for name in next(iter(table), {}) if any(cells[name] for cells in table)]
    if headings:
        aligned = ["---" if name in _TEXT_COLUMNS else "--:" for name in headings]
        listed = [headings, aligned, *([cells[name] for name in headings] for cells in table)]
        lines += ["", *(f"| {' | '.join(cells)} |" for cells in listed), ""]
    lines += _summary(report, rows)
    lines += [f"- {row['description']}: {note}" for row in rows for note in _notes(row)]
    return "\n".join(lines)


_TEXT_COLUMNS = ("Workload", "Fastest peer", "Timed from")


def _cells(row, kind):
    ours, peers = row.get("latency_us"), row.get("peers", {})
    fastest = min(peers, key=peers.get, default="")
    source = row.get("timed_from") or ""
    return {
        "Workload": row["description"],
        "Trials": str(len(row.get("trials", [])) or ""),
        "Ours, µs": "failed" if "failure" in row and not ours else _time(ours),
        "No overlap, µs": _time(row.get("serial_us")),
        "Fastest peer": fastest,
        "Its time, µs": _time(peers.get(fastest)),
        "Speedup": f"{row['speedup']:.2f}" if "speedup" in row else "",
        "Fused / plain": f"{_fusion_cost(row):.2f}" if "unfused_us" in row else "",
        "Of the limit": _share_of_limit(row, ours),
        "The peer, of the limit": _share_of_limit(row, peers.get(fastest)),
        "Timed from": _SOURCES[kind].get(source, source),
    }


def _share_of_limit(row, time_us):
    return f"{row['floor_us'] / time_us:.0%}" if time_us and "floor_us" in row else ""


def _summary(report, rows):
    lines = []
    if means := dict(report.get("geometric_mean", {})):
        count = sum(map(_counts, rows))
        overall = means.pop("all")
        by_operator = ", ".join(f"{op} {mean:.2f}" for op, mean in means.items())
        lines.append(
            f"The geometric mean of {count} speedups is {overall:.2f} ({by_operator}), "
            f"and the least is {report['least']:.2f}."
        )
    if costs := [_fusion_cost(row) for row in rows if "unfused_us" in row]:
        within = sum(cost <= _FUSION_LIMIT for cost in costs)
        lines.append(
            f"{within} of {len(costs)} fused layers take at most {_FUSION_LIMIT}x the time of the "
            f"plain product, and the worst takes {max(costs):.2f}x."
        )
    return lines


def _notes(row):
    notes = [f"{name} failed: {why}" for name, why in row.get("failures", {}).items()]
    if "failure" in row:
        notes.append(f"failed: {row['failure']}")
    if "left_out" in row:
        notes.append(f"left out of the mean: {row['left_out']}")
    if row.get("disturbed"):
        notes.append(f"disturbed: {row['disturbed']}")
    return notes


def _counts(row):
    return "speedup" in row and "left_out" not in row


def _fusion_cost(row):
    return row["latency_us"] / row["unfused_us"]


def _time(microseconds):
    if microseconds is None:
        return ""
    return f"{microseconds:,.0f}" if microseconds >= 100 else f"{microseconds:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="what kernels.py saved with --output")
    try:
        print(markdown(_read(parser.parse_args().file)))
    except warptune.InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
