"""Tells a model's file from a file of workloads, and extracts it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from warptune.api import JobItem
from warptune.errors import InputError, WarptuneError
from warptune.internal.files import read_json
from warptune.workloads import parse_workload
from warptune_service.importers.extraction import Batch, Extraction
from warptune_service.importers.llama import extract_llama


def extract(path: Path, dtype: str | None = None, batch: str | None = None) -> Extraction | None:
    """None if the file is no model."""
    sizes = _batch(batch)
    dtype = dtype and parse_workload({"op": "gemv", "n": 1, "k": 1, "dtype": dtype}).dtype
    if path.suffix.lower() == ".onnx":
        try:
            from warptune_service.importers.onnx_graph import extract_onnx
        except ImportError:
            raise WarptuneError("ONNX models need onnx: pip install 'warptune[onnx]'") from None
        return extract_onnx(path, dtype, sizes)
    data = read_json(path)
    if isinstance(data, dict) and "op" not in data:
        if data.keys() & {"hidden_size", "model_type", "architectures", "text_config"}:
            return extract_llama(data, dtype, sizes)
        if "items" in data and not (dtype or batch):
            return _extracted(data["items"])
    if dtype or batch:
        raise InputError(
            "dtype" if dtype else "batch", "applies only to a model; a workload states its own"
        )
    return None


def _extracted(items: Any) -> Extraction:
    """What `extract --json` printed, perhaps edited since."""
    if not isinstance(items, list):
        raise InputError("items", "must be a list")
    found = Extraction()
    for item in map(JobItem.model_validate, items):
        found.counts[item.workload] += item.weight  # type: ignore[assignment]
    return found


def _batch(text: str | None) -> Batch | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})(?:(?:\.\.|-|:)(\d{1,9}))?\s*", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise InputError("batch", f"{text!r} is not a size such as 4, or a range such as 1..16")
    return {"min": int(match[1]), "max": int(match[2])} if match[2] else int(match[1])
