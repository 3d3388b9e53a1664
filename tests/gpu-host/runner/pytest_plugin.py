"""Makes pytest append a line of JSON for each outcome to the file that GPUFERRY_TEST_OUTCOMES names."""

import json
import os

import pytest


def write(report: pytest.TestReport | pytest.CollectReport) -> None:
    # A skip has its file, its line and its reason.
    cause = report.longrepr
    detail = cause[2].removeprefix("Skipped: ") if isinstance(cause, tuple) else report.longreprtext
    outcome = {"name": report.nodeid, "status": report.outcome, "detail": detail}
    with open(os.environ["GPUFERRY_TEST_OUTCOMES"], "a", encoding="utf-8") as file:
        print(json.dumps(outcome | {"seconds": round(getattr(report, "duration", 0), 2)}), file=file)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        write(report)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        write(report)
