"""Writes the weights that go into a library. Layers with equal weights share one copy."""

from __future__ import annotations

import hashlib
from typing import IO

import numpy as np

from warptune.internal.dtypes import numpy_dtype
from warptune.internal.route import WORKSPACE_ALIGN
from warptune_service.optimizer.library.binding import BoundKernel
from warptune_service.optimizer.replacement import Tensors


class WeightFile:
    """`packed_bytes` is the memory that all of them take once a session has packed them."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.packed_bytes = file, 0
        self._places: dict[tuple[BoundKernel, bytes], dict[str, int]] = {}

    @property
    def digests(self) -> list[bytes]:
        return [digest for _, digest in self._places]

    def add(self, kernel: BoundKernel, weights: Tensors) -> dict[str, int]:
        """Gives the fields of a `wt_layer` that say where they are."""
        digest, parts = hashlib.sha256(), []
        for spec in kernel.weights:
            array = np.ascontiguousarray(weights[spec.name], numpy_dtype(spec.dtype))
            parts += [
                array.reshape(spec.shape_at({})).data,
                memoryview(bytes(-array.nbytes % WORKSPACE_ALIGN)),
            ]
            digest.update(array.data)
        if (key := (kernel, digest.digest())) not in self._places:
            self._places[key] = {
                "weights_number": len(self._places),
                "weights_at": self._file.tell(),
                "packed_at": self.packed_bytes,
            }
            self._file.writelines(parts)
            self.packed_bytes += kernel.packed_bytes
        return self._places[key]
