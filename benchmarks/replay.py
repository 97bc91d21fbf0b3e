"""Runs the tuner over tables of measured times, and reports the optimum over the best found.

Without --history each table is one space, searched from nothing, beside random search and plain
evolution. With it each table holds many matmuls, and each is searched with the history as its
device's earlier trials, beside random search. `measured.py` describes both forms.
"""

import argparse
import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from random import Random

import numpy as np
from measured import cuda_target, read_matmuls, read_space

from warptune.internal.host import host_cpu
from warptune_compiler.space import Schedule, Space
from warptune_service import learning
from warptune_tuner import device_model
from warptune_tuner.evolution import PARENTS, offspring
from warptune_tuner.genes import Genes
from warptune_tuner.search import BATCH, Observation, Search, batch_size
from warptune_tuner.trials import PastSearch, failures_last, thinned

CHECKPOINTS = (50, 100, 200)
HISTORY_CHECKPOINTS = (1, 3, 5)
SEEDS, HISTORY_SEEDS = 20, 1  # with a history, the first picks hardly depend on the seed


def tuner(table, seed, trials, **options):
    search, times = Search(Space((table,)), seed, **options), []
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
            evolved = parents and len(times) >= 2 * BATCH and attempt < 50 * BATCH
            gene = offspring(genes, parents, rng) if evolved else genes.random(rng)
            if gene and gene not in times and genes.valid(gene):
                times[gene] = table.measure(genes.schedule(gene))
                if len(times) % BATCH == 0:
                    break
    return list(times.values())


METHODS = {"mean": tuner, "random": random_search, "evolution": plain_evolution}
cached_space = cache(read_space)


def quality(table, times, checkpoints):
    """The optimum over the best found, at each checkpoint."""
    return [max((table.optimum / t for t in times[:n] if t), default=0.0) for n in checkpoints]


def summary(runs, checkpoints, statistic=statistics.fmean):
    columns = zip(checkpoints, zip(*runs, strict=True), strict=True)
    return {str(n): round(float(statistic(column)), 4) for n, column in columns}


def fifth_percentile(values):
    return np.percentile(values, 5)


def replay(job):
    method, path, seed = job
    table = cached_space(path)
    return quality(table, METHODS[method](table, seed, CHECKPOINTS[-1]), CHECKPOINTS)


def from_nothing(paths, seeds):
    jobs = [(method, path, seed) for method in METHODS for path in paths for seed in range(seeds)]
    with ProcessPoolExecutor(host_cpu().threads, get_context("spawn")) as pool:
        runs = dict(zip(jobs, pool.map(replay, jobs, chunksize=4), strict=True))

    def mean_of(*start):
        return summary(
            (run for job, run in runs.items() if job[: len(start)] == start), CHECKPOINTS
        )

    tables = {str(path): mean_of("mean", path) for path in paths}
    return {**{method: mean_of(method) for method in METHODS}, "tables": tables, "seeds": seeds}


def learn(history):
    """The model and the winners, from as large a sample of the history as the service takes."""
    tables = thinned(Random(0).sample(history, len(history)), device_model.MOST_SEARCHES)
    searches, winners = [], []
    for table in tables:
        rows = sorted(table.times, key=lambda row: failures_last(table.times[row]))
        seen = [
            Observation(Schedule(table.name, table.config(row)), table.times[row])
            for row in thinned(rows, device_model.trials_each(len(tables)))
        ]
        searches.append(PastSearch(Space((table,)), learning.traits(table.workload), seen))
        winners.append((table.workload, seen[0].schedule))
    return device_model.learn(searches), winners


def with_history(history, tables, seeds):
    """No table's times reach another's search. A table has no default, so none is tried first."""
    (model, winners), trials = learn(history), HISTORY_CHECKPOINTS[-1]
    ours, random = [], []
    for table in tables:
        related = learning.related(table.workload, winners, model)
        for seed in range(seeds):
            times = tuner(table, seed, trials, related=related, try_defaults=False)
            ours.append(quality(table, times, HISTORY_CHECKPOINTS))
            times = random_search(table, len(random), trials)
            random.append(quality(table, times, HISTORY_CHECKPOINTS))
    return {
        "mean": summary(ours, HISTORY_CHECKPOINTS),
        "p5": summary(ours, HISTORY_CHECKPOINTS, fifth_percentile),
        "random": summary(random, HISTORY_CHECKPOINTS),
    }


def print_report(report):
    rows = {Path(path).name: row for path, row in report.get("tables", {}).items()}
    rows |= {name: report[name] for name in ("mean", "p5", "random", "evolution") if name in report}
    print(f"{'optimum / best after':32}", *(f"{n:>6}" for n in report["mean"]))
    for name, row in rows.items():
        print(f"{name:32}", *(f"{value:6.3f}" for value in row.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", type=Path, metavar="TABLE")
    parser.add_argument("--history", type=Path, metavar="TABLE", help="earlier trials of the GPU")
    parser.add_argument("--target", default="sm_90", help="that GPU, for the templates' features")
    parser.add_argument("--seeds", type=int, help=f"{SEEDS}, or {HISTORY_SEEDS} with a history")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.seeds is not None and options.seeds < 1:
        parser.error("--seeds must be at least 1")

    def read(reader, path, *more):
        try:
            return reader(path, *more)
        except (OSError, ValueError) as error:
            parser.error(f"{path}: {error}")

    if options.history:
        target = read(cuda_target, options.target)
        history = read(read_matmuls, options.history, target)
        tables = [each for path in options.tables for each in read(read_matmuls, path, target)]
        report = with_history(history, tables, options.seeds or HISTORY_SEEDS)
    else:
        for path in options.tables:
            read(cached_space, path)
        report = from_nothing(options.tables, options.seeds or SEEDS)
    if options.json:
        print(json.dumps(report))
    else:
        print_report(report)


if __name__ == "__main__":
    main()
