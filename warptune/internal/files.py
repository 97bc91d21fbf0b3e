"""Reads JSON as editors on any system save it, and writes files whole or not at all."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from warptune.errors import InputError


def read_json(path: str | os.PathLike[str]) -> Any:
    try:
        return parse_json(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise InputError(os.fspath(path), error.strerror or "cannot be read") from None


def parse_json(data: bytes, name: str) -> Any:
    try:
        # From bytes, json finds the encoding itself: UTF-8, -16 or -32, with or without a BOM.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(name, f"line {error.lineno}, column {error.colno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(name, f"line {line}: is not UTF-8 or UTF-16 text") from None
    except RecursionError:
        raise InputError(name, "is nested too deeply") from None
    except ValueError:
        raise InputError(name, "has a number with too many digits") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, or a pipe
        with path.open("wb") as file:
            yield file
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise InputError(name, "is given twice, with different values")
        found[name] = value
    return found
