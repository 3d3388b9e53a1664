"""Decides whether to read a file through the page cache.

Direct I/O is faster, but each reader then reads the drive separately. The page cache is better if it
already holds the file, or if other processes on this host want the same bytes. GPUDirect Storage
cannot read from the cache, so ranges that it can serve use the cache only if the file is already there.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import random
import struct
import sys

from . import _native
from ._client import Client, Path

# Each reader announces itself with a shared lock on this byte, far beyond the end of any real file.
_FLAG_BYTE = 0x6770_7566_6572_7279
_OFD_GETLK, _OFD_SETLK, _NOWAIT = 36, 37, 8
_PROBES = 8
_LOCAL_SIZES = "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"


def _lock(kind: int) -> bytes:
    return struct.pack("hhqqi4x", kind, os.SEEK_SET, _FLAG_BYTE, 1, 0)


def has_sibling_ranks() -> bool:
    """Whether this host runs several ranks or, if the launcher does not say, whether the job has several."""
    for name in _LOCAL_SIZES:
        if (count := os.environ.get(name, "")).isdecimal():
            return int(count) > 1
    group = sys.modules.get("torch.distributed")
    return bool(group and group.is_available() and group.is_initialized() and group.get_world_size() > 1)


class CacheAdvice:
    """Advises on caching one file. Until it is closed, its lock tells other processes of this reader."""

    def __init__(self, ferry: Client | None, path: Path) -> None:
        """Without a client, the path is an ordinary one."""
        self.descriptor: int | None = None
        self.was_resident = self._prefers_cache = False
        # A file that only the daemon sees, or a filesystem without locks, gives no evidence.
        with contextlib.suppress(OSError):
            local = path if ferry is None else ferry.local_path(path)
            self.descriptor = descriptor = os.open(local, os.O_RDONLY | os.O_NONBLOCK)
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, _OFD_SETLK, _lock(fcntl.F_RDLCK))
            self.was_resident = self._prefers_cache = is_resident(descriptor)

    def prefers_cache(self) -> bool:
        if not self._prefers_cache and self.descriptor is not None:
            with contextlib.suppress(OSError):
                holder = fcntl.fcntl(self.descriptor, _OFD_GETLK, _lock(fcntl.F_WRLCK))
                self._prefers_cache = struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK
        return self._prefers_cache

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close


def _is_hit(descriptor: int, offset: int) -> bool:
    try:
        if hasattr(os, "preadv"):
            return os.preadv(descriptor, [bytearray(1)], offset, _NOWAIT) == 1
    except OSError as error:
        if error.errno == errno.EAGAIN:
            return False
    # Some filesystems, such as overlay and tmpfs, refuse non-blocking reads altogether.
    with contextlib.suppress(OSError):
        return _native.reads_without_sleeping(descriptor, offset)
    return False


def is_resident(descriptor: int, offset: int = 0, nbytes: int | None = None) -> bool:
    """Samples the page cache for a file or a part. A miss loads its page, so the offsets are random."""
    nbytes = os.fstat(descriptor).st_size if nbytes is None else nbytes
    misses, generator = 0, random.SystemRandom()
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    for _ in range(_PROBES if nbytes else 0):
        misses += not _is_hit(descriptor, offset + generator.randrange(nbytes))
        if misses > 1:
            return False
    return nbytes > 0
