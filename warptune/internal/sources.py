"""Where tuned kernels come from: a folder of bundles, or a service."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from warptune._client import Client
from warptune._kernel import Kernel, load
from warptune.errors import InputError
from warptune.internal.bundle import Bundle
from warptune.operators.matching import Offer, breadth, serves
from warptune.operators.registry import operators
from warptune.workloads import Workload

Source = Callable[[Workload, str], Kernel | None]
"""From a workload and a kind of device, `cpu` or `cuda`, to its kernel if there is one."""


@contextmanager
def open_source(source: Client | str | os.PathLike[str], target: str | None) -> Iterator[Source]:
    if isinstance(source, Client):
        yield cache(partial(_from_service, source, target))
    elif isinstance(source, str) and source.startswith(("http://", "https://")):
        with Client(source) as client:
            yield cache(partial(_from_service, client, target))
    elif Path(source).is_dir():
        yield cache(partial(_from_folder, _offers_in(Path(source))))
    else:
        raise InputError("source", f"{os.fspath(source)} is neither a folder nor a service's URL")


def _from_service(
    client: Client, target: str | None, workload: Workload, kind: str
) -> Kernel | None:
    found = client.lookup(workload, target or kind)
    return client.load(found) if found else None


def _offers_in(folder: Path) -> dict[Path, tuple[str, Offer]]:
    """Each bundle's kind of device and offer. Those of unknown operators are left out."""
    manifests = {path: Bundle.read(path).manifest for path in sorted(folder.glob("*.wtk"))}
    return {
        path: (manifest.target["kind"], manifest.offer)
        for path, manifest in manifests.items()
        if manifest.workload_json["op"] in operators()
    }


def _from_folder(
    offers: dict[Path, tuple[str, Offer]], workload: Workload, kind: str
) -> Kernel | None:
    fit = [
        (breadth(offer.workload), path)
        for path, (made_for, offer) in offers.items()
        if made_for == kind and serves(offer, workload)
    ]
    return load(min(fit)[1]) if fit else None
