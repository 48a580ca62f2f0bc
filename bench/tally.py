"""A pytest plugin for `bench.gpu`: runs one share of the tests, and logs each outcome at once in case of a kill."""

import json
import re
from pathlib import Path

import pytest

# A test module may need the C++ extension, or a package that this command does not ask for.
OPTIONAL = re.compile(r"No module named '(?!soag|torch\b|triton|hypothesis)|import name '_C'|named 'soag_kernels\._C'")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tally", type=Path, help="gets a line of JSON, [test, outcome], for each event")
    parser.addoption("--share", default="0/1", help="INDEX/COUNT")


class Tally:
    def __init__(self, path: Path, share: str) -> None:
        self.path = path
        self.index, self.count = map(int, share.split("/"))

    def log(self, test: str, outcome: str) -> None:
        with self.path.open("a") as file:
            print(json.dumps([test, outcome]), file=file)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = items[self.index :: self.count]
        for item in items:
            self.log(item.nodeid, "not reached")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.log(report.nodeid, "skipped" if OPTIONAL.search(report.longreprtext) else report.outcome)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self.log(report.nodeid, report.outcome)
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Tally(config.getoption("tally"), config.getoption("share")))
