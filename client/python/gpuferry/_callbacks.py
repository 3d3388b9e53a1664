"""Runs completion callbacks. One thread polls one descriptor for all of them, and ends when none is left."""

from __future__ import annotations

import itertools
import logging
import os
import select
import threading
from collections.abc import Callable

from ._client import BEFORE_EXIT
from ._native import Future, Notifier, Subscription

Callback = Callable[[Future], object]


def _call(callback: Callback, future: Future, logged: type[BaseException]) -> None:
    try:
        callback(future)
    except logged:
        logging.getLogger("gpuferry").exception("gpuferry: a completion callback raised an exception")


class _Runner:
    def __init__(self) -> None:
        self._lock, self._tokens = threading.RLock(), itertools.count()
        self._notifier: Notifier | None = None
        self._waiting: dict[int, tuple[Future, Subscription]] = {}
        self._callbacks: dict[Future, list[Callback]] = {}
        self.thread: threading.Thread | None = None

    def add(self, future: Future, callback: Callback) -> bool:
        """Returns False, and keeps nothing, if the future has ended and has no callback left to run."""
        if future.done() and future not in self._callbacks:
            return False
        with self._lock:
            if future in self._callbacks:
                self._callbacks[future].append(callback)
                return True
            self._notifier, token = self._notifier or Notifier(), next(self._tokens)
            subscription = future._subscribe(self._notifier, token, False)
            if subscription.poll():
                return False
            self._waiting[token], self._callbacks[future] = (future, subscription), [callback]
            if self.thread is None:
                self.thread = threading.Thread(None, self._run, "gpuferry-callbacks", [self._notifier])
                self.thread.daemon = True
                self.thread.start()
        return True

    def _run(self, notifier: Notifier) -> None:
        poller = select.poll()
        poller.register(notifier.fileno(), select.POLLIN)
        while True:
            with self._lock:
                if not self._waiting:
                    self.thread = None
                    return
            poller.poll()
            for token in notifier.take():
                self._finish(token)

    def _finish(self, token: int) -> None:
        with self._lock:
            if token not in self._waiting or not self._waiting[token][1].poll():
                return
            future = self._waiting.pop(token)[0]
        # This gives the transfer's tensors back before a callback uses them.
        future.done()
        while True:
            with self._lock:
                if not self._callbacks[future]:
                    del self._callbacks[future]
                    return
                callback = self._callbacks[future].pop(0)
            # Not even SystemExit may end this thread, since the other callbacks would then never run.
            _call(callback, future, BaseException)


_runner = _Runner()


def add(future: Future, callback: Callback) -> None:
    if not callable(callback):
        raise TypeError(
            f"a {type(callback).__name__} cannot be called; give a function that takes the future"
        )
    if not _runner.add(future, callback):
        _call(callback, future, Exception)


def _wait_for_callbacks() -> None:
    while (thread := _runner.thread) is not None:
        thread.join()


def _after_fork() -> None:
    global _runner
    _runner = _Runner()


BEFORE_EXIT.insert(0, _wait_for_callbacks)
os.register_at_fork(after_in_child=_after_fork)
