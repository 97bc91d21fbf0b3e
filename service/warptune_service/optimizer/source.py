"""Reads the model that is to be optimized, with its weights, its sizes and its examples."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo

from warptune.errors import InputError
from warptune_service.importers.onnx_model.axes import Axes
from warptune_service.importers.onnx_model.loading import Model, graphs_in, load
from warptune_service.importers.options import ModelOptions
from warptune_service.optimizer.examples import Examples, axes_for, random_examples, read_example
from warptune_service.optimizer.genai import CONFIG_FILE, GenAiFolder
from warptune_service.optimizer.replacement import OUR_DOMAIN
from warptune_service.optimizer.sessions import RuntimeFailure, Session


@dataclass(frozen=True)
class Source:
    path: Path  # of the ONNX file
    data_files: set[Path]
    model: Model
    axes: Axes
    examples: Examples
    genai: GenAiFolder | None

    def session(self) -> Session:
        try:
            return Session(self.path)
        except RuntimeFailure as failure:
            raise InputError(str(self.path), f"ONNX Runtime cannot open it: {failure}") from None

    def check_that_it_runs(self) -> None:
        """Before minutes are spent on tuning."""
        session = self.session()
        for label, inputs in self.examples.items():
            try:
                session.run(inputs)
            except RuntimeFailure as failure:
                advice = "give inputs that it takes with --example, or other sizes with --dim"
                raise InputError("model", f"fails on {label}: {failure}; {advice}") from None


def read_source(path: Path, options: ModelOptions, example_file: Path | None) -> Source:
    """`path` is an ONNX file, a folder with one, or a GenAI folder or its config."""
    path = path.parent if path.name == CONFIG_FILE else path
    genai = GenAiFolder(path) if (path / CONFIG_FILE).is_file() else None
    path = genai.model_path if genai else _onnx_file_in(path) if path.is_dir() else path
    model = load(path)
    if any(domain.startswith(f"{OUR_DOMAIN}.") for domain in model.opsets):
        raise InputError(str(path), "is optimized already: give the original model")
    data_files = _load_external_data(model, path)
    example = read_example(example_file, model) if example_file else {}
    axes = genai.axes(model, options) if genai else axes_for(model, options, example)
    if example_file:
        examples = {example_file.name: example}
    else:
        examples = genai.examples(model, axes) if genai else random_examples(model, axes)
    return Source(path, data_files, model, axes, examples, genai)


def _onnx_file_in(folder: Path) -> Path:
    files = sorted(folder.glob("*.onnx"))
    if len(files) != 1:
        cause = "several ONNX models: name one" if files else f"no {CONFIG_FILE} and no ONNX model"
        raise InputError(str(folder), f"is a folder with {cause}")
    return files[0]


def _load_external_data(model: Model, path: Path) -> set[Path]:
    """Gives the files that were read."""
    external = (each for each in _tensors(model) if each.data_location == each.EXTERNAL)
    try:
        files = {path.parent / ExternalDataInfo(each).location for each in external}
        onnx.load_external_data_for_model(model.proto, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(str(path), f"its external data cannot be read: {error}") from None
    return files


def _tensors(model: Model) -> Iterator[Any]:
    for graph in graphs_in(model.proto.graph):
        yield from graph.initializer
        yield from (each.t for node in graph.node for each in node.attribute if each.HasField("t"))
