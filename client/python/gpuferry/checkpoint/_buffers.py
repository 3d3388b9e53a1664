"""The shared buffers that snapshots reuse. They are the process's, since each save has a new Writer."""

import os
import threading
import weakref

from .. import _native
from .._native import Buffer


class _Buffers:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        # A buffer can come back during a garbage collection that starts under this lock.
        self.lock = threading.RLock()
        self.idle: list[Buffer] = []
        self.lent = 0
        # Whether a buffer that comes back is kept.
        self.keeps = True

    def total(self) -> int:
        return self.lent + sum(map(len, self.idle))

    def give_back(self, buffer: Buffer) -> None:
        with self.lock:
            self.lent -= len(buffer)
            if self.keeps and self.total() + len(buffer) <= self.limit:
                self.idle.append(buffer)


_buffers = _Buffers(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


def borrow(nbytes: int) -> Buffer | None:
    """A buffer that comes back when this object has gone; None if that would pass the limit."""
    with _buffers.lock:
        _buffers.keeps = True
        buffer = min((it for it in _buffers.idle if len(it) >= nbytes), key=len, default=None)
        if buffer is not None:
            _buffers.idle.remove(buffer)
        elif _buffers.lent + nbytes > _buffers.limit:
            return None
        else:
            # The state has outgrown these.
            _buffers.idle.clear()
            buffer = _native.alloc(nbytes, "cpu")
        _buffers.lent += len(buffer)
    loan = buffer[:]
    weakref.finalize(loan, _buffers.give_back, buffer)
    return loan


def buffer_bytes() -> int:
    """How much memory this process holds for snapshots, in use or idle."""
    with _buffers.lock:
        return _buffers.total()


def set_buffer_limit(nbytes: int) -> int:
    """Caps that memory, and returns the previous cap: at first, a quarter of the host's memory.

    A snapshot that does not fit waits for earlier saves, and then takes ordinary memory if it must.
    """
    if nbytes < 0:
        raise ValueError("the limit cannot be negative")
    with _buffers.lock:
        previous, _buffers.limit = _buffers.limit, nbytes
        while _buffers.idle and _buffers.total() > nbytes:
            _buffers.idle.pop()
    return previous


def limit() -> int:
    return _buffers.limit


def release_buffers() -> None:
    """Frees that memory: the idle now, and the rest as its saves end. The next snapshot allocates again."""
    with _buffers.lock:
        _buffers.keeps = False
        _buffers.idle.clear()


def _after_fork() -> None:
    """The parent goes on using the pages that a child sees."""
    global _buffers
    _buffers = _Buffers(_buffers.limit)


os.register_at_fork(after_in_child=_after_fork)
