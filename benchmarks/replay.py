"""Runs the tuner over exhaustively measured spaces, beside random search and plain evolution.

A table is a CSV file, perhaps gzipped: a column for each knob, and last the time, which is empty
where the configuration failed. A combination with no row is invalid.
"""

import argparse
import csv
import gzip
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from random import Random

from warptune.internal.host import host_cpu
from warptune_compiler.space import Knob, Schedule, Space
from warptune_tuner.evolution import PARENTS, offspring
from warptune_tuner.genes import Genes
from warptune_tuner.search import BATCH, Observation, Search, batch_size

CHECKPOINTS = (50, 100, 200)


class Table:
    """A family whose knobs and validity come from the file. It tells the tuner no times."""

    name = "table"

    def __init__(self, path):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", newline="") as file:
            header, *rows = (row for row in csv.reader(file) if row)
        if any(len(row) != len(header) for row in rows):
            raise ValueError("a row has more or fewer columns than the header")
        self.times = {
            tuple(map(_value, row[:-1])): float(row[-1]) if row[-1].strip() else None
            for row in rows
        }
        if not any(self.times.values()):
            raise ValueError("no row has a time")
        columns = zip(header, zip(*self.times, strict=True), strict=False)
        self.knobs = [
            Knob(name, tuple(sorted(set(values), key=_order))) for name, values in columns
        ]

    def default(self):
        middle = list(self.times)[len(self.times) // 2]
        return {knob.name: value for knob, value in zip(self.knobs, middle, strict=True)}

    def why_invalid(self, config):
        return None if self._row(config) in self.times else "the table has no such row"

    def features(self, config):
        return {}

    def measure(self, schedule: Schedule):
        return self.times[self._row(schedule.knobs)]

    def _row(self, config):
        return tuple(config[knob.name] for knob in self.knobs)


def _value(text):
    return int(text) if text.strip().lstrip("-").isdigit() else text


def _order(value):
    return isinstance(value, str), value


def tuner(table, seed, trials):
    search, times = Search(Space((table,)), seed), []
    while batch := search.ask(min(batch_size(len(times)), trials - len(times))):
        observations = [Observation(schedule, table.measure(schedule)) for schedule in batch]
        search.tell(observations)
        times += [each.latency_us for each in observations]
    return times


def random_search(table, seed, trials):
    return Random(seed).sample(list(table.times.values()), min(trials, len(table.times)))


def plain_evolution(table, seed, trials):
    """The tuner's own mutation and crossover, with no model to rank the children."""
    genes, rng, times = Genes(Space((table,))), Random(seed), {}
    while len(times) < min(trials, len(table.times)):
        parents = sorted(filter(times.get, times), key=times.get)[:PARENTS]
        for attempt in range(100 * BATCH):
            bred = parents and len(times) >= 2 * BATCH and attempt < 50 * BATCH
            gene = offspring(genes, parents, rng) if bred else genes.random(rng)
            if gene and gene not in times and genes.valid(gene):
                times[gene] = table.measure(genes.schedule(gene))
                if len(times) % BATCH == 0:
                    break
    return list(times.values())


METHODS = {"mean": tuner, "random": random_search, "evolution": plain_evolution}
read_table = cache(Table)


def replay(job):
    """Optimum / best found, at each checkpoint."""
    method, path, seed = job
    table = read_table(path)
    times = METHODS[method](table, seed, CHECKPOINTS[-1])
    optimum = min(filter(None, table.times.values()))
    return [max((optimum / time for time in times[:n] if time), default=0.0) for n in CHECKPOINTS]


def summary(runs):
    columns = zip(CHECKPOINTS, zip(*runs, strict=True), strict=True)
    return {str(n): round(statistics.fmean(column), 4) for n, column in columns}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", type=Path, metavar="TABLE")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    for path in options.tables:
        try:
            read_table(path)
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")
    jobs = [(m, t, seed) for m in METHODS for t in options.tables for seed in range(options.seeds)]
    with ProcessPoolExecutor(host_cpu().threads, get_context("spawn")) as pool:
        runs = dict(zip(jobs, pool.map(replay, jobs, chunksize=4), strict=True))
    means = {m: summary(run for job, run in runs.items() if job[0] == m) for m in METHODS}
    tables = {
        str(t): summary(run for job, run in runs.items() if job[:2] == ("mean", t))
        for t in options.tables
    }
    if options.json:
        print(json.dumps({**means, "tables": tables, "seeds": options.seeds}))
        return
    print(f"{'optimum / best after':32}", *(f"{n:6}" for n in CHECKPOINTS))
    for name, row in {**{Path(t).name: row for t, row in tables.items()}, **means}.items():
        print(f"{name:32}", *(f"{value:6.3f}" for value in row.values()))


if __name__ == "__main__":
    main()
