"""The probes. Any answer passes: only a probe that cannot give one fails."""

import json
import sys
from pathlib import Path

from .. import archive
from ..commands import Command
from ..session import Session


def run(session: Session, scratch: Path) -> None:
    def watch(command: Command) -> None:
        for probe in map(json.loads, command.output.new()):
            name, more = probe["name"], {"question": probe["question"], "answer": probe["answer"]}
            if probe["status"] == "answered":
                session.passed(name, probe["detail"], **more)
            elif probe["status"] == "skipped":
                session.skipped(name, [probe["detail"]], **more)
            else:
                session.fail(name, probe["detail"], **more)

    session.check_status(
        session.commands.run("main", [sys.executable, archive.PROBES, scratch], scratch, watch)
    )
