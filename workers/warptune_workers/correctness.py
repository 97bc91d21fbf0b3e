"""The checks that a kernel passes before it is timed."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from warptune import Kernel
from warptune.errors import WarptuneError
from warptune.internal.dtypes import numpy_dtype
from warptune.internal.integers import cdiv, round_up
from warptune.operators.workload import Exact
from warptune.workloads import Workload
from warptune_compiler.buckets import Bucket
from warptune_workers.backends.backend import Call, DeviceBackend, Tensor
from warptune_workers.capacity import every_size
from warptune_workers.child import deadline
from warptune_workers.deviation import Deviation, deviation, sum_of_squares
from warptune_workers.reference.cases import ALIGNED_ELEMENTS, CheckCase, make_cases, redraw
from warptune_workers.reference.inputs import Sizes
from warptune_workers.timing import Sampler

POOLED_ELEMENTS = 1024

_ELEMENT_BOUND = 10  # times the error bound, times the reference's root mean square
_IMPRECISE = 5  # times the default bound: up to here, rounding explains an error
_NAN = 0xFF  # in every dtype
_HUGE = 0x7B  # a second poison, which relu does not turn into zero as it may a NaN
_TIMING_PATIENCE = 4  # a round is many launches


class WrongResult(WarptuneError):
    """`harmless`: only the precision fell short, so the kernel has not trampled on memory."""

    def __init__(self, message: str, error: float | None = None, harmless: bool = False) -> None:
        super().__init__(message)
        self.error = error if error is not None and math.isfinite(error) else None
        self.harmless = harmless


@dataclass(frozen=True)
class _Case:
    """A case, placed on the device."""

    size: Sizes
    inputs: Mapping[str, Tensor]
    answer: Exact
    held: object  # the answer, where the backend compares
    squares: float

    @property
    def label(self) -> str:
        sizes = ", ".join(f"{name}={extent}" for name, extent in self.size.items())
        return f"at {sizes}: " if sizes else ""


class _Redraws:
    """Further launches on other inputs, for a result too small to have a stable error."""

    def __init__(
        self, backend: DeviceBackend, workload: Workload, case: _Case, missing: int, seed: int
    ) -> None:
        self._backend, self._workload, self._size = backend, workload, case.size
        drawn = redraw(workload.with_sizes(case.size), cdiv(missing, case.answer.size), seed)
        arrays = {name: backend.upload(array, skewed=False) for name, array in drawn.arrays.items()}
        shapes = {spec.name: spec.shape_at(case.size) for spec in workload.inputs}
        self._inputs = [
            {
                name: backend.window(arrays[name], start, shapes[name])
                for name, start in starts.items()
            }
            for starts in drawn.starts
        ]
        self.answers = drawn.answers
        self.squares = sum_of_squares(drawn.answers)

    def deviation(self, kernel: Kernel, hang_s: float) -> Deviation:
        backend, shape, size = self._backend, self.answers.shape[1:], self.answers[0].size
        pitch = round_up(size, ALIGNED_ELEMENTS)
        outs = backend.scratch((len(self._inputs) * pitch,), self._workload.output.dtype, _NAN)
        workspace = backend.workspace(_workspace_bytes(kernel, self._workload, self._size), _NAN)
        for draw, inputs in enumerate(self._inputs):
            with deadline(hang_s):
                out = backend.window(outs.tensor, draw * pitch, shape)
                kernel(**inputs, out=out, workspace=workspace.tensor)
                backend.synchronize()
        return deviation(backend.read(outs.tensor).reshape(-1, pitch)[:, :size], self.answers)


class CorrectnessCheck:
    """The inputs and references of one bucket, made once and put to every candidate."""

    def __init__(
        self, backend: DeviceBackend, bucket: Bucket, seed: int, hang_s: float | None = None
    ) -> None:
        self._backend, self._workload, self._timed = backend, bucket.workload, bucket.timed
        sizes = sorted(every_size(bucket), key=lambda size: self._at(size).flops)
        self._hang_s = hang_s or backend.patience_s(self._at(sizes[-1]))
        self._real = self._place(
            sizes, make_cases(self._workload, sizes, "real", seed), skewed=False
        )
        integers = make_cases(self._workload, sizes, "integer", seed)
        if self._workload.is_exact_on_integers:
            for case in integers:
                self._round(case.answer)
        self._integer = self._place(sizes, integers, skewed=True)
        self._pools = _pooled(self._real)
        missing = POOLED_ELEMENTS - sum(case.answer.size for case in self._real)
        largest = self._pools[-1][-1]
        self._redraws = (
            _Redraws(backend, self._workload, largest, missing, seed) if missing > 0 else None
        )

    def check(self, kernel: Kernel, exact: bool) -> float:
        """The kernel's largest error at any size. Raises `WrongResult`."""
        if exact:
            for case in self._integer:
                self._check_integers(kernel, case)
        return max(self._check_reals(kernel, pool) for pool in self._pools)

    def workspace_bytes(self, kernel: Kernel) -> int:
        """The largest workspace that the kernel asks for at any checked size."""
        return max(_workspace_bytes(kernel, self._workload, case.size) for case in self._real)

    def samplers(self, kernel: Kernel) -> list[Sampler]:
        """One for each timed size, with the workload's constants bound."""
        cases = [case for case in self._real if case.size in self._timed]
        with deadline(_TIMING_PATIENCE * self._hang_s):
            samplers = [self._backend.sampler(self._call(kernel, case)) for case in cases]
        return [self._watched(sampler) for sampler in samplers]

    def _watched(self, sampler: Sampler) -> Sampler:
        def sample(seconds: float) -> float:
            with deadline(_TIMING_PATIENCE * self._hang_s):
                return sampler(seconds)

        return sample

    def _at(self, size: Sizes) -> Workload:
        return self._workload.with_sizes(size)

    def _round(self, answer: Exact) -> None:
        """Round in place to the result's type, by way of float32, as a kernel does."""
        answer[...] = answer.astype(np.float32).astype(numpy_dtype(self._workload.output.dtype))

    def _place(
        self, sizes: Sequence[Sizes], cases: Sequence[CheckCase], *, skewed: bool
    ) -> list[_Case]:
        arrays = {id(array): array for each in cases for array in each.inputs.values()}
        placed = {key: self._backend.upload(array, skewed=skewed) for key, array in arrays.items()}
        return [
            _Case(
                size,
                {name: placed[id(array)] for name, array in each.inputs.items()},
                each.answer,
                self._backend.hold(each.answer),
                sum_of_squares(each.answer),
            )
            for size, each in zip(sizes, cases, strict=True)
        ]

    def _call(self, kernel: Kernel, case: _Case) -> Call:
        return Call(kernel, self._workload, case.size, case.inputs)

    def _run(self, kernel: Kernel, case: _Case, poison: int, *, bound: bool = False) -> Tensor:
        call = self._call(kernel, case)
        with deadline(self._hang_s):
            kernel, inputs = call.bound() if bound else (kernel, call.inputs)
            out = self._backend.scratch(case.answer.shape, self._workload.output.dtype, poison)
            workspace = self._backend.workspace(
                _workspace_bytes(kernel, self._workload, case.size), poison
            )
            kernel(**inputs, out=out.tensor, workspace=workspace.tensor)
            self._backend.synchronize()
        for name, buffer in (("its result", out), ("its workspace", workspace)):
            if not buffer.intact():
                raise WrongResult(f"{case.label}the kernel wrote outside {name}")
        return out.tensor

    def _check_integers(self, kernel: Kernel, case: _Case) -> None:
        """A tolerance would pass a kernel that drops one term of a long sum. This does not."""
        allowed, demand = 0.0, "small integers must give the exact result"
        if not self._workload.is_exact_on_integers:
            rms = max(1.0, math.sqrt(case.squares / case.answer.size))
            allowed = _ELEMENT_BOUND * self._workload.default_error_bound * rms
            demand = "the result must hold for large values"
        out = self._run(kernel, case, _HUGE)
        if self._backend.deviation(out, case.held).worst > allowed:
            raise WrongResult(f"{case.label}{demand}, but {self._locate(out, case, allowed)}")

    def _check_reals(self, kernel: Kernel, pool: Sequence[_Case]) -> float:
        outs = [self._run_twice(kernel, case) for case in pool]
        offs = [
            self._backend.deviation(out, case.held) for out, case in zip(outs, pool, strict=True)
        ]
        total, squares = sum(offs, Deviation()), sum(case.squares for case in pool)
        count = sum(case.answer.size for case in pool)
        if self._redraws:
            total += self._redraws.deviation(kernel, self._hang_s)
            squares, count = squares + self._redraws.squares, count + self._redraws.answers.size
        error, bound = total.relative_to(squares), self._workload.error_bound
        allowed = _ELEMENT_BOUND * bound * math.sqrt(squares / count)
        if error <= bound and total.worst <= allowed:
            return error
        worst = max(range(len(pool)), key=lambda index: offs[index].worst)
        message = f"{pool[worst].label}the error is {error:.2g}, against a bound of {bound:.2g}"
        if offs[worst].worst > allowed:
            message += f"; {self._locate(outs[worst], pool[worst], allowed)}"
        elif total.worst > allowed:
            message += f"; an element is off by {total.worst:.2g}"
        raise WrongResult(message, error, error < _IMPRECISE * self._workload.default_error_bound)

    def _run_twice(self, kernel: Kernel, case: _Case) -> Tensor:
        """The second call differs in all that must not matter: the poison, and what is bound."""
        first = self._run(kernel, case, _NAN)
        second = self._run(kernel, case, _HUGE, bound=True)
        if self._backend.identical(first, second):
            return first
        other = self._backend.read(second).astype(np.float64)
        names = ", ".join(self._workload.constants) or "nothing"
        differences = _differences(self._backend.read(first), other, 0.0)
        raise WrongResult(
            f"{case.label}a second launch, with {names} bound, must agree bit for bit, but "
            f"{differences} (a race, or memory that nothing wrote)"
        )

    def _locate(self, out: Tensor, case: _Case, allowed: float) -> str:
        return _differences(self._backend.read(out), case.answer, allowed)


