import io
import json
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warptune
from tests.making import assert_close, bundle_of, conv, gemv, matmul, problem, span
from warptune import BundleError, InputError
from warptune.internal.bundle import Bundle
from warptune.internal.host import can_run

WORKLOAD = matmul(5, 6, 7, bias=True)


@pytest.fixture
def kernel():
    return warptune.load(bundle_of(WORKLOAD).to_bytes())


def test_a_call_returns_or_fills_its_result(kernel):
    inputs, expected = problem(WORKLOAD)
    assert_close(kernel(**inputs), expected, WORKLOAD)
    out, workspace = np.empty((1, 5, 6), np.float32), np.empty(kernel.workspace_bytes(), np.uint8)
    assert kernel(**inputs, out=out, workspace=workspace) is out
    assert_close(out, expected, WORKLOAD)


def test_the_result_follows_a_in_leaving_the_batch_out(kernel):
    inputs, _ = problem(WORKLOAD)
    assert kernel(**{**inputs, "a": inputs["a"][0]}).shape == (5, 6)
    assert kernel(**{**inputs, "b": inputs["b"][0]}).shape == (1, 5, 6)


def test_any_input_can_be_bound_and_is_then_copied(kernel):
    inputs, expected = problem(WORKLOAD)
    partly = kernel.bind(a=inputs["a"])
    wholly = partly.bind(b=inputs["b"], bias=inputs["bias"])
    inputs["a"][:] = 0
    assert (partly.inputs, wholly.inputs) == (("b", "bias"), ())
    assert_close(wholly(), expected, WORKLOAD)


def test_binding_makes_the_weight_transform_once():
    workload = conv(8, 16, 16, "float32", algorithm="winograd", batch=span(1, 5))
    kernel, (inputs, expected) = (
        warptune.load(bundle_of(workload).to_bytes()),
        problem(workload, batch=3),
    )
    layer = kernel.bind(w=inputs["w"])
    assert {launch.kernel for each in layer._plans for launch in each.plan.launches} == {"convolve"}
    assert layer.workspace_bytes(batch=3) < kernel.workspace_bytes(batch=3)
    np.testing.assert_array_equal(layer(x=inputs["x"]), kernel(**inputs))
    assert_close(layer(x=inputs["x"]), expected, workload)


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"a": x["a"].astype(np.float64)}, "a: must be float32, not float64"),
        (lambda x: {"a": x["a"].astype(">f4")}, "a: must be float32, not >f4"),
        (lambda x: {"b": x["b"][:, :5]}, r"b: must have the shape \[1, 6, 7\], not \[1, 5, 7\]"),
        (lambda x: {"b": np.asfortranarray(x["b"])}, "b: is not contiguous"),
        (lambda x: {"b": misaligned(x["b"])}, "b: must be aligned"),
        (lambda x: {"bias": None}, "bias: is required"),
        (lambda x: {"bias": [0.0] * 6}, "bias: must be a NumPy array"),
        (lambda x: {"w": x["b"]}, "w: is not an input; this kernel takes a, b, bias"),
        (lambda x: {"out": x["b"].ravel()[:30].reshape(5, 6)}, "out: overlaps b"),
        (
            lambda x: {"out": np.frombuffer(bytes(120), np.float32).reshape(5, 6)},
            "out: is read-only",
        ),
        (lambda x: {"workspace": np.empty(1, np.uint8)}, "workspace: must be uint8, of at least"),
        (lambda x: {"stream": 0}, "stream: a CPU kernel takes none"),
    ],
)
def test_a_mismatch_is_refused_even_after_a_good_call(kernel, change, message):
    inputs, _ = problem(WORKLOAD)
    kernel(**inputs)
    with pytest.raises(InputError, match=message):
        kernel(**{**inputs, **change(inputs)})


def test_threads_may_share_a_kernel():
    workload = gemv(span(1, 4), 64, 512, "float32", ("mlc", 32))
    kernel = warptune.load(bundle_of(workload).to_bytes())

    def work(m):
        inputs, expected = problem(workload, seed=m, m=m)
        for _ in range(100):
            assert_close(kernel(**inputs), expected, workload)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 5)))


def tampered(change):
    """A bundle after `change` has had its files, with the manifest parsed."""
    with zipfile.ZipFile(io.BytesIO(bundle_of(WORKLOAD).to_bytes())) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["manifest.json"] = json.loads(files["manifest.json"])
    change(files)
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content if isinstance(content, bytes) else json.dumps(content))
    return data.getvalue()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda files: files.update({"kernel.so": files["kernel.so"] + b"!"}),
            "kernel.so has a bad checksum",
        ),
        (lambda files: files.pop("kernel.so"), "kernel.so is missing"),
        (lambda files: files.pop("manifest.json"), "it has no manifest.json"),
        (lambda files: files["manifest.json"].update(format_version=3), "newer format version 3"),
        (lambda files: files["manifest.json"].pop("plans"), "plans: is required"),
        (
            lambda files: files["manifest.json"]["plans"][0]["launches"][0].update(blocks=99),
            "manifest.json has a bad checksum",
        ),
    ],
)
def test_an_unsound_bundle_is_refused_with_the_cause(change, message):
    with pytest.raises(BundleError, match=message):
        warptune.load(tampered(change))


def test_a_bundle_for_another_instruction_set_is_refused():
    bundle, foreign = bundle_of(WORKLOAD), "sse2" if can_run("neon") else "neon"
    m = bundle.manifest
    other = type(bundle).create(
        m.workload,
        m.traits,
        {**m.target, "isa": foreign},
        m.schedules,
        m.plans,
        m.provenance,
        bundle.files,
    )
    with pytest.raises(BundleError, match=f"the bundle needs {foreign}, and this CPU"):
        warptune.load(other.to_bytes())


def test_what_is_no_bundle_is_refused(tmp_path):
    with pytest.raises(BundleError, match="not a bundle"):
        warptune.load(bundle_of(WORKLOAD).to_bytes()[:-30])
    with pytest.raises(BundleError, match=r"cannot read .*missing"):
        warptune.load(tmp_path / "missing.wtk")


def test_any_damage_to_a_bundle_raises_bundle_error():
    """Each byte of the zip's headers in turn: some select bzip2 or LZMA, with their own errors."""
    data = bundle_of(WORKLOAD).to_bytes()
    directory, refused = data.index(b"PK\x01\x02"), 0
    for at in (*range(64), *range(directory, len(data))):
        for value in (0, 12, 14, 255):
            try:
                Bundle.read(data[:at] + bytes([value]) + data[at + 1 :])
            except BundleError:
                refused += 1
    assert refused > 200


FORKING = """
import os, signal, sys, numpy as np, warptune
kernel, x = warptune.load(sys.argv[1]), np.ones((256, 256), np.float32)
kernel(a=x, b=x)
child = os.fork()
signal.alarm(60)
assert (kernel(a=x, b=x) == 256).all()
sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_can_call_a_kernel_that_its_parent_has_called(tmp_path):
    bundle = bundle_of(matmul(256, 256, 256), '{"kind": "cpu", "threads": 2}')
    assert b"omp parallel" in bundle.files["kernel.c"]
    (tmp_path / "k.wtk").write_bytes(bundle.to_bytes())
    subprocess.run([sys.executable, "-c", FORKING, tmp_path / "k.wtk"], check=True)
