"""Running a stage's commands within its time budget, with their output in files."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS, GRACE_SECONDS = 0.1, 2


class OutOfTime(Exception):
    """Holds the name of the command that was stopped."""


class Lines:
    """Follows a file that another process appends to."""

    def __init__(self, file: Path) -> None:
        self.file, self.offset = file, 0
        file.write_bytes(b"")

    def new(self) -> list[str]:
        """The whole lines that have been added since the last call."""
        with self.file.open("rb") as opened:
            opened.seek(self.offset)
            whole, newline, _ = opened.read().rpartition(b"\n")
        self.offset += len(whole + newline)
        return whole.decode(errors="replace").split("\n") if newline else []

    def text(self) -> str:
        return self.file.read_text(errors="replace")


@dataclass
class Command:
    name: str
    output: Lines
    errors: Lines
    status: int | None = None

    def complaint(self) -> str:
        last = (self.errors.text().strip() or self.output.text().strip())[-1500:]
        return f"{self.name} ended with status {self.status}:\n{last}"


def has_ended(process: subprocess.Popen[bytes]) -> bool:
    """Leaves it unreaped, so that its number cannot pass to another process before it is signalled."""
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the command's process group, and the groups that it started in its session."""
    patience = time.monotonic() + GRACE_SECONDS
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    while not has_ended(process) and time.monotonic() < patience:
        time.sleep(POLL_SECONDS)
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == process.pid:
                os.killpg(os.getpgid(pid), signal.SIGKILL)
    # A process that is stuck in the driver cannot even be killed.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)


class Commands:
    def __init__(self, logs: Path, environment: Mapping[str, str]) -> None:
        self.logs, self.environment = logs, dict(environment)
        self.stage, self.deadline = "", 0.0

    def begin(self, stage: str, deadline: float) -> None:
        self.stage, self.deadline = stage, deadline

    def log(self, name: str) -> Lines:
        return Lines(self.logs / f"{self.stage}-{name}")

    def run(
        self,
        name: str,
        arguments: Sequence[str | Path],
        directory: Path,
        watch: Callable[[Command], object] = lambda _: None,
        **variables: str,
    ) -> Command:
        """Calls `watch` now and then while the command runs, and once more when it has ended."""
        command = Command(name, self.log(f"{name}.out"), self.log(f"{name}.err"))
        with command.output.file.open("ab") as output, command.errors.file.open("ab") as errors:
            process = subprocess.Popen(
                arguments,
                cwd=directory,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        try:
            while not has_ended(process):
                watch(command)
                if time.monotonic() > self.deadline:
                    raise OutOfTime(name)
                time.sleep(POLL_SECONDS)
        finally:
            stop(process)
        command.status = process.returncode
        watch(command)
        return command
