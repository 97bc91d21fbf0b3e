"""Reads JSON files as editors on any system save them."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from warptune.errors import InputError


def read_json(path: str | os.PathLike[str]) -> Any:
    name = os.fspath(path)
    try:
        # From bytes, json finds the encoding itself: UTF-8, -16 or -32, with or without a BOM.
        return json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(name, error.strerror or "cannot be read") from None
    except json.JSONDecodeError as error:
        raise InputError(name, f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(name, f"line {line}: is not UTF-8 or UTF-16 text") from None
    except RecursionError:
        raise InputError(name, "is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(name, "is given twice, with different values")
    return found
