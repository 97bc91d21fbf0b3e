"""Tells a model's file from a file of workloads, and extracts it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from warptune.api import JobItem
from warptune.errors import InputError, WarptuneError
from warptune.internal.files import read_json
from warptune_service.importers.extraction import Extraction
from warptune_service.importers.huggingface.attention import CONTEXT
from warptune_service.importers.huggingface.checkpoint import extract_checkpoint
from warptune_service.importers.options import ModelOptions

_CONFIG_FIELDS = {"hidden_size", "model_type", "architectures", "text_config"}


class _Listing(BaseModel):
    """What `extract --json` printed, perhaps edited since."""

    items: list[JobItem]
    multiply_adds: float = 0
    uncounted: set[str] = set()


def extract(path: Path, options: ModelOptions) -> Extraction | None:
    """None if the file is no model. A model without a workload is an error."""
    found = _read(_model_in(path) if path.is_dir() else path, options)
    if found is not None and not found.counts:
        raise InputError(str(path), "; ".join(["has no workload", *found.skipped_notes()]))
    return found


def _model_in(folder: Path) -> Path:
    if (folder / "config.json").is_file():
        return folder / "config.json"
    graphs = sorted(folder.glob("*.onnx"))
    if len(graphs) != 1:
        cause = "several ONNX models: name one" if graphs else "no config.json and no ONNX model"
        raise InputError(str(folder), f"is a folder with {cause}")
    return graphs[0]


def _read(path: Path, options: ModelOptions) -> Extraction | None:
    if path.suffix.lower() == ".onnx":
        options.refuse_all_but(
            "dtype", "batch", "dim", "fuse", "quantize", because="applies only to a config.json"
        )
        return _read_onnx(path, options)
    data = read_json(path)
    is_object = isinstance(data, dict) and "op" not in data
    if is_object and data.keys() & _CONFIG_FIELDS:
        if options.dim.keys() - {CONTEXT}:
            raise InputError("dim", f"a config has only {CONTEXT}; --batch sets its rows")
        return extract_checkpoint(path, data, options)
    options.refuse_all_but(because="applies only to a model; a workload states its own")
    return _read_listing(data) if is_object and "items" in data else None


def _read_onnx(path: Path, options: ModelOptions) -> Extraction:
    try:
        from warptune_service.importers.onnx_model.extracting import extract_onnx
    except ImportError as error:
        raise WarptuneError(
            f"ONNX models need {error.name}: pip install 'warptune[onnx]'"
        ) from None
    return extract_onnx(path, options)


def _read_listing(data: Any) -> Extraction:
    listing = _Listing.model_validate(data)
    found = Extraction(multiply_adds=listing.multiply_adds, uncounted=listing.uncounted)
    for item in listing.items:
        found.counts[item.workload] += item.weight  # type: ignore[assignment]
    return found
