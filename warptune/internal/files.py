"""Reads files within a limit, and JSON as any editor saves it. Writes files whole or not at all."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from warptune.errors import InputError
from warptune.internal.integers import byte_size

MAX_JSON_BYTES = 128 << 20


def read_bytes(path: str | os.PathLike[str], limit: int) -> bytes:
    """A file's contents. Raises `InputError` if it cannot be read, or is larger than `limit`."""
    try:
        with Path(path).open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe, which may have no end
            if size <= limit and len(data := file.read(limit + 1)) <= limit:
                return data
    except OSError as error:
        raise InputError(os.fspath(path), error.strerror or "cannot be read") from None
    raise InputError(os.fspath(path), f"is larger than the limit of {byte_size(limit)}")


def read_json(path: str | os.PathLike[str]) -> Any:
    return parse_json(read_bytes(path, MAX_JSON_BYTES), os.fspath(path))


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
