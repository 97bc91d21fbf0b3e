"""Overlapping calls and in-kernel counters, from Python and from the C export."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import warptune
from tests.compiler.kernels import GEMV, SIDE, gemv_arrays, split_gemv
from tests.emulator import raw
from tests.runtime.exporting import Export, call, exported
from tests.workers.harness import CUDA_TARGETS, GPU, target_of
from warptune.internal.bundle import Bundle
from warptune.internal.cuda.driver import check, cu
from warptune.internal.tensors import Memory
from warptune_compiler.build import package
from warptune_compiler.space import Schedule
from warptune_workers.backends import graphs

HOPPERS = ["emulator:sm_90", GPU]


@cache
def bundle_for(target, packs=False):
    device = target_of(target)
    function = split_gemv("counters", overlaps=device.capability >= 90, packs=packs)
    return package(function, GEMV, device, Schedule("split_gemv", {})).to_bytes()


def with_plan(data, change):
    bundle = Bundle.read(data)
    manifest = bundle.manifest.model_copy(update={"plans": (change(*bundle.manifest.plans),)})
    return replace(bundle, manifest=manifest).to_bytes()


class Operands:
    def __init__(self):
        raw.use_device()
        arrays, self.expected = gemv_arrays()
        self.a, self.b = raw.upload(arrays["a"][None]), raw.upload(arrays["b"])
        self.weights = arrays["b"]
        self.streams = [int(check(cu.cuStreamCreate(1))) for _ in range(2)]

    def new_out(self):
        return raw.upload(np.full((1, SIDE), np.nan, np.float32))

    def assert_right(self, out, expected=None):
        check(cu.cuCtxSynchronize())
        expected = self.expected if expected is None else expected
        np.testing.assert_array_equal(raw.download(out, np.float32)[0], expected)


def leftovers(size):
    """Workspaces that could pass for counters."""
    yield from (np.full(size, octet, np.uint8) for octet in (0, 1, 0xFF))
    for kind, count in ((np.uint32, 3), (np.uint64, 1), (np.uint64, 3)):
        yield np.full(size // kind().nbytes, count, kind).view(np.uint8)


def over_leftovers(data):
    x, kernel = Operands(), warptune.load(data)
    for leftover in leftovers(kernel.workspace_bytes()):
        out = x.new_out()
        kernel(a=x.a, b=x.b, out=out, workspace=raw.upload(leftover))
        x.assert_right(out)


def after_an_unfinished_call(data):
    """Only three of a tile's four blocks ran, so its counter was left one short."""

    def cut_short(plan):
        launch = plan.launches[0].model_copy(update={"blocks": 3})
        return plan.model_copy(update={"launches": (launch,)})

    x, kernel = Operands(), warptune.load(data)
    out, workspace = x.new_out(), raw.upload(np.zeros(kernel.workspace_bytes(), np.uint8))
    warptune.load(with_plan(data, cut_short))(a=x.new_out(), b=x.b, out=out, workspace=workspace)
    assert raw.download(workspace, np.uint8)[:16].any()
    kernel(a=x.a, b=x.b, out=out, workspace=workspace)
    x.assert_right(out)


def replayed_on_two_streams(data):
    x = Operands()
    layer, outs = warptune.load(data).bind(b=x.b), [x.new_out(), x.new_out()]
    replays = [
        graphs.capture(0, stream, [lambda s=stream, o=out: layer(a=x.a, out=o, stream=s)] * 2)
        for stream, out in zip(x.streams, outs, strict=True)
    ]
    for factor in (1, 2, 3):
        scaled = gemv_arrays()[0]["a"] * factor
        check(cu.cuMemcpyHtoD(x.a.pointer, scaled.ctypes.data, scaled.nbytes))
        check(cu.cuCtxSynchronize())
        for replay in replays:
            replay()
        for out in outs:
            x.assert_right(out, factor * x.expected)


@pytest.mark.parametrize("target", CUDA_TARGETS)
@pytest.mark.parametrize("use", [over_leftovers, after_an_unfinished_call, replayed_on_two_streams])
def test_counters_hold(use, target):
    call(target, use, bundle_for(target))


def chained(data):
    """Each call reads what the one before it writes."""
    x = Operands()
    layer, first, second = warptune.load(data).bind(b=x.b), x.new_out(), x.new_out()
    layer(a=x.a, out=first, stream=x.streams[0])
    layer(a=first, out=second, stream=x.streams[0])
    x.assert_right(second, x.weights @ x.expected)


def weights_from_the_call_before(data):
    x, kernel = Operands(), warptune.load(data)
    out, weights = x.new_out(), raw.upload(x.weights)
    kernel(a=x.a, b=x.b, out=Memory(weights.pointer, out.layout), stream=x.streams[0])
    kernel(a=x.a, b=weights, out=out, stream=x.streams[0])
    x.assert_right(out, np.vstack([x.expected, x.weights[1:]]) @ gemv_arrays()[0]["a"])


@pytest.mark.parametrize("target", HOPPERS)
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("use", [chained, weights_from_the_call_before])
def test_an_overlapping_call_sees_what_the_launch_before_it_wrote(use, packs, target):
    call(target, use, bundle_for(target, packs))


def repeated_from_c(path):
    x, kernel = Operands(), Export(path)
    for leftover in leftovers(kernel.workspace_bytes):
        outs, workspace = [x.new_out() for _ in range(3)], raw.upload(leftover)
        for ready, out in enumerate(outs):
            kernel(x.a, x.b, out, workspace, ready=ready)
        for out in outs:
            x.assert_right(out)


def rewritten_from_c(path):
    """The launch before writes the weights again, with the values that they had."""
    x, kernel = Operands(), Export(path)
    same = np.vstack([x.expected, x.weights[1:]])
    weights, out = raw.upload(same), x.new_out()
    own, other = (raw.upload(np.zeros(kernel.workspace_bytes, np.uint8)) for _ in range(2))
    kernel(x.a, weights, out, own)
    kernel(x.a, x.b, weights, other)
    kernel(x.a, weights, out, own, ready=1)
    x.assert_right(out, same @ gemv_arrays()[0]["a"])


@pytest.mark.parametrize("target", HOPPERS)
@pytest.mark.parametrize("packs", [False, True])
def test_an_export_waits_for_the_launch_before_it(target, packs, tmp_path):
    path = exported(target, bundle_for(target, packs), tmp_path)
    call(target, repeated_from_c, path)
    call(target, rewritten_from_c, path)
