"""Runs each probe in a process of its own, and reports what became of it."""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import topics  # noqa: F401
from .driver import CudaError
from .probe import PROBES, Probe, Skip

TOTAL_SECONDS = 85
AT_ONCE = min(6, len(os.sched_getaffinity(0)))
_INSIDE, _SKIPPED = "--inside", 77


def _run_here(probe: Probe) -> int:
    # Libraries print to standard output too, so the answer has a descriptor of its own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    has_begun = False
    try:
        for part in probe.run():
            has_begun = True
            print(json.dumps(part), file=answers)
    except Skip as reason:
        print(f"\n{reason}", file=sys.stderr, flush=True)
        os._exit(_SKIPPED)
    except CudaError as error:
        # What can crash the driver can also leave it failing every later call.
        if not (probe.may_crash and has_begun):
            raise
        print(json.dumps({"then": str(error)}), file=answers)
    # The libraries' own work at exit is no part of any question, and can hang after some of them.
    os._exit(0)


def _run_apart(probe: Probe, directory: Path, seconds: float) -> tuple[int | None, str, str]:
    """The exit status, or None after a hang, and what the process and its peers printed."""
    command = [sys.executable, str(Path(__file__).with_name("main.py")), _INSIDE, probe.name]
    with (
        tempfile.TemporaryDirectory(prefix="probe-", dir=directory, ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        process = subprocess.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, process_group=0
        )
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver cannot even be killed.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read().strip()


def _report(probe: Probe, directory: Path, deadline: float) -> dict[str, Any]:
    report = {"name": probe.name, "question": probe.question, "answer": None}
    seconds = min(probe.seconds, deadline - time.monotonic())
    if seconds <= 0:
        return report | {"status": "failed", "detail": f"the {TOTAL_SECONDS} s for all probes had passed"}
    status, output, errors = _run_apart(probe, directory, seconds)
    if status == _SKIPPED:
        return report | {"status": "skipped", "detail": errors.splitlines()[-1]}
    answer = {key: value for line in output.splitlines() for key, value in json.loads(line).items()}
    is_answered = status == 0 and bool(answer)
    if status is None or status < 0:
        answer["then"] = f"hung for {seconds:.0f} s" if status is None else signal.Signals(-status).name
        is_answered = probe.may_crash and (status is not None or seconds == probe.seconds)
    verdict = "answered" if is_answered else "failed"
    return report | {"answer": answer, "status": verdict, "detail": errors[-1500:]}


def main(arguments: list[str], usage: str) -> int:
    if arguments[:1] == [_INSIDE]:
        return _run_here(PROBES[arguments[1]])
    if not arguments or not Path(arguments[0]).is_dir() or set(arguments[1:]) - PROBES.keys():
        print(f"{usage}\nThe names are: {', '.join(PROBES)}", file=sys.stderr)
        return 2
    directory, deadline = Path(arguments[0]).resolve(), time.monotonic() + TOTAL_SECONDS
    chosen = [PROBES[name] for name in arguments[1:] or PROBES]
    # The longest start first.
    together = sorted((probe for probe in chosen if not probe.is_timed), key=lambda probe: -probe.seconds)
    has_failed = False
    for probes, at_once in (together, AT_ONCE), ([probe for probe in chosen if probe.is_timed], 1):
        with ThreadPoolExecutor(at_once) as pool:
            for report in pool.map(lambda probe: _report(probe, directory, deadline), probes):
                print(json.dumps(report), flush=True)
                has_failed |= report["status"] == "failed"
    return int(has_failed)
