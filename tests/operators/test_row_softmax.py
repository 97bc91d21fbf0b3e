"""An operator from outside warptune goes all the way, with no file of the product edited."""

import ctypes
import subprocess

import numpy as np
import pytest

import warptune
from tests.making import span
from tests.operators.installed import with_softmax
from tests.service.servers import Service
from tests.waiting import until
from tests.workers.harness import in_emulator
from warptune.internal.bundle import Bundle
from warptune.internal.export import export_c

TUNED = {"op": "softmax", "rows": 5, "columns": span(8, 40), "dtype": "float32"}
X = np.random.default_rng(0).standard_normal((5, 21), np.float32)
EXPECTED = np.exp(X) / np.exp(X).sum(axis=1, keepdims=True)


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("softmax") / "db", environment=with_softmax()) as service:
        yield service.http


def tune_and_download(http, target):
    task = http.post("/v1/tasks", json={"workload": TUNED, "target": target, "trials": 4}).json()
    address = f"/v1/tasks/{task['id']}"
    until(lambda: http.get(address).json()["state"] not in ("queued", "running"), 200)
    task = http.get(address).json()
    assert (task["state"], task["trials_by_status"]) == ("done", {"ok": 4}), task["reason"]

    def look_up(columns):
        request = {"workload": TUNED | {"columns": columns}, "target": target}
        return http.post("/v1/records/lookup", json=request)

    assert look_up(41).status_code == 404
    found = look_up(21).json()
    assert found["match"] == "range"
    return http.get(found["bundle_url"]).content


def run_bundle(data):
    np.testing.assert_allclose(warptune.load(data)(x=X), EXPECTED, rtol=1e-5)


def test_on_the_cpu_it_tunes_is_looked_up_by_range_loads_and_exports_to_c(http, tmp_path):
    data = tune_and_download(http, "cpu")
    with pytest.raises(warptune.InputError, match='"softmax" is not one of'):
        warptune.parse_workload(TUNED)  # so all that follows goes by the manifest alone
    run_bundle(data)

    for name, text in export_c(Bundle.read(data), "rows").items():
        (tmp_path / name).write_text(text)
    compile = ["cc", "-O2", "-fopenmp", "-shared", "-fPIC", "rows.c", "-o", "rows.so", "-lm"]
    subprocess.run(compile, cwd=tmp_path, check=True)
    entry, out = ctypes.CDLL(tmp_path / "rows.so").warptune_rows, np.empty_like(X)
    assert entry(X.ctypes, out.ctypes, 21, None, ctypes.c_size_t(0), 0) == 0
    np.testing.assert_allclose(out, EXPECTED, rtol=1e-5)


def test_on_the_emulator_it_tunes_is_looked_up_by_range_and_loads(http):
    in_emulator("sm_80", run_bundle, tune_and_download(http, "emulator:sm_80"))
