"""A second process, for questions about what crosses between two."""

import ctypes
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from .probe import Skip

JOB_USER, SERVICE_USER = 41001, 41002
_SET_DUMPABLE = 4


class Ended(Exception):
    """The other process ended before it had answered."""


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self.descriptors: list[int] = []
        """Those that came with the last message."""

    def send(self, value: object = None, descriptors: Sequence[int] = ()) -> None:
        socket.send_fds(self._end, [pickle.dumps(value)], descriptors)

    def receive(self) -> Any:
        try:
            data, self.descriptors, _, _ = socket.recv_fds(self._end, 1 << 16, 8)
        except ConnectionResetError:
            # It ended without reading our message. What it sent comes after this error.
            data = self._end.recv(1 << 16)
        if not data:
            raise Ended
        value = pickle.loads(data)
        if isinstance(value, Exception):
            raise value
        return value


class Peer(Channel):
    """Runs `work` in a forked child, and sends its result last. Make it before this process starts CUDA."""

    def __init__(self, work: Callable[[Channel], object]) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.pid = os.fork()
        if self.pid == 0:
            ours.close()
            _serve(work, Channel(theirs))
        theirs.close()
        super().__init__(ours)

    def result_or_signal(self) -> Any:
        """Its next message or, where a crash is a possible answer, the name of the signal that ended it."""
        try:
            return self.receive()
        except Ended:
            return signal.Signals(os.WTERMSIG(os.waitpid(self.pid, 0)[1])).name


def _serve(work: Callable[[Channel], object], channel: Channel) -> None:
    try:
        try:
            channel.send(work(channel))
        except Skip as reason:
            channel.send(reason)
        except Ended:
            pass
        except Exception:
            channel.send(RuntimeError(f"the second process failed:\n{traceback.format_exc()}"))
    finally:
        sys.stderr.flush()
        os._exit(0)


def become(user: int) -> None:
    """Changes user without starting a program, since that user may not be able to read this Python."""
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    # A process that starts as this user can read its own files in /proc.
    ctypes.CDLL(None).prctl(_SET_DUMPABLE, 1, 0, 0, 0)
