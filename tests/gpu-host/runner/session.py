"""What the stages share: the host's facts, the way to run commands, and the way to report steps."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from . import archive, skips
from .commands import Command, Commands
from .host import Host
from .results import Results

# These would change what is tested, or point it at somebody's daemon.
UNWANTED = "GPUFERRY_SOCKET", "GPUFERRY_STRICT", "GPUFERRY_COPY", "GPUFERRY_DEEPSPEED", "PYTEST_ADDOPTS", "CI"


class Session:
    def __init__(self, directory: Path, results: Results, commands: Commands) -> None:
        self.directory, self.results, self.commands, self.host = directory, results, commands, Host()

    @classmethod
    @contextmanager
    def open(cls, directory: Path, results: Results) -> Iterator[Self]:
        """Unpacks the wheel where only this run's commands find it."""
        with tempfile.TemporaryDirectory(prefix="gpuferry-wheel-") as packages:
            # Some tests import it as a second user.
            os.chmod(packages, 0o755)
            archive.unpack_wheel(Path(packages))
            environment = {name: value for name, value in os.environ.items() if name not in UNWANTED}
            environment["PYTHONPATH"] = os.pathsep.join([packages, environment["PYTHONPATH"]])
            environment |= {"GPUFERRY_BIN": str(archive.PROGRAM), "STATE_DIRECTORY": "/dev/null/no-profiles"}
            # The commands run in other directories.
            if model := environment.get("GPUFERRY_TEST_MODEL"):
                environment["GPUFERRY_TEST_MODEL"] = os.path.abspath(model)
            yield cls(directory, results, Commands(results.logs, environment))

    def passed(self, name: str, detail: str = "", **more: object) -> None:
        self.results.add(name, "passed", detail, **more)

    def fail(self, name: str, detail: str, **more: object) -> None:
        self.results.add(name, "failed", detail, **more)

    def skipped(self, name: str, reasons: Sequence[str], **more: object) -> None:
        """A failure, unless the host's facts explain every reason."""
        facts = {reason: skips.explanation(self.host, name, reason) for reason in reasons}
        if unexplained := [reason for reason, fact in facts.items() if fact is None]:
            self.fail(name, f"No fact of this host explains this skip: {'; '.join(unexplained)}", **more)
        else:
            explanation = " and ".join(dict.fromkeys(filter(None, facts.values())))
            self.results.add(name, "skipped", "; ".join(facts), explanation=explanation, **more)

    def check_status(self, command: Command) -> None:
        """Reports a command that failed although none of the stage's steps did."""
        if command.status != 0 and not self.results.count("failed"):
            self.fail(command.name, command.complaint())
