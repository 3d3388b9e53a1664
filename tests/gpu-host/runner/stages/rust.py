"""The end-to-end tests that use a GPU."""

import re
from collections import defaultdict
from pathlib import Path

from .. import archive
from ..commands import Command
from ..session import Session

FILTERS = "gpu", "staged_", "gds_"


class Outcomes:
    """Reads the test program's output. A test that skips all or part of its work says so, and passes."""

    def __init__(self, session: Session, names: list[str]) -> None:
        self.session, self.unfinished = session, set(names)
        self.reasons = defaultdict[str, list[str]](list)

    def watch(self, command: Command) -> None:
        # In this order, every result that is read has had its skips read too.
        results, errors = command.output.new(), command.errors.new()
        for name, reason in re.findall(r"SKIPPED (\S+): (.*)", "\n".join(errors)):
            self.reasons[name].append(reason)
        for name, result in re.findall(r"test (\S+) \.\.\. (ok|FAILED|ignored)", "\n".join(results)):
            # A failed test's output may repeat the result of a child that it ran.
            if name not in self.unfinished:
                continue
            self.unfinished.remove(name)
            if result == "FAILED":
                self.session.fail(name, f"See {command.output.file.name} in the logs.")
            elif reasons := self.reasons.pop(name, ["it is ignored"] * (result == "ignored")):
                self.session.skipped(name, reasons)
            else:
                self.session.passed(name)
        if command.status is not None:
            self.explain_failures(command.output.text())

    def explain_failures(self, output: str) -> None:
        """The program prints why its tests failed only at its end."""
        for name, text in re.findall(
            r"^---- (\S+) stdout ----\n(.*?)(?=^---- |^failures:$)", output, re.M | re.S
        ):
            self.session.results.explain(name, text.partition("the daemon's log:")[0].strip())


def run(session: Session, scratch: Path) -> None:
    listing = session.commands.run("list", [archive.END_TO_END, "--list", *FILTERS], scratch)
    if listing.status != 0:
        return session.fail("list", listing.complaint())
    outcomes = Outcomes(session, re.findall(r"^(\S+): test$", listing.output.text(), re.M))
    # With one thread, a test's thread would not have the test's name.
    threads = f"--test-threads={min(max(session.host.cpus, 2), 8)}"
    arguments = [str(archive.END_TO_END), threads, *FILTERS]
    variables = {"GPUFERRY_TEST_DIR": str(scratch), "RUST_BACKTRACE": "0"}
    try:
        session.check_status(session.commands.run("e2e", arguments, scratch, outcomes.watch, **variables))
    finally:
        if left := sorted(outcomes.unfinished):
            session.fail(f"{len(left)} tests gave no result", "\n".join(reversed(left)))
    for name, reasons in outcomes.reasons.items():
        session.skipped(name, reasons)
