"""Compares the CUDA templates' estimate with a table of measured matmuls, and can refit it.

A hash of each workload's shape puts it in one of two halves. `--fit` sees only the first, and all
figures are of the second. `measured.py` describes the table.
"""

import argparse
import dataclasses
import json
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
from measured import cuda_target, read_matmuls
from scipy.optimize import least_squares
from scipy.stats import spearmanr

from warptune.internal.integers import cdiv
from warptune_compiler.parts.cuda import cost
from warptune_compiler.space import ESTIMATE

LARGE = 1024  # in each of m, n and k
MOST_FITTED = 200  # workloads


def is_left_out(table):
    shape = table.workload
    return zlib.crc32(f"{shape.m} {shape.n} {shape.k}".encode()) % 2 == 1


def measured(table):
    return np.array([time for time in table.times.values() if time])


def estimated(table):
    configs = (table.config(row) for row, time in table.times.items() if time)
    return np.array([table.features(config)[ESTIMATE] for config in configs])


def using(rates):
    return mock.patch.dict(cost.RATES, dict.fromkeys(cost.RATES, rates))


def fit(tables, start):
    """Robust least squares on log times. Fast rows count the most, since picks are among them.

    The table's times include a launch from the host, so that is fitted too, and then dropped.
    """
    tables = tables[:: cdiv(len(tables), MOST_FITTED)]
    times = np.concatenate([measured(table) for table in tables])
    weights = np.concatenate([np.sqrt(table.optimum / measured(table)) for table in tables])
    first = np.log([*dataclasses.astuple(start), cost.LAUNCH_US])

    def residuals(logs):
        *constants, launch_us = np.exp(logs).tolist()
        with using(cost.Rates(*constants)):
            estimates = np.concatenate([estimated(table) for table in tables])
        return weights * np.log((estimates + launch_us) / times)

    best = least_squares(residuals, first, loss="soft_l1", f_scale=0.1, ftol=1e-3).x
    return cost.Rates(*(float(f"{constant:.3g}") for constant in np.exp(best[:-1])))


def evaluate(tables):
    correlations, picks, ratios = [], [], []
    for table in tables:
        estimates, times = estimated(table), measured(table)
        varied = np.ptp(estimates) > 0 and np.ptp(times) > 0
        correlations.append(spearmanr(estimates, times).statistic if varied else 0.0)
        picks.append(table.optimum / times[estimates.argmin()])
        if min(table.workload.m, table.workload.n, table.workload.k) >= LARGE:
            ratios.extend(estimates / times)
    figures = {
        "workloads": len(tables),
        "median_rank_correlation": np.median(correlations),
        "mean_pick": np.mean(picks),
        "p5_pick": np.percentile(picks, 5),
    }
    if ratios:
        errors = np.abs(np.array(ratios) - 1)
        figures["large_median_ratio"] = np.median(ratios)
        figures["large_median_error"] = np.median(errors)
        figures["large_within_15_percent"] = np.mean(errors <= 0.15)
    return {name: round(value, 3) for name, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", type=Path, metavar="TABLE")
    parser.add_argument("--target", default="sm_90", help="the GPU that the table was measured on")
    parser.add_argument("--fit", action="store_true", help="fit new rates, and evaluate those")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    try:
        target = cuda_target(options.target)
        tables = read_matmuls(options.table, target)
    except (OSError, ValueError) as error:
        parser.error(f"{options.table}: {error}")
    left_out = [table for table in tables if is_left_out(table)]
    fitted = [table for table in tables if not is_left_out(table)]
    if not left_out or (options.fit and not fitted):
        parser.error(f"{options.table}: there are too few workloads to leave half of them out")
    rates = fit(fitted, cost.rates(target)) if options.fit else cost.rates(target)
    with using(rates):
        report = {**evaluate(left_out), "rates": dataclasses.asdict(rates)}
    if options.json:
        print(json.dumps(report))
        return
    for name, value in report.items():
        print(f"{name:26}{value}")


if __name__ == "__main__":
    main()
