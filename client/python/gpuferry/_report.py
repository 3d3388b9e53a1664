"""Keeps this process's totals for `gpuferry run --report`, in the folder that GPUFERRY_REPORT names.

The process's file has one JSON line for each kind of call and each way that it went. A line is rewritten in
place after every call, so the file stays small and a killed process is counted too.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import Self

# A reason may name a file, so there could be any number of them.
_MAX_LINES = 64
_MAX_REASON_LENGTH = 300
# Room for a line's four numbers to grow.
_SPARE_BYTES = 100

_FOLDER = os.environ.get("GPUFERRY_REPORT")


class _Totals:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.path = os.path.join(_FOLDER or "", f"{os.getpid()}-{os.urandom(4).hex()}")
        # By call and reason: the line's offset, its length and its content.
        self.lines: dict[tuple[str, str], tuple[int, int, dict[str, float]]] = {}
        self.size = 0
        # Calls on several threads overlap, so time counts once for all that are in progress.
        self.active, self.since = 0, 0.0
        self.thread = threading.local()

    def add(self, name: str, reason: str, **amounts: float) -> None:
        reason = reason[:_MAX_REASON_LENGTH].encode(errors="backslashreplace").decode()
        if reason and (name, reason) not in self.lines and len(self.lines) >= _MAX_LINES:
            reason = "other reasons"
        offset, length, totals = self.lines.get((name, reason), (self.size, 0, {}))
        totals = {key: totals.get(key, 0) + amount for key, amount in amounts.items()}
        text = json.dumps({"call": name, "reason": reason, **totals})
        length = length or len(text) + _SPARE_BYTES
        self.lines[name, reason], self.size = (offset, length, totals), max(self.size, offset + length)
        # The job may close any descriptor, so none is kept. A report must never make the job fail.
        with (
            contextlib.suppress(OSError),
            open(os.open(self.path, os.O_WRONLY | os.O_CREAT), "wb", 0) as file,
        ):
            os.pwrite(file.fileno(), f"{text:<{length - 1}}\n".encode(), offset)


_totals = _Totals()


class Call:
    """Times a block. `reason` says why it went to the stock code, and stays empty if the daemon served it.

    A call that is made during another is part of that one, and is not recorded.
    """

    def __init__(self, name: str, nbytes: int = 0, *, count: int = 1, in_background: bool = False) -> None:
        self.name, self.nbytes, self.reason = name, nbytes, ""
        self._count, self._in_background = count, in_background
        self._totals: _Totals | None = None

    def __enter__(self) -> Self:
        if _FOLDER and not getattr(_totals.thread, "is_in_call", False):
            self._totals, self._started = _totals, time.perf_counter()
            _totals.thread.is_in_call = True
            with _totals.lock:
                _totals.since = _totals.since if _totals.active else self._started
                _totals.active += not self._in_background
        return self

    def __exit__(self, *_: object) -> None:
        if self._totals is not _totals:
            return
        _totals.thread.is_in_call = False
        with _totals.lock:
            now = time.perf_counter()
            if self._in_background:
                seconds, waited = now - self._started, 0.0
            else:
                seconds = waited = now - _totals.since
                _totals.since, _totals.active = now, _totals.active - 1
            amounts = {"calls": self._count, "bytes": self.nbytes, "seconds": seconds, "waited": waited}
            _totals.add(self.name, self.reason, **amounts)


def note(name: str, reason: str, nbytes: int = 0, count: int = 1) -> None:
    """Records something that took no time."""
    with Call(name, nbytes, count=count) as call:
        call.reason = reason


def _after_fork() -> None:
    global _totals
    _totals = _Totals()


os.register_at_fork(after_in_child=_after_fork)
