"""Workloads, bundles and inputs for tests."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from warptune import parse_workload
from warptune_compiler.build import build
from warptune_compiler.space import Schedule
from warptune_compiler.targets import parse_target
from warptune_workers.reference.inputs import draw_inputs

ROOT = Path(__file__).parents[1]
SUITES = ROOT / "benchmarks" / "suites"

# Schedules of each template, for each workload. The full check takes 20.
SAMPLES = int(os.environ.get("TEST_SAMPLES", "2"))
THOROUGH = SAMPLES >= 20


def span(low, high):
    return {"min": low, "max": high}


def matmul(m, n, k, dtype="float32", **fields):
    return parse_workload({"op": "batch_matmul", "m": m, "n": n, "k": k, "dtype": dtype, **fields})


def gemv(m, n, k, dtype="float16", quant=None, **fields):
    quant = quant and {"format": quant[0], "group_size": quant[1]}
    return parse_workload(
        {"op": "gemv", "m": m, "n": n, "k": k, "dtype": dtype, "quant": quant, **fields}
    )


def conv(side, sources, results, dtype="float16", **fields):
    sizes = {"height": side, "width": side, "in_channels": sources, "out_channels": results}
    return parse_workload({"op": "conv2d", **sizes, "dtype": dtype, **fields})


def attention(heads, kv_heads, q_length, kv_length, head_dim, dtype="float32", **fields):
    sizes = {"heads": heads, "kv_heads": kv_heads, "q_length": q_length, "kv_length": kv_length}
    return parse_workload(
        {"op": "attention", **sizes, "head_dim": head_dim, "dtype": dtype, **fields}
    )


@cache
def bundle_of(workload, target="cpu", template=None, **knobs):
    return build(workload, parse_target(target), template and Schedule(template, knobs))


def problem(workload, seed=0, kind="real", **sizes):
    """Inputs, and their float64 result."""
    fixed = workload.with_sizes(sizes)
    inputs = draw_inputs(fixed, kind, seed)
    return inputs, fixed.reference(inputs)


def assert_close(result, expected, workload):
    error = np.linalg.norm(np.asarray(result, np.float64).reshape(expected.shape) - expected)
    assert error <= workload.error_bound * np.linalg.norm(expected)
