"""The check's plugin for pytest. It runs the tests that tell most first, and records each as it ends."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_check import results

# The main job comes first. A file that is not named here comes last.
_FILES = ["test_steps", "test_training", "test_two_ranks", "test_own_steps", "test_text", "test_own_models"]
_MOST_CHARACTERS = 3000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, help="the check's file of results")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to this process.
        config.pluginmanager.register(Recorder(config.getoption("results")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Run the first case of every test before the second of any."""
    cases: Counter[str] = Counter()
    places = {}
    for item in items:
        test = item.nodeid.partition("[")[0]
        cases[test] += 1
        places[item] = (cases[test], _FILES.index(item.path.stem) if item.path.stem in _FILES else len(_FILES))
    items.sort(key=places.__getitem__)


class Recorder:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._names: list[str] = []
        self._outcomes: dict[str, dict[str, str]] = {"passed": {}, "failed": {}, "skipped": {}}

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._names = ids
        self._write()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report, report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._record(report, report.longreprtext)
        elif report.when == "call":
            self._record(report, f"{report.duration:.1f} s")

    def _record(self, report: Any, text: str) -> None:
        self._outcomes["passed"].pop(report.nodeid, None)  # Its teardown may fail.
        self._outcomes[report.outcome].setdefault(report.nodeid, text[-_MOST_CHARACTERS:])
        self._write()

    def _write(self) -> None:
        ended = {name for names in self._outcomes.values() for name in names}
        unfinished = [name for name in self._names if name not in ended]
        results.update(self._file, tests=self._outcomes | {"unfinished": unfinished})
