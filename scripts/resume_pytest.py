"""A pytest plugin that lets a run which was cut short go on: `-p resume_pytest --passed FILE`.

Each test that passes is noted in the file at once, and is left out of later runs.
"""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--passed", type=Path, help="the tests that have passed, one to a line")


def pytest_configure(config):
    config.pluginmanager.register(_Resumption(config))


class _Resumption:
    def __init__(self, config):
        self._path = config.getoption("--passed")
        self._is_worker = hasattr(config, "workerinput")
        if self._is_worker:  # one that starts late must collect what the others did
            self._earlier = set(config.workerinput["passed"])
        else:
            self._path.touch()
            self._earlier = set(self._path.read_text().splitlines())

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        node.workerinput["passed"] = list(self._earlier)

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if item.nodeid not in self._earlier]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed and not self._is_worker:
            with self._path.open("a") as file:
                file.write(report.nodeid + "\n")
