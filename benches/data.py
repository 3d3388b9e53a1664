"""Files of random bytes, checks of what arrived, and a cold page cache.

Bytes are checked by the sum of each 4 KiB page's words, which is fast and sees a page that is out of place.
"""

import ctypes
import mmap
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from contest import GIB, MIB
from numpy.typing import NDArray

PAGE, PIECE = 4096, 16 * MIB
LIBC = ctypes.CDLL(None, use_errno=True)
Words: TypeAlias = NDArray[np.uint64]


class WrongBytes(Exception):
    pass


def words(memory: Any) -> Words:
    return np.frombuffer(memory, np.uint64)


def huge_memory(size: int) -> Words:
    """Touched, aligned, and on transparent huge pages where the kernel allows."""
    mapping = mmap.mmap(-1, size + 2 * MIB, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = words(mapping)
    memory = memory[-memory.ctypes.data % (2 * MIB) // 8 :][: size // 8]
    memory.fill(0)
    return memory


def page_sums(memory: Words) -> Words:
    sums: Words = memory.reshape(-1, PAGE // 8).sum(axis=1)
    return sums


def spoil(memory: Words) -> None:
    """Changes every page, so that a transfer that skips one is found out."""
    memory[:: PAGE // 8] += np.uint64(random.randrange(1, 1 << 63))


def check(memory: Words, sums: Words, what: str) -> None:
    if not np.array_equal(page_sums(memory), sums):
        raise WrongBytes(what)


@contextmanager
def opened(file: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(file, flags, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def create(file: Path, size: int) -> Words:
    """Writes a durable file past the page cache, and returns its pages' sums."""
    memory, generator, sums = huge_memory(PIECE), np.random.SFC64(), []
    with opened(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_DIRECT) as descriptor:
        os.posix_fallocate(descriptor, 0, size)
        for offset in range(0, size, PIECE):
            piece = memory[: (size - offset) // 8]
            piece[:] = generator.random_raw(len(piece))
            sums.append(page_sums(piece))
            if os.pwrite(descriptor, piece.data, offset) != piece.nbytes:
                raise OSError(f"no room for {file}")
        os.fsync(descriptor)
    return np.concatenate(sums)


def check_file(file: Path, sums: Words, what: str) -> None:
    """Reads it from the drive: all of it up to 1 GiB, and else its end and that much from random places."""
    size, memory = len(sums) * PAGE, huge_memory(PIECE)
    if file.stat().st_size < size:
        raise WrongBytes(f"{what} is too short")
    *others, last = range(0, size, PIECE)
    with opened(file, os.O_RDONLY | os.O_DIRECT) as descriptor:
        for offset in [*random.sample(others, min(len(others), GIB // PIECE)), last]:
            piece = memory[: (size - offset) // 8]
            os.preadv(descriptor, [piece.data], offset)
            check(piece, sums[offset // PAGE : (offset + PIECE) // PAGE], what)


def cached_pages(descriptor: int) -> int:
    with mmap.mmap(descriptor, 0, prot=mmap.PROT_READ) as mapping:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        flags = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        if LIBC.mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)), flags.ctypes):
            raise OSError(ctypes.get_errno(), "mincore failed")
    return int(np.count_nonzero(flags & 1))


class StillCached(RuntimeError):
    """On tmpfs a file cannot leave memory, and under gVisor nothing shows whether it has."""


def evict(file: Path) -> None:
    """Drops a synced file from the page cache. That is only advice, so the result is checked."""
    with opened(file, os.O_RDONLY) as descriptor:
        # Read-ahead that is still under way escapes the first attempts.
        for _ in range(20):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            if not (pages := cached_pages(descriptor)):
                return
            time.sleep(0.05)
    raise StillCached(f"{pages} pages of {file} stay in the page cache, so no read of it is cold")
