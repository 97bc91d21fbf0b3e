"""Reads tables of measured times, and presents them to the tuner as search spaces.

A table is a CSV file, perhaps gzipped. An empty time is a failure, and a combination of knobs with
no row is invalid. There are two forms:

- One space: a column for each knob, and last the time.
- Many matmuls: the columns m, n, k, dtype, layout, tile_m, tile_n, tile_k, stages, warps and
  time_us, in any order. Others are ignored.
"""

import csv
import gzip
import math
from collections import defaultdict
from functools import cached_property

from warptune import parse_workload
from warptune_compiler.space import Knob
from warptune_compiler.targets import CudaTarget, parse_target
from warptune_compiler.templates.registry import templates

WORKLOAD_COLUMNS = ("m", "n", "k", "dtype", "layout")
KNOB_COLUMNS = ("tile_m", "tile_n", "tile_k", "stages", "warps")


class Table:
    """A family whose knobs and validity come from a table. It tells the tuner no times."""

    name = "table"

    def __init__(self, names, times):
        if not any(times.values()):
            raise ValueError("no row has a time")
        self.times = times
        self.optimum = min(filter(None, times.values()))
        self.knobs = [
            Knob(name, tuple(sorted(set(values), key=_order)))
            for name, values in zip(names, zip(*times, strict=True), strict=True)
        ]

    def config(self, row):
        return {knob.name: value for knob, value in zip(self.knobs, row, strict=True)}

    def default(self):
        return self.config(list(self.times)[len(self.times) // 2])

    def why_invalid(self, config):
        return None if self._row(config) in self.times else "the table has no such row"

    def features(self, config):
        return {}

    def measure(self, schedule):
        return self.times[self._row(schedule.knobs)]

    def _row(self, config):
        return tuple(config[knob.name] for knob in self.knobs)


class MatmulTable(Table):
    """One matmul's rows, each with the features of the most similar schedule of our own."""

    def __init__(self, workload, target, times):
        super().__init__(KNOB_COLUMNS, times)
        self.workload, self.target = workload, target

    def features(self, config):
        warps_m, warps_n = _warp_grid(config)
        wanted = {
            **config,
            "warps_m": warps_m,
            "warps_n": warps_n,
            "consumers": config["warps"] // 4,
            "producer": "none",
            "staged": True,
            "tma_store": True,
            "group_m": 8,
        }
        # Triton uses wgmma wherever it can, fed by cp.async.
        wgmma = config["tile_m"] >= 64 and config["warps"] >= 4
        template = self._templates["matmul_mma"]
        if wgmma:
            template = self._templates.get("matmul_wgmma", template)
        return template.features({k.name: wanted.get(k.name, k.values[0]) for k in template.knobs})

    @cached_property
    def _templates(self):
        return {template.name: template for template in templates(self.workload, self.target)}


def cuda_target(name):
    target = parse_target(name)
    if not isinstance(target, CudaTarget):
        raise ValueError("the target must be a GPU's architecture, such as sm_90")
    return target


def read_space(path):
    """A table of one space."""
    header, rows = _read(path)
    return Table(header[:-1], {tuple(map(_value, row[:-1])): _time(row[-1]) for row in rows})


def read_matmuls(path, target):
    """A table of many matmuls, as one family for each. Those with no time at all are left out."""
    header, rows = _read(path)
    if missing := [c for c in (*WORKLOAD_COLUMNS, *KNOB_COLUMNS, "time_us") if c not in header]:
        raise ValueError(f"there is no column {missing[0]}")
    grouped = defaultdict(dict)
    for row in rows:
        named = dict(zip(header, row, strict=True))
        shape = tuple(_value(named[column]) for column in WORKLOAD_COLUMNS)
        knobs = tuple(_size(column, named[column]) for column in KNOB_COLUMNS)
        grouped[shape][knobs] = _time(named["time_us"])
    tables = [
        MatmulTable(_matmul(shape), target, times)
        for shape, times in grouped.items()
        if any(times.values())
    ]
    if not tables:
        raise ValueError("no row has a time")
    return tables


def _matmul(shape):
    return parse_workload({"op": "batch_matmul", **dict(zip(WORKLOAD_COLUMNS, shape, strict=True))})


def _warp_grid(config):
    """Warps down and across, so that each one's part of the tile is nearly square."""
    down = across = 1
    while down * across < config["warps"]:
        rows, columns = config["tile_m"] // down, config["tile_n"] // across
        if rows >= columns and rows > 16:
            down *= 2
        else:
            across *= 2
    return down, across


def _read(path):
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", newline="", encoding="utf-8-sig") as file:
        rows = [[cell.strip() for cell in row] for row in csv.reader(file) if any(row)]
    if not rows:
        raise ValueError("the file is empty")
    if any(len(row) != len(rows[0]) for row in rows):
        raise ValueError("a row has more or fewer columns than the header")
    return rows[0], rows[1:]


def _value(text):
    return int(text) if text.lstrip("-").isdigit() else text


def _size(column, text):
    if not text.isdigit() or int(text) < 1:
        raise ValueError(f"{column} is {text!r}, which is not a positive whole number")
    return int(text)


def _time(text):
    if not text:
        return None
    if not 0 < float(text) < math.inf:
        raise ValueError(f"a time of {text} is not a positive number")
    return float(text)


def _order(value):
    return isinstance(value, str), value
