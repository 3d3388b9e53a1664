"""The Python tests that use a GPU."""

import json
import sys
from pathlib import Path

from .. import archive
from ..commands import Command
from ..session import Session


def run(session: Session, scratch: Path) -> None:
    outcomes = session.commands.log("outcomes.jsonl")

    def watch(_: Command) -> None:
        for test in map(json.loads, outcomes.new()):
            if test["status"] == "skipped":
                session.skipped(test["name"], [test["detail"]])
            else:
                add = session.passed if test["status"] == "passed" else session.fail
                add(test["name"], test["detail"], seconds=test["seconds"])

    arguments = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "-p", "runner.pytest_plugin"]
    arguments += ["--continue-on-collection-errors", f"--basetemp={scratch / 'pytest'}"]
    if "pytest-timeout" in session.host.packages:
        # A test that hangs leaves time for the others.
        arguments += ["-p", "pytest_timeout", f"--timeout={session.results.stage['budget_seconds'] / 2}"]
    variables = {
        "GPUFERRY_TEST_DIR": str(scratch),
        "GPUFERRY_TEST_OUTCOMES": str(outcomes.file),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }
    session.check_status(session.commands.run("pytest", arguments, archive.ROOT, watch, **variables))
