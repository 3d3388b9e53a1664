"""Pools of shared buffers. A new buffer is slow to make: the kernel must allocate and zero its pages."""

import os
import weakref
from collections import deque

from . import _native
from ._native import Buffer


class Pool:
    """Buffers of one size. A buffer returns to the pool when the object that `borrow` returned is freed.

    Tensors built on that object keep it alive, and so do transfers that use its memory.
    """

    def __init__(self, nbytes: int, max_idle: int) -> None:
        self.nbytes = nbytes
        self._idle: deque[Buffer] = deque(maxlen=max_idle)
        # A forked child must not use these buffers: their pages are shared, and the parent still uses them.
        os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        self._idle = deque(maxlen=self._idle.maxlen)

    def borrow(self) -> Buffer:
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = _native.alloc(self.nbytes, "cpu")
        borrowed = buffer[:]
        weakref.finalize(borrowed, self._idle.append, buffer)
        return borrowed


# Staging buffers for small reads and writes.
SCRATCH = Pool(4 << 20, max_idle=8)
