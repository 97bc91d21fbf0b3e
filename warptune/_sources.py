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
from warptune.workloads import Range, Workload

Source = Callable[[Workload, str], Kernel | None]
"""From a workload and a kind of device, `cpu` or `cuda`, to its kernel if there is one."""

_FREE = ("algorithm", "constants", "max_error")  # they change the speed, and not what is computed


@contextmanager
def open_source(source: Client | str | os.PathLike[str], target: str | None) -> Iterator[Source]:
    if isinstance(source, Client):
        yield cache(partial(_from_service, source, target))
    elif isinstance(source, str) and source.startswith(("http://", "https://")):
        with Client(source) as client:
            yield cache(partial(_from_service, client, target))
    elif Path(source).is_dir():
        yield cache(
            partial(
                _from_folder,
                {path: Bundle.read(path) for path in sorted(Path(source).glob("*.wtk"))},
            )
        )
    else:
        raise InputError("source", f"{os.fspath(source)} is neither a folder nor a service's URL")


def _from_service(
    client: Client, target: str | None, workload: Workload, kind: str
) -> Kernel | None:
    found = client.lookup(workload, target or kind)
    return client.load(found) if found else None


def _from_folder(bundles: dict[Path, Bundle], workload: Workload, kind: str) -> Kernel | None:
    fit = [
        (len(bundle.manifest.workload.dynamic), path)
        for path, bundle in bundles.items()
        if bundle.manifest.target.get("kind") == kind
        and _serves(bundle.manifest.workload, workload)
    ]
    return load(min(fit)[1]) if fit else None


def _serves(have: Workload, want: Workload) -> bool:
    if have.op != want.op or have.error_bound > want.error_bound:
        return False
    return all(name in _FREE or _includes(value, getattr(want, name)) for name, value in have)


def _includes(have: object, want: object) -> bool:
    if not isinstance(have, Range) or not isinstance(want, Range | int):
        return have == want
    low, high = (want.min, want.max) if isinstance(want, Range) else (want, want)
    return have.min <= low and high <= have.max
