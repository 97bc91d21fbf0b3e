"""Optimizes a model with default schedules, and runs the result beside the original."""

from collections import Counter
from functools import cache

import numpy as np
import onnx
import onnxruntime

from warptune_compiler.build import build
from warptune_compiler.targets import parse_target
from warptune_compiler.templates.registry import search_space
from warptune_service.importers.onnx_model.loading import graphs_in
from warptune_service.importers.options import ModelOptions
from warptune_service.optimizer.optimizing import Optimizer
from warptune_service.optimizer.source import read_source

CPU = parse_target("cpu")


@cache
def default_bundle(workload):
    """One schedule for all sizes, which is quicker to compile than one for each bucket."""
    return build(workload, CPU, search_space(workload, CPU).default)


def optimize(path, *dim, batch=None, quantize=None, example=None, bundle=default_bundle):
    """Replaces every layer that it can. Gives the new folder and the report."""
    source = read_source(path, ModelOptions.parse(batch=batch, dim=dim), example)
    optimizer, folder = Optimizer(source, quantize), path.parent / "fast"
    bundles = {each: bundle(each) for each in optimizer.workloads}
    return folder, optimizer.write(bundles, folder, takes_slower=True, say=lambda _: None)


def session(path, **settings):
    """Of an ONNX file, or of a folder that `optimize` wrote."""
    options = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    if path.is_dir():
        options.register_custom_ops_library(str(path / "libwarptune_ops.so"))
    return onnxruntime.InferenceSession(path / "model.onnx" if path.is_dir() else path, options)


def operators(path):
    """How many of each kind of node a file has. Ours are named `ours.Product` and so on."""
    nodes = (x for graph in graphs_in(onnx.load(path).graph) for x in graph.node)
    return Counter("ours." * x.domain.startswith("warptune") + x.op_type for x in nodes)


def drawn(**shapes):
    rng = np.random.default_rng(2)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def signed(*shape):
    """Weights whose sums are of about unit size."""
    return np.random.default_rng(shape).normal(0, max(shape) ** -0.5, shape)


def assert_agree(original, folder, *examples, tolerance=1e-4):
    sessions = session(original), session(folder)
    for inputs in examples:
        for expected, got in zip(*(each.run(None, inputs) for each in sessions), strict=True):
            assert got.shape == expected.shape
            bound = tolerance * np.abs(expected).max(initial=0)
            np.testing.assert_allclose(got, expected, rtol=0, atol=bound)
