import os
import tempfile
from collections import Counter
from functools import cache

import pytest

FEW_LONG_TESTS = ("test_fleet.py", "test_docs.py")


def pytest_configure(config):
    # Set before collection, and inherited by every child process that a test starts.
    home = tempfile.TemporaryDirectory(prefix="warptune-tests-", ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    for name in [name for name in os.environ if name.startswith("WARPTUNE_")]:
        del os.environ[name]
    os.environ["WARPTUNE_HOME"] = os.environ["WARPTUNE_LOCK_DIR"] = home.name
    # Building the emulator takes seconds, so it is kept from run to run.
    os.environ["WARPTUNE_EMULATOR_CACHE"] = str(config.rootpath / ".pytest_cache" / "emulator")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each child would take seconds to start
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Tests share the cores, and an idle OpenMP thread would spin on one.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@cache
def has_gpu():
    from warptune_workers.devices import local_devices

    return any(device.kind == "cuda" and not device.emulated for device in local_devices())


def pytest_xdist_auto_num_workers():
    """One more than the cores, since the service's tests spend much of their time waiting."""
    return len(os.sched_getaffinity(0)) + 1


def pytest_collection_modifyitems(items):
    """Long files go first, so that no process is left with one at the end."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name not in FEW_LONG_TESTS, -counts[item.path]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")
