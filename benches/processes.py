"""The processes that sections start: daemons, and workers that keep contenders apart."""

import json
import multiprocessing
import os
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar, cast
from unittest import mock

from contest import Contest
from harness import run

T = TypeVar("T")

# The name under which daemons serve the scratch folder.
FOLDER = "scratch"


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    with mock.patch.dict(os.environ, variables):
        yield


def answer_calls(connection: Connection) -> None:
    # What peers print must stay out of the table.
    os.dup2(2, 1)
    with suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            try:
                connection.send((function(*arguments), None))
            except (Exception, SystemExit) as error:
                error.add_note(f"In the worker: {traceback.format_exc()}")
                connection.send((None, error))


class Worker:
    """A process that keeps its imports and buffers from one call to the next.

    A process pool would need /dev/shm, which a sandbox may lack.
    """

    def __init__(self, **variables: str) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=answer_calls, args=[theirs])
        with theirs, environment(variables):
            self.process.start()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            self.connection.send((function, arguments))
            result, error = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            raise RuntimeError(
                f"a worker ended with status {self.process.exitcode}; see its output"
            ) from None
        if error:
            raise error
        return cast(T, result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()
        self.process.join()


@dataclass
class Daemon:
    pid: int
    socket: str

    def cpu_seconds(self) -> float:
        """Of all its threads, also those that have ended. The clock's number is clock_getcpuclockid's."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def io_thread_seconds(self) -> float:
        total = 0
        for task in Path(f"/proc/{self.pid}/task").iterdir():
            try:
                if (task / "comm").read_text().startswith("io-"):
                    total += int((task / "schedstat").read_text().split()[0])
            except (FileNotFoundError, ProcessLookupError):
                continue  # A pool's thread has ended.
        if not total:
            raise RuntimeError("the daemon has no I/O thread, or the kernel keeps no schedstat")
        return total / 1e9


@contextmanager
def serving(contest: Contest, *settings: str, **variables: str) -> Iterator[Daemon]:
    """A daemon with no stored profile, at its defaults but for these lines of TOML."""
    with tempfile.TemporaryDirectory() as home:
        # Clients may run as other users.
        os.chmod(home, 0o755)
        socket, config = Path(home, "ferry.sock"), Path(home, "ferry.toml")
        folder = f"folders.{FOLDER}.path = {json.dumps(str(contest.folder), ensure_ascii=False)}"
        config.write_text("\n".join(["profile_directory = 'profiles'", folder, *settings]))
        serve = [str(contest.program), "serve", f"--config={config}", f"--socket={socket}"]
        with subprocess.Popen(serve, env=os.environ | {"GPUFERRY_LOG": "warn"} | variables) as process:
            try:
                while not socket.exists():
                    if process.poll() is not None:
                        raise RuntimeError("the daemon did not start")
                    time.sleep(0.01)
                yield Daemon(process.pid, str(socket))
            finally:
                process.terminate()


def bench(contest: Contest, *flags: str, validates: bool = True) -> dict[str, Any]:
    """Reads with `gpuferry bench`: a pass to warm up, and then timed ones. It can check every byte."""
    command = [str(contest.program), "bench", f"--folder={contest.folder}", "--read", "--json"]
    command += ["--validate"] * validates
    result: dict[str, Any] = json.loads(run([*command, *flags]))
    return result
