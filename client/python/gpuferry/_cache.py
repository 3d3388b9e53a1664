"""Decides whether to read a file through the page cache.

Direct I/O is faster from the drive, but every reader pays for it again. The page cache wins if it
holds the file already, or if other processes on this host want the same bytes. But GPUDirect
Storage cannot read from it, so for ranges that can go that way only the first reason counts.
"""

import contextlib
import fcntl
import os
import random
import struct
import sys

from ._client import Client, Path

# Readers show themselves by a shared lock on a byte that no file has.
_FLAG_BYTE = 0x6770_7566_6572_7279
_OFD_GETLK, _OFD_SETLK, _NOWAIT = 36, 37, 8
_PROBES = 8
_LOCAL_SIZES = "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"


def _lock(kind: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, _FLAG_BYTE, 1, 0)


def has_sibling_ranks() -> bool:
    """Whether the launcher started several ranks on this host or, if it does not say, at all."""
    for name in _LOCAL_SIZES:
        if (count := os.environ.get(name, "")).isdecimal():
            return int(count) > 1
    group = sys.modules.get("torch.distributed")
    return bool(group and group.is_available() and group.is_initialized() and group.get_world_size() > 1)


class CacheAdvice:
    """Until it is closed, other processes can see that this one reads the file."""

    def __init__(self, ferry: Client, path: Path) -> None:
        self.descriptor: int | None = None
        self.was_resident = self._is_better = False
        # A file that only the daemon sees, or a filesystem without locks, gives no evidence.
        with contextlib.suppress(OSError):
            self.descriptor = descriptor = os.open(ferry.local_path(path), os.O_RDONLY | os.O_NONBLOCK)
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, _OFD_SETLK, _lock(fcntl.F_RDLCK))
            self.was_resident = self._is_better = is_resident(descriptor)

    def prefers_cache(self) -> bool:
        if not self._is_better and self.descriptor is not None:
            with contextlib.suppress(OSError):
                holder = fcntl.fcntl(self.descriptor, _OFD_GETLK, _lock(fcntl.F_WRLCK))
                self._is_better = struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK
        return self._is_better

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close


def is_resident(descriptor: int) -> bool:
    """Tries reads that may not wait. Each miss fetches its page, so the places are random."""
    size, hits, choose = os.fstat(descriptor).st_size, 0, random.SystemRandom()
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    for _ in range(_PROBES if size and hasattr(os, "preadv") else 0):
        # Some filesystems refuse such reads altogether.
        with contextlib.suppress(OSError):
            hits += os.preadv(descriptor, [bytearray(1)], choose.randrange(size), _NOWAIT)
    return hits >= _PROBES - 1
