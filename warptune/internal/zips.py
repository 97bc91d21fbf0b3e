"""Reads zip files in bounded memory, whatever their headers claim."""

from __future__ import annotations

import zipfile

from warptune.internal.integers import byte_size

# Python's other decompressors cannot be told to stop at a size.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class TooLarge(ValueError):
    """Something unpacks to more than its limit."""


def unpacked_bytes(archive: zipfile.ZipFile) -> int:
    """The size of all entries, from the zip's directory. `read_entry` gives no more than that."""
    return sum(entry.file_size for entry in archive.infolist())


def require_within(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise TooLarge(f"{what} unpacks to {byte_size(size)}, and the limit is {byte_size(limit)}")


def read_entry(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    entry = archive.getinfo(name)
    require_within(name, entry.file_size, limit)
    if entry.compress_type not in _METHODS:
        raise ValueError(f"{name} is compressed by another method than deflate")
    with archive.open(entry) as file:
        return file.read(entry.file_size + 1)  # with no size, all is inflated before it is cut
