"""How long a lease lasts."""

from __future__ import annotations

import os

from warptune.errors import InputError


def lease_s() -> float:
    """How long a worker may be silent before its batches go to another."""
    text = os.environ.get("WARPTUNE_LEASE_S", "10")
    if not text.replace(".", "", 1).isdigit() or float(text) < 1:
        raise InputError("WARPTUNE_LEASE_S", f"{text!r} is not a number of seconds from 1 up")
    return float(text)
