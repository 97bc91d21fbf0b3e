"""The bundle format: a zip of a manifest, generated source and compiled code."""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warptune.errors import BundleError, InputError
from warptune.internal import zips
from warptune.internal.files import read_bytes
from warptune.internal.normalize import first_problem
from warptune.internal.plan import Plan
from warptune.operators.matching import Offer
from warptune.operators.signature import Signature
from warptune.operators.workload import KernelTraits
from warptune.workloads import Workload, parse_workload

FORMAT_VERSION = 2
MAX_BUNDLE_BYTES = 128 << 20  # as a file, and unpacked
_MANIFEST = "manifest.json"
_SEAL = "manifest_checksum"


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True, defer_build=True)

    format_version: int
    workload_json: dict[str, Any] = Field(alias="workload")
    signature: Signature
    traits: KernelTraits
    target: dict[str, Any]
    schedules: tuple[dict[str, Any], ...]  # one for each bucket
    plans: tuple[Plan, ...]
    provenance: dict[str, Any]
    checksums: dict[str, str]  # SHA-256, of every other file

    @property
    def workload(self) -> Workload:
        """Raises `InputError` if its operator is not installed."""
        return parse_workload(self.workload_json)

    @property
    def offer(self) -> Offer:
        return Offer(self.workload, self.traits)


class Code(NamedTuple):
    """All that a launcher needs of a bundle."""

    target: Mapping[str, Any]
    plans: Sequence[Plan]
    files: Mapping[str, bytes]


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    files: Mapping[str, bytes]

    @property
    def code(self) -> Code:
        return Code(self.manifest.target, self.manifest.plans, self.files)

    @staticmethod
    def create(
        workload: Workload,
        traits: KernelTraits,
        target: Mapping[str, Any],
        schedules: Sequence[dict[str, Any]],
        plans: Sequence[Plan],
        provenance: dict[str, Any],
        files: Mapping[str, bytes],
    ) -> Bundle:
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            workload=workload.to_json(),
            signature=workload.signature,
            traits=traits,
            target=dict(target),
            schedules=tuple(schedules),
            plans=tuple(plans),
            provenance=provenance,
            checksums={name: _checksum(data) for name, data in sorted(files.items())},
        )
        return Bundle(manifest, dict(files))

    def with_error(self, error: float | None) -> Bundle:
        """The same code, with its measured error noted, which a folder's lookup then goes by."""
        traits = replace(self.manifest.traits, error=error)
        return Bundle(self.manifest.model_copy(update={"traits": traits}), self.files)

    def to_bytes(self) -> bytes:
        """Equal bundles give equal bytes."""
        fields = self.manifest.model_dump(mode="json")
        manifest = json.dumps({**fields, _SEAL: _seal(fields)}, indent=1).encode()
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as archive:
            for name, content in [(_MANIFEST, manifest), *sorted(self.files.items())]:
                entry = zipfile.ZipInfo(name)
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, content, zipfile.ZIP_DEFLATED, compresslevel=1)
        return data.getvalue()

    @staticmethod
    def read(source: bytes | str | os.PathLike[str]) -> Bundle:
        files = _unzip(source if isinstance(source, bytes) else _read_file(Path(source)))
        manifest = _manifest(files.pop(_MANIFEST, None))
        for name, checksum in manifest.checksums.items():
            if name not in files:
                raise BundleError(f"the bundle is damaged: {name} is missing")
            if _checksum(files[name]) != checksum:
                raise BundleError(f"the bundle is damaged: {name} has a bad checksum")
        return Bundle(manifest, {name: files[name] for name in manifest.checksums})


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _seal(fields: Mapping[str, Any]) -> str:
    """The manifest's own checksum: a wrong launch size would do as much harm as wrong code."""
    return _checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _read_file(path: Path) -> bytes:
    try:
        return read_bytes(path, MAX_BUNDLE_BYTES)
    except InputError as error:
        raise BundleError(f"cannot read {error}") from None


def _unzip(data: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            zips.require_within("the bundle", zips.unpacked_bytes(archive), MAX_BUNDLE_BYTES)
            names = archive.namelist()
            return {name: zips.read_entry(archive, name, MAX_BUNDLE_BYTES) for name in set(names)}
    except zips.TooLarge as error:
        raise BundleError(str(error)) from None
    except Exception as error:  # a damaged zip raises errors of many kinds
        raise BundleError(f"not a bundle, or a damaged one: {error}") from None


def _manifest(text: bytes | None) -> Manifest:
    if text is None:
        raise BundleError(f"not a bundle: it has no {_MANIFEST}")
    try:
        data = json.loads(text)
        version = data["format_version"]
        if version > FORMAT_VERSION:
            raise BundleError(
                f"the bundle has the newer format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}: upgrade warptune"
            )
        manifest = Manifest.model_validate(_from_format_1(data) if version == 1 else data)
        if data.pop(_SEAL) != _seal(data):
            raise BundleError(f"the bundle is damaged: {_MANIFEST} has a bad checksum")
        return manifest
    except ValidationError as error:
        raise BundleError(f"{_MANIFEST} is damaged: {first_problem(error)}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BundleError(f"{_MANIFEST} is damaged: {error!r}") from None


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """Adds the signature and the traits. In that format, templates' names tell the latter."""
    workload = parse_workload(data["workload"])
    templates = [schedule["template"] for schedule in data["schedules"]]
    algorithms = {
        next((each for each in ("winograd", "implicit_gemm") if each in name), None)
        for name in templates
    }
    traits = KernelTraits(
        algorithm=algorithms.pop() if len(algorithms) == 1 else "mixed",
        tf32=workload.dtype == "float32" and any(name.endswith("mma") for name in templates),
    )
    return data | {"format_version": 2, "signature": workload.signature, "traits": traits}
