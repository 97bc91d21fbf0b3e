"""Files past their limits are refused unread. Each reader runs under a cap on its memory."""

import hashlib
import io
import json
import struct
import subprocess
import sys
import zipfile

import pytest

from tests.making import ROOT
from tests.service.servers import WARPTUNE, Service

CAPPED = ["prlimit", f"--data={768 << 20}", "--cpu=60"]
LOAD = [sys.executable, "-c", "import sys, warptune; warptune.load(sys.argv[1])"]


@pytest.fixture(scope="module")
def zeros():
    """A zip of a few megabytes that unpacks to 1 GiB."""
    data = io.BytesIO()
    with (
        zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle,
        bundle.open("manifest.json", "w") as entry,
    ):
        for _ in range(64):
            entry.write(bytes(16 << 20))
    return data.getvalue()


def refusal(*command):
    done = subprocess.run([*CAPPED, *map(str, command)], capture_output=True, text=True)
    assert done.returncode != 0
    return done.stderr.splitlines()[-1]


def write_archive(path, bundle):
    with zipfile.ZipFile(ROOT / "tests" / "fixtures" / "archive_2.zip") as sound:
        index = json.loads(sound.read("records.json"))
    name = index["records"][0]["bundle"] = hashlib.sha256(bundle).hexdigest()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("records.json", json.dumps(index))
        archive.writestr(f"bundles/{name}.wtk", bundle)
    return path


def test_a_bundle_that_unpacks_to_too_much(zeros, tmp_path):
    (tmp_path / "zeros.wtk").write_bytes(zeros)
    assert refusal(*LOAD, tmp_path / "zeros.wtk").endswith(
        "BundleError: the bundle unpacks to 1 GiB, and the limit is 128 MiB"
    )


def test_a_bundle_that_understates_its_size(zeros, tmp_path):
    true, stated = struct.pack("<I", 1 << 30), struct.pack("<I", 100)
    (tmp_path / "zeros.wtk").write_bytes(zeros.replace(true, stated))
    assert "a damaged one: Bad CRC-32" in refusal(*LOAD, tmp_path / "zeros.wtk")


@pytest.mark.parametrize("reader", [LOAD, [*WARPTUNE, "best"]], ids=["bundle", "workloads"])
def test_a_huge_file_and_an_endless_one(reader, tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(20 << 30)
    for path in (tmp_path / "huge", "/dev/zero"):
        assert refusal(*reader, path).endswith(f"{path}: is larger than the limit of 128 MiB")


def test_an_archive_with_such_a_bundle_by_command_and_over_http(zeros, tmp_path):
    path, db = write_archive(tmp_path / "records.zip", zeros), tmp_path / "warptune.db"
    cause = "nothing was imported: one of its bundles unpacks to 1 GiB, and the limit is 128 MiB"
    assert refusal(*WARPTUNE, "import", path, "--db", db).endswith(cause)
    with Service(db) as service:
        subprocess.run([*CAPPED, f"--pid={service.popen.pid}"], check=True)
        assert refusal(*WARPTUNE, "import", path, "--server", service.url).endswith(cause)
