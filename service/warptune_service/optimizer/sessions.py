"""Runs models in ONNX Runtime, and compares their outputs and their times."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from warptune.errors import WarptuneError
from warptune.internal.host import host_cpu
from warptune.internal.stalls import watch_for_stalls
from warptune_workers.timing import wait_for_spinning_threads

_ROUNDS, _FEWEST_ROUNDS = 5, 2
_LONG_TIMING_S = 6.0
_ONLY_FATAL_ERRORS = 4


class RuntimeFailure(WarptuneError):
    """ONNX Runtime could not open or run a model."""


class Session:
    """On as many threads as kernels are tuned for."""

    def __init__(self, model: Path | bytes, library: Path | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = host_cpu().threads
        options.log_severity_level = _ONLY_FATAL_ERRORS
        # Otherwise one session's threads would spin on the cores while the other is timed.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        onnxruntime.set_seed(0)  # so that random operators agree between two models
        with _as_failure():
            if library:
                options.register_custom_ops_library(str(library))
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """It takes what it needs of `inputs`."""
        with _as_failure():
            results = self._session.run(None, {name: inputs[name] for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions have no other common base
        raise RuntimeFailure(" ".join(str(error).split())) from error


def difference(got: Any, expected: Any) -> float:
    """The relative error in the 2-norm, or the share of the integers that differ.

    Of several results it is the largest. A NaN or an infinity must be where the other has it.
    """
    if isinstance(expected, dict):
        return difference([got[name] for name in expected], list(expected.values()))
    if isinstance(expected, list):
        errors = map(difference, got, expected) if len(got) == len(expected) else [math.inf]
        return max(errors, default=0.0)
    got, expected = np.asarray(got), np.asarray(expected)
    if got.shape != expected.shape:
        return math.inf
    if expected.dtype.kind != "f":
        return np.count_nonzero(got != expected) / max(expected.size, 1)
    finite = np.isfinite(expected)
    if not np.array_equal(got[~finite], expected[~finite], equal_nan=True):
        return math.inf
    got, expected = got[finite].astype(np.float64), expected[finite].astype(np.float64)
    error = float(np.linalg.norm(got - expected) / (np.linalg.norm(expected) or 1))
    return error if math.isfinite(error) else math.inf


class Timer:
    """`was_disturbed` says whether something else used the cores in every round of some timing."""

    def __init__(self) -> None:
        self.was_disturbed = False

    def times_us(self, calls: Sequence[Callable[[], object]], round_s: float) -> list[float]:
        """Each call's least time over a few interleaved rounds, since noise only adds time."""
        wait_for_spinning_threads()  # NumPy's, which have just compared the results
        best, start, was_quiet = [math.inf] * len(calls), time.perf_counter(), False
        for done in range(_ROUNDS):
            if done >= _FEWEST_ROUNDS and time.perf_counter() - start > _LONG_TIMING_S:
                break
            stalled = watch_for_stalls()
            best = [min(us, _least_us(x, round_s)) for us, x in zip(best, calls, strict=True)]
            was_quiet |= stalled() is None
        self.was_disturbed |= not was_quiet
        return best


def _least_us(call: Callable[[], object], round_s: float) -> float:
    moments = [time.perf_counter()]
    while moments[-1] - moments[0] < round_s:
        call()
        moments.append(time.perf_counter())
    return 1e6 * float(np.diff(moments).min())
