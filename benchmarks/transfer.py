"""Does a database help a new shape? Compares searches on the CPU with and without a history."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from warptune import parse_workload
from warptune_compiler.space import Schedule
from warptune_service.cli.embedded import connect
from warptune_service.cli.output import print_table
from warptune_workers.devices import cpu_device
from warptune_workers.evaluator import Evaluator


def matmul(batch, m, n, k, layout="nt"):
    return parse_workload(
        {
            "op": "batch_matmul",
            "batch": batch,
            "m": m,
            "n": n,
            "k": k,
            "layout": layout,
            "dtype": "float32",
        }
    )


NEW = matmul(4, 200, 240, 176)
HISTORIES = {
    "neighbours": [matmul(4, 160, 192, 128), matmul(2, 288, 336, 256)],
    # Of the same operator, so that the search does take them up, and with other winners.
    "unrelated": [matmul(512, 3, 17, 40, "tn"), matmul(1, 2, 4096, 512, "nn")],
}
RUNS = {
    "cold, 128": (None, 128),
    "cold, 32": (None, 32),
    "neighbours, 32": ("neighbours", 32),
    "unrelated, 32": ("unrelated", 32),
}


def tune(db, workload, trials, seed):
    with connect(None, str(db)) as service:
        task = service.submit(workload, target="cpu", trials=trials, seed=seed)
        while not task.finished:
            time.sleep(0.5)
            task = service.refresh(task)
    return Schedule.from_json(task.best.schedule)


def one_seed(folder, seed):
    """Each run's winner, timed again beside the others, relative to the long cold search's."""
    winners = []
    for i, (history, trials) in enumerate(RUNS.values()):
        db = folder / f"{seed}-{i}.db"
        if history:
            shutil.copy(folder / f"{history}.db", db)
        winners.append(tune(db, NEW, trials, seed))
    distinct = list(dict.fromkeys(winners))
    with Evaluator(cpu_device()) as evaluator:
        races = [evaluator.finalists(NEW, distinct) for _ in range(3)]
    times = [
        statistics.median(race[distinct.index(each)].outcome.latency_us for race in races)
        for each in winners
    ]
    return [each / times[0] for each in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    with tempfile.TemporaryDirectory() as name:
        for history, workloads in HISTORIES.items():
            for workload in workloads:
                tune(Path(name, f"{history}.db"), workload, 64, 0)
        ratios = [one_seed(Path(name), seed) for seed in seeds]
    rows = [
        *zip(seeds, ratios, strict=True),
        ("mean", map(statistics.fmean, zip(*ratios, strict=True))),
    ]
    print(f"{NEW.describe()}: time relative to a cold search of 128 trials")
    print_table(["seed", *RUNS], [[label, *(f"{each:.3f}" for each in row)] for label, row in rows])


if __name__ == "__main__":
    main()
