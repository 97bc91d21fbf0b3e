"""A repeated call on NumPy arrays runs in C, and is checked as strictly as the first."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import warptune
from tests.making import assert_close, bundle_of, matmul, problem, span
from warptune import InputError

WORKLOAD = matmul(span(4, 8), 8, 8, bias=True)


def repeated(**knobs):
    """A kernel that has been called once, and the tensors of that call."""
    inputs, expected = problem(WORKLOAD, m=8)
    kernel = warptune.load(bundle_of(WORKLOAD, "cpu", "cpu_matmul", **knobs).to_bytes())
    kernel = kernel.bind(b=inputs.pop("b"))
    tensors = {**inputs, "out": np.empty((1, 8, 8), np.float32)}
    kernel(**tensors)
    return kernel, tensors, expected


def python_calls(function):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names[1:]


def test_a_repeated_call_runs_no_other_python():
    kernel, tensors, expected = repeated(pack_a=False, pack_b="whole", rows=4)
    fresh = {name: array.copy() for name, array in tensors.items()}
    fresh["out"][:] = np.nan
    assert python_calls(lambda: kernel(**fresh)) == ["__call__"]
    assert_close(fresh["out"], expected, WORKLOAD)


def test_threads_that_alternate_between_sizes_each_get_their_own_result():
    kernel, tensors, expected = repeated(pack_a=True)

    def work(m):
        a, out = tensors["a"][:, :m].copy(), np.empty((1, m, 8), np.float32)
        for _ in range(200):
            out[:] = np.nan
            assert kernel(a=a, bias=tensors["bias"], out=out) is out
            assert_close(out, expected[:, :m], WORKLOAD)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, (4, 8, 8)))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda t: {"a": t["a"].view(np.int32)}, "a"),
        (lambda t: {"a": t["a"].swapaxes(1, 2)}, "a"),
        (lambda t: {"a": t["a"].reshape(2, 4, 8)}, "a"),
        (lambda t: {"a": np.zeros(257, np.uint8)[1:].view(np.float32).reshape(1, 8, 8)}, "a"),
        (lambda t: {"a": t["a"].tolist()}, "a"),
        (lambda t: {"bias": None}, "bias"),
        (lambda t: {"b": t["a"]}, "b"),
        (lambda t: {"out": t["a"]}, "out"),
        (lambda t: {"out": np.frombuffer(bytes(256), np.float32).reshape(1, 8, 8)}, "out"),
        (lambda t: {"stream": 0}, "stream"),
        (lambda t: {"workspace": t["a"]}, "workspace"),
    ],
)
def test_a_bad_call_after_a_good_one_is_refused(change, field):
    kernel, tensors, _ = repeated(pack_a=True)
    with pytest.raises(InputError) as caught:
        kernel(**{**tensors, **change(tensors)})
    assert caught.value.field == field
