"""Makes a model ready for its examples: tunes, compiles, compares and times it."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from textwrap import shorten

import torch
from torch.nn import Module

from warptune.quantization.quantizing import Precision
from warptune.torch import _records
from warptune.torch._comparing import Outcome, difference, run_example, tolerance_for
from warptune.torch._examples import Example, expected_calls, has_tokens, image_sizes, tensors_in
from warptune.torch._explaining import cost_of_watching
from warptune.torch._quantizing import Quantizer
from warptune.torch._running import Runner
from warptune.torch._survey import Survey
from warptune.torch._watching import drop

_MODEL_ROUND_S = 0.05
_NOISE = 1.05  # the model is taken to be slower only beyond this


class Preparation:
    """One call of `optimize` or `prepare`. Use it with gradients off, in eval mode."""

    def __init__(self, fast: Module, runner: Runner, examples: Sequence[Example]) -> None:
        self._fast, self._runner, self._examples = fast, runner, examples
        self._model, self._backend = runner.model, runner.backend
        self._name = type(self._model).__name__
        # No method, since Dynamo keeps the backend, which must not lead to the model.
        self._say = self._backend.say = partial(_say, self._name, time.monotonic())
        # An example that the model itself refuses raises its own error here.
        self._expected = {each: run_example(each, self._model) for each in examples}
        inputs = next((x.inputs[0] for x in self._expected.values() if x.inputs), None)
        self._takes_tokens = hasattr(self._model, "generate") or bool(inputs and has_tokens(inputs))
        is_audio = any(isinstance(each, torch.nn.Conv1d) for each in self._model.modules())
        calls = [each for outcome in self._expected.values() for each in outcome.inputs]
        runner.image_sizes |= set(map(image_sizes, calls)) - {()}
        self._backend.image_sizes_vary = is_audio or len(runner.image_sizes) > 1
        self._dynamic = self._takes_tokens or is_audio or len(examples) > 1
        for each in expected_calls(self._model, inputs):
            with suppress(Exception):  # they are guesses
                self._expected[each] = run_example(each, self._model)

    def compile(self, time_limit_s: float, precision: Precision | None = None) -> None:
        """Tunes what has no record, and compiles. After any failure, the original model runs."""
        if compiler := _missing_compiler():
            self._turn_off(f"there is no compiler named {compiler}")
            return
        try:
            if precision:
                self._say(f"measuring the effect of {precision}")
                self._backend.quantizer = Quantizer(self._model, self._examples[0], precision)
            with self._runner.preparing(self._dynamic):
                if time_limit_s:
                    self._tune(time_limit_s)
                why_wrong = self._check(self._expected)
        except Exception as error:
            logging.getLogger("warptune").debug("%s failed", self._name, exc_info=error)
            why_wrong = f"compiling raised {type(error).__name__}: {shorten(str(error), 500)}"
        if why_wrong:
            self._turn_off(why_wrong)
        elif self._backend.quantizer:
            self._backend.quantizer.measure(self._fast)

    def drop_originals(self) -> None:
        """Frees the parameters that only our kernels read. Tied embeddings, for one, stay."""
        parameters = self._only_packed()
        originals = [each.data for each in parameters]
        self._runner.has_dropped = True
        for each in parameters:
            drop(each)
        why_wrong = "compiling failed"
        try:
            with self._runner.preparing(self._dynamic):  # the parameters' strides have changed
                outcomes = {each: run_example(each, self._fast) for each in self._expected}
            why_wrong = self._difference(outcomes) or ""
        except Exception as error:
            why_wrong = shorten(str(error), 500)
        if why_wrong:
            for parameter, original in zip(parameters, originals, strict=True):
                parameter.data = original
            warnings.warn(
                f"The original weights were kept: without them, {why_wrong}", stacklevel=1
            )

    def time(self) -> None:
        """Times the first example, and goes back to the original model if that is faster."""
        runner, example = self._runner, self._examples[0]
        if runner.why_off:
            return
        results = tensors_in(self._expected[example].results)
        devices = (each.device for each in (*self._model.parameters(), *results))
        calls = [partial(example, each) for each in (self._model, self._fast)]
        timing = self._backend.chooser.timer.time(
            calls, next(devices, torch.device("cpu")), _MODEL_ROUND_S
        )
        before, after = runner.times_us = timing.times_us
        is_trusted = not timing.disturbance and not self._backend.settings.prefers_ours
        if after > _NOISE * before and is_trusted:
            self._turn_off(
                f"it took {before / 1000:.3g} ms on the example, "
                f"and the compiled one {after / 1000:.3g} ms"
            )

    def start_counting(self) -> None:
        """From here on, `explain` counts the calls: first the examples', and then the user's."""
        self._runner.unprepared.clear()
        for graph in self._backend.graphs:
            graph.calls = 0
        if cost := cost_of_watching(self._runner):
            self._say(cost)
        if not self._runner.why_off:
            for example in self._examples:
                example(self._fast)
            self._say("ready")

    def _tune(self, time_limit_s: float) -> None:
        """Runs the examples, which compiles them if no record is missing."""
        self._say("tracing")
        survey = self._backend.survey = Survey(self._takes_tokens)
        try:
            for example in self._surveyed:
                example(self._fast)
        finally:
            self._backend.survey, missing = None, survey.close()
        for target, counts in missing.items():
            self._say(f"tuning {len(counts)} workloads")
            _records.tune(counts, target, time_limit_s / len(missing), self._name)
            self._backend.chooser.forget_records()

    @property
    def _surveyed(self) -> list[Example]:
        """The examples, and the first expected call, which shows what `generate` adds.

        Every process surveys the same calls, or a second one would find more to tune.
        """
        return list(self._expected)[: len(self._examples) + 1]

    def _check(self, examples: Iterable[Example]) -> str | None:
        """Runs the examples, and says how a result differs from the original model's."""
        outcomes = {each: run_example(each, self._fast) for each in examples}
        differing = [each for each in outcomes if self._difference({each: outcomes[each]})]
        # A model with a state, or with random results, differs from itself too.
        again = {each: run_example(each, self._model) for each in differing}
        return self._difference(
            {each: outcomes[each] for each in again if not self._difference({each: again[each]})}
        )

    def _difference(self, outcomes: dict[Example, Outcome]) -> str | None:
        tolerance = tolerance_for(list(self._model.parameters()))
        found = (difference(got, self._expected[x], tolerance) for x, got in outcomes.items())
        if quantizer := self._backend.quantizer:
            found = (quantizer.difference(x, got, self._expected[x]) for x, got in outcomes.items())
        how = next(filter(None, found), None)
        return how and f"on an example, {how} in the compiled model"

    def _only_packed(self) -> list[torch.Tensor]:
        bindings = [each for graph in self._backend.graphs for each in graph.bindings]
        packed = {key for each in bindings for key in each.packed_bytes}
        packed -= {key for each in bindings for key in each.read}
        compiled = {each for region in self._runner.regions for each in region.modules()}
        for module in set(self._model.modules()) - compiled:
            packed -= set(map(id, module.parameters(recurse=False)))
        return [each for each in self._model.parameters() if id(each) in packed]

    def _turn_off(self, reason: str) -> None:
        self._runner.why_off = reason
        warnings.warn(f"Using the original model: {reason}.", stacklevel=1)


def _say(name: str, start: float, step: str) -> None:
    elapsed_s = time.monotonic() - start
    print(f"warptune: {name}: {step} ({elapsed_s:.0f} s)", file=sys.stderr, flush=True)


def _missing_compiler() -> str | None:
    """Our launcher needs one for C, and Inductor one for C++."""
    wanted = os.environ.get("CC", "cc"), os.environ.get("CXX", "g++")
    return next((each for each in wanted if not shutil.which(each)), None)