def _workspace_bytes(kernel: Kernel, part: Workload, size: Sizes) -> int:
    """A kernel for a whole range also asks for the sizes that this bucket fixes."""
    sizes = {name: size.get(name, getattr(part, name)) for name in kernel.workload.dynamic}
    return kernel.workspace_bytes(**sizes)


def _differences(result: np.ndarray[Any, Any], expected: Exact, allowed: float) -> str:
    with np.errstate(invalid="ignore"):
        wrong = ~(np.abs(result.astype(np.float64) - expected) <= allowed)
    if not wrong.any():
        return "zeros differ in sign"
    first = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    values = f"out{list(first)} is {float(result[first]):.6g}, not {expected[first]:.6g}"
    return f"{wrong.sum()} of {wrong.size} elements are off: {values}"


def _pooled(cases: Sequence[_Case]) -> list[list[_Case]]:
    """Group the cases so that each error is taken over enough elements to be stable."""
    pools: list[list[_Case]] = []
    pending: list[_Case] = []
    for case in sorted(cases, key=lambda case: case.answer.size):
        pending.append(case)
        if sum(member.answer.size for member in pending) >= POOLED_ELEMENTS:
            pools.append(pending)
            pending = []
    return [*pools[:-1], pools[-1] + pending] if pools else [pending]
