"""The shared buffers that snapshots reuse. They belong to the process, since each save has a new Writer."""

from __future__ import annotations

import os
import threading
import weakref

from .. import _native
from .._native import Buffer


class _Buffers:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        # Reentrant: a garbage collection that starts under this lock can return a buffer.
        self.lock = threading.RLock()
        self.idle: list[Buffer] = []
        self.borrowed_bytes = 0
        # Whether a returned buffer is kept for reuse.
        self.keeps_returned = True
        # The borrowed buffers whose tensors the program itself may hold, by address.
        self.exposed: dict[int, Buffer] = {}
        # The addresses of those among them that a forked child has too. They are never reused.
        self.forked: set[int] = set()

    def total(self) -> int:
        return self.borrowed_bytes + sum(map(len, self.idle))

    def give_back(self, buffer: Buffer) -> None:
        with self.lock:
            self.borrowed_bytes -= len(buffer)
            self.exposed.pop(buffer.address, None)
            if buffer.address in self.forked:
                self.forked.remove(buffer.address)
            elif self.keeps_returned and self.total() + len(buffer) <= self.limit:
                self.idle.append(buffer)


_buffers = _Buffers(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)


def borrow(nbytes: int) -> Buffer | None:
    """Borrows a buffer until the result is freed. Returns None if that would exceed the limit."""
    with _buffers.lock:
        _buffers.keeps_returned = True
        buffer = min((it for it in _buffers.idle if len(it) >= nbytes), key=len, default=None)
        if buffer is not None:
            _buffers.idle.remove(buffer)
        elif _buffers.borrowed_bytes + nbytes > _buffers.limit:
            return None
        else:
            # The idle buffers are all too small for the state.
            _buffers.idle.clear()
            buffer = _native.alloc(nbytes, "cpu")
            # The program may keep a snapshot that it has handed to a saver.
            buffer._on_fork("copy_on_write")
        _buffers.borrowed_bytes += len(buffer)
        _buffers.exposed[buffer.address] = buffer
    borrowed = buffer[:]
    weakref.finalize(borrowed, _buffers.give_back, buffer)
    return borrowed


def hand_to_saver(address: int) -> None:
    """Notes that a save's thread has a borrowed buffer, so that a fork neither copies nor retires it."""
    with _buffers.lock:
        _buffers.exposed.pop(address, None)


def buffer_bytes() -> int:
    """How much memory this process holds for snapshots, in use or idle."""
    with _buffers.lock:
        return _buffers.total()


def set_buffer_limit(nbytes: int) -> int:
    """Caps the memory for snapshots, and returns the previous cap. The default is a quarter of RAM.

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
    """Frees idle snapshot buffers now, and the rest as their saves end. Later snapshots allocate again."""
    with _buffers.lock:
        _buffers.keeps_returned = False
        _buffers.idle.clear()


def _before_fork() -> None:
    """Makes the snapshots that a child could use copy-on-write, as ordinary tensors are."""
    _buffers.lock.acquire()
    for address, buffer in list(_buffers.exposed.items()):
        _buffers.forked.add(address)
        try:
            buffer._make_private()
        except ValueError:
            # CUDA would go on using a pinned buffer's old pages, so only the child maps it again.
            buffer._on_fork("copy_if_small")


def _after_fork() -> None:
    """Gives a forked child an empty pool: the inherited pages are shared, and the parent still uses them."""
    global _buffers
    _buffers.lock.release()
    _buffers = _Buffers(_buffers.limit)


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _buffers.lock.release(), after_in_child=_after_fork
)
