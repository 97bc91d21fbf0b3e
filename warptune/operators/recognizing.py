"""Names an activation from its values, since frameworks spell each one in many ways."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptune.operators.fused import ACTIVATIONS, Activation

# The large ones tell a clip from a relu.
SAMPLES = np.array([*np.linspace(-8, 8, 65), -1e6, 100, 1e6], np.float32)


def recognize_activation(results: NDArray[Any], tolerance: float) -> Activation | None:
    """The one nearest to these results on `SAMPLES`, if it is within the tolerance."""
    samples = SAMPLES.astype(np.float64)
    errors = {
        name: np.max(np.abs(results - function(samples)) / np.maximum(np.abs(samples), 1))
        for name, function in ACTIVATIONS.items()
    }
    name = min(errors, key=lambda each: errors[each])
    return name if name != "none" and errors[name] < tolerance else None
