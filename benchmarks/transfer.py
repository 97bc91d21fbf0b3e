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


def conv(side, inputs, outputs):
    sizes = {"height": side, "width": side, "in_channels": inputs, "out_channels": outputs}
    return parse_workload({"op": "conv2d", "padding": 1, "dtype": "float32", **sizes})


# The unrelated ones have the same operator, so that the search takes them up, and other winners.
CASES = {
    matmul(4, 200, 240, 176): {
        "neighbours": [matmul(4, 160, 192, 128), matmul(2, 288, 336, 256)],
        "unrelated": [matmul(512, 3, 17, 40, "tn"), matmul(1, 2, 4096, 512, "nn")],
    },
    conv(32, 96, 128): {
        "neighbours": [conv(28, 128, 128), conv(40, 96, 96)],
        "unrelated": [conv(112, 3, 8), conv(3, 512, 256)],
    },
}
RUNS = {
    "cold, 128": (None, 128),
    "cold, 32": (None, 32),
    "neighbours, 32": ("neighbours", 32),
    "unrelated, 32": ("unrelated", 32),
}
ROUNDS = 5


def tune(db, workload, trials, seed):
    with connect(None, str(db)) as service:
        task = service.submit(workload, target="cpu", trials=trials, seed=seed)
        while not task.finished:
            time.sleep(0.5)
            task = service.refresh(task)
    return Schedule.from_json(task.best.schedule)


def one_seed(folder, new, seed):
    """Each run's winner, timed again beside the others, relative to the long cold search's."""
    winners = []
    for i, (history, trials) in enumerate(RUNS.values()):
        db = folder / f"{seed}-{i}.db"
        if history:
            shutil.copy(folder / f"{history}.db", db)
        winners.append(tune(db, new, trials, seed))
    distinct = list(dict.fromkeys(winners))
    with Evaluator(cpu_device()) as evaluator:
        rounds = [evaluator.finalists(new, distinct) for _ in range(ROUNDS)]
    times = [
        statistics.median(
            finalists[distinct.index(each)].outcome.latency_us for finalists in rounds
        )
        for each in winners
    ]
    return [each / times[0] for each in times]


def compare(new, histories, seeds):
    with tempfile.TemporaryDirectory() as name:
        for history, workloads in histories.items():
            for workload in workloads:
                tune(Path(name, f"{history}.db"), workload, 64, 0)
        ratios = [one_seed(Path(name), new, seed) for seed in range(seeds)]
    rows = [*enumerate(ratios), ("mean", map(statistics.fmean, zip(*ratios, strict=True)))]
    print(f"{new.describe()}: time relative to a cold search of 128 trials")
    print_table(["seed", *RUNS], [[label, *(f"{each:.3f}" for each in row)] for label, row in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    seeds = parser.parse_args().seeds
    for new, histories in CASES.items():
        compare(new, histories, seeds)


if __name__ == "__main__":
    main()
