"""Where tuned kernels come from: a folder of bundles, or a service."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Protocol

from warptune._client import Client
from warptune._kernel import Kernel, load
from warptune.errors import InputError
from warptune.internal.bundle import Bundle
from warptune.operators.matching import Offer, breadth, serves
from warptune.operators.registry import operators
from warptune.workloads import Workload


class Source(Protocol):
    """`kind` is that of a device: `cpu` or `cuda`."""

    def best(self, workload: Workload, kind: str) -> Kernel | None: ...

    def ranged(self, workload: Workload, kind: str) -> list[Kernel]:
        """Those that are known to serve the workload at ranges of other sizes."""


@contextmanager
def open_source(source: Client | str | os.PathLike[str], target: str | None) -> Iterator[Source]:
    if isinstance(source, Client):
        yield _Service(source, target)
    elif isinstance(source, str) and source.startswith(("http://", "https://")):
        with Client(source) as client:
            yield _Service(client, target)
    elif Path(source).is_dir():
        yield _Folder(Path(source))
    else:
        raise InputError("source", f"{os.fspath(source)} is neither a folder nor a service's URL")


class _Service:
    def __init__(self, client: Client, target: str | None) -> None:
        self._client, self._target = client, target
        self._found: dict[tuple[Workload, str], Kernel | None] = {}

    def best(self, workload: Workload, kind: str) -> Kernel | None:
        if (workload, kind) not in self._found:
            found = self._client.lookup(workload, self._target or kind)
            self._found[workload, kind] = self._client.load(found) if found else None
        return self._found[workload, kind]

    def ranged(self, workload: Workload, kind: str) -> list[Kernel]:
        return []  # a lookup gives one record


class _Folder:
    def __init__(self, folder: Path) -> None:
        """Bundles of operators that are not installed are passed over."""
        manifests = {path: Bundle.read(path).manifest for path in sorted(folder.glob("*.wtk"))}
        offers = [
            (path, manifest.target["kind"], manifest.offer)
            for path, manifest in manifests.items()
            if manifest.workload_json["op"] in operators()
        ]
        self._offers = sorted(offers, key=lambda each: breadth(each[2].workload))
        self._load = cache(load)

    def best(self, workload: Workload, kind: str) -> Kernel | None:
        for path, made_for, offer in self._offers:
            if made_for == kind and serves(offer, workload):
                return self._load(path)
        return None

    def ranged(self, workload: Workload, kind: str) -> list[Kernel]:
        return [
            self._load(path)
            for path, made_for, offer in self._offers
            if made_for == kind and _serves_its_ranges(offer, workload)
        ]


def _serves_its_ranges(offer: Offer, workload: Workload) -> bool:
    ranges = offer.workload.dynamic
    return bool(ranges) and serves(offer, workload.canonical.model_copy(update=ranges))
