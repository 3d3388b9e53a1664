"""Shared buffers that are used again. New ones are slow: the kernel must find and zero their pages."""

import os
import weakref
from collections import deque

from . import _native
from ._native import Buffer


class Pool:
    """Buffers of one size. A lent one comes back when the object that `borrow` returned has gone.

    Tensors made on that object keep it, and a transfer keeps the owners of its spans.
    """

    def __init__(self, nbytes: int, most_idle: int) -> None:
        self.nbytes = nbytes
        self._idle: deque[Buffer] = deque(maxlen=most_idle)
        # A child shares these pages with its parent, who goes on using them.
        os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        self._idle = deque(maxlen=self._idle.maxlen)

    def borrow(self) -> Buffer:
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = _native.alloc(self.nbytes, "cpu")
        loan = buffer[:]
        weakref.finalize(loan, self._idle.append, buffer)
        return loan


# For small pieces on their way to or from a file.
SCRATCH = Pool(4 << 20, most_idle=8)
