"""Decides whether to read a file directly, through the page cache, or as a read that is shared.

Direct I/O is the fastest, unless the page cache already holds the file. If other processes on this host want
the same bytes, telling the daemon so lets it share even the first of them.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import random
import resource
import struct
import sys

from . import _native
from ._client import Caching, Client, Path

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
        self._has_company = False
        self._mappable: _native.MappableFile | None = None
        # A file that only the daemon sees, or a filesystem without locks, gives no evidence.
        with contextlib.suppress(OSError):
            local = path if ferry is None else ferry.local_path(path)
            self.descriptor = os.open(local, os.O_RDONLY | os.O_NONBLOCK)
            fcntl.fcntl(self.descriptor, _OFD_SETLK, _lock(fcntl.F_RDLCK))
        self.was_resident = False

    def probe(self) -> bool:
        """Sets and returns `was_resident`. Each probe that misses reads a page of the file."""
        with contextlib.suppress(OSError):
            self.was_resident = self.descriptor is not None and is_resident(self.descriptor)
        return self.was_resident

    def caching(self, expects_others: bool = False) -> Caching:
        if not (self.was_resident or expects_others or self._has_company) and self.descriptor is not None:
            with contextlib.suppress(OSError):
                holder = fcntl.fcntl(self.descriptor, _OFD_GETLK, _lock(fcntl.F_WRLCK))
                self._has_company = struct.unpack_from("h", holder)[0] != fcntl.F_UNLCK
        return self.was_resident or ("shared" if expects_others or self._has_company else False)

    def map(self, offset: int, nbytes: int) -> _native.Buffer | None:
        """Bytes of a resident file, with no copy. None if they cannot be kept from changing with it."""
        if not self.was_resident or self.descriptor is None:
            return None
        try:
            self._mappable = self._mappable or _native.MappableFile(self.descriptor)
            return self._mappable.map(offset, nbytes)
        except OSError:
            return None

    def close(self) -> None:
        self._mappable = None
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close


def _blocks_read() -> int:
    """What this thread has asked drives and servers for."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def _is_hit(descriptor: int, offset: int) -> bool:
    """Even a non-blocking read starts the I/O when it misses, and succeeds if the drive ends that at once."""
    before = _blocks_read()
    return _reads_without_waiting(descriptor, offset) and _blocks_read() == before


def _reads_without_waiting(descriptor: int, offset: int) -> bool:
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
