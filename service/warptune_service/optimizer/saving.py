"""Writes the new model's files, all of them or none."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx.external_data_helper import set_external_data

from warptune_service.importers.onnx_model.loading import Model, graphs_in

_LEAST_EXTERNAL_BYTES = 1024  # shape inference needs the small tensors in the graph
_ALIGN = 64  # ONNX Runtime maps the data file, and reads each tensor where it lies


@contextmanager
def staging(output: Path) -> Iterator[Path]:
    """A folder whose files move to `output` if all goes well. Open sessions keep the old ones."""
    nearest = next(each for each in (output, *output.absolute().parents) if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".warptune-", dir=nearest) as name:
        yield Path(name)
        output.mkdir(parents=True, exist_ok=True)
        for each in list(Path(name).iterdir()):
            each.replace(output / each.name)


def save(model: Model, path: Path, has_data_file: bool) -> None:
    """With `has_data_file`, the large initializers move out of `model` and into that file.

    `onnx.save` would refuse if the working folder had a data file of the same name.
    """
    tensors = (each for graph in graphs_in(model.proto.graph) for each in graph.initializer)
    large = [x for x in tensors if has_data_file and len(x.raw_data) >= _LEAST_EXTERNAL_BYTES]
    data_file = path.with_name(f"{path.name}.data")
    for tensor in large:
        with data_file.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGN))
            set_external_data(tensor, data_file.name, file.tell(), file.write(tensor.raw_data))
        tensor.ClearField("raw_data")
    path.write_bytes(model.proto.SerializeToString())
