"""Files that stay readable for as long as they are needed, with a bounded number of descriptors.

The process keeps only its most recently used files open, here and in the daemon. Any other is reopened on
its next use, and only if its path still leads to the same file.
"""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import weakref
from typing import NamedTuple

import torch

from .._cache import CacheAdvice
from .._client import Client
from .._native import Handle
from ._errors import also

# Several ranks must fit into one user's half of a daemon's `ulimit -n`, which may be 1024.
MAX_OPEN_FILES = 32
# A quarter of the default `vm.max_map_count`.
MAX_MAPPINGS = 16384
MAX_OPEN_ATTEMPTS = 8
# The safetensors library raises FileNotFoundError for these too.
_BAD_PATH = errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL


class Opened(NamedTuple):
    """Both descriptors close when this object and the transfers that use it are gone."""

    handle: Handle
    cache: CacheAdvice


class Mapped:
    """A mapping of a file. It holds no descriptor, and keeps the file's bytes and its inode number."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._storage = torch.UntypedStorage.from_file(f"/proc/self/fd/{descriptor}", False, size)

    def read(self, offset: int, nbytes: int) -> bytearray:
        """The kernel copies the bytes, so a page that is lost gives an OSError and not SIGBUS."""
        if offset + nbytes > self._storage.nbytes():
            raise OSError(errno.ENODATA, "the file was cut short before it was mapped")
        data, done = bytearray(nbytes), 0
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            memory.seek(self._storage.data_ptr() + offset)
            while done < nbytes:
                done += memory.readinto(memoryview(data)[done:])
        return data


class _Parked(NamedTuple):
    """How to find a file again once its descriptors are closed."""

    path: str
    status: os.stat_result
    mapped: Mapped | None

    def is_same_file(self, status: os.stat_result) -> bool:
        # Without the mapping, a new file may have been given the old one's inode number.
        is_unchanged = (status.st_size, status.st_mtime_ns) == (self.status.st_size, self.status.st_mtime_ns)
        return (self.mapped is not None or is_unchanged) and os.path.samestat(status, self.status)


def unambiguous(ferry: Client, path: str) -> str:
    """The client would take a missing name with a colon for a mistyped folder. The library sees a file."""
    is_ambiguous = ":" in path.partition("/")[0] and not ferry._connected().is_in_named_folder(path)
    return f"./{path}" if is_ambiguous else path


def _open(ferry: Client, path: str) -> Opened:
    """Opens one and the same file here and in the daemon, even while its path is being replaced."""
    for attempt in range(MAX_OPEN_ATTEMPTS):
        cache = CacheAdvice(ferry, path)
        before = None if cache.descriptor is None else os.fstat(cache.descriptor)
        opened = Opened(ferry.open(path), cache)
        if before is None:
            return opened
        if not opened.handle.uses_cache:
            cache.probe()
        after = os.stat(ferry.local_path(path))
        # The ctime shows that a file was moved away and back. Some FUSE filesystems never repeat a ctime.
        if os.path.samestat(before, after) and (attempt or before.st_ctime_ns == after.st_ctime_ns):
            return opened
    raise OSError(errno.ESTALE, "the file keeps changing; load it when its writer has finished", path)


class File:
    """With `outlives_path`, the file can still be read after it has been replaced or deleted."""

    def __init__(self, ferry: Client, path: str, outlives_path: bool) -> None:
        self._ferry, self._path, self._outlives_path = ferry, path, outlives_path
        self._parked: _Parked | None = None
        try:
            self._opened: Opened | None = _open(ferry, unambiguous(ferry, path))
        except (OSError, ValueError) as error:
            if "\0" in path or getattr(error, "errno", None) in _BAD_PATH:
                raise also(error, FileNotFoundError) from None
            raise

    def source(self) -> Opened | Mapped:
        """The open file or, if its path no longer leads to it, its mapping."""
        source = self._opened or self._reopen()
        if isinstance(source, Opened):
            self._opened = source
            # A file that only the daemon can see stays open, since this process could not identify it again.
            if source.cache.descriptor is not None:
                _recent.use(self)
        return source

    def _reopen(self) -> Opened | Mapped:
        if (parked := self._parked) is None:
            raise ValueError(f"{self._path!r} is closed; open it again")
        try:
            opened = _open(self._ferry, parked.path)
            if opened.cache.descriptor is not None and parked.is_same_file(os.fstat(opened.cache.descriptor)):
                return opened
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EISDIR, errno.ESTALE, *_BAD_PATH):
                raise
        if parked.mapped is None:
            why = "the file was changed, replaced or deleted while it was being loaded; load it again"
            raise OSError(errno.ESTALE, why, self._path)
        return parked.mapped

    def park(self) -> None:
        """Gives up the descriptors. A thread that is using them keeps them until it has finished."""
        if (opened := self._opened) is None or (descriptor := opened.cache.descriptor) is None:
            return
        # If this fails, the file stays open: the error must not reach the reader of another file.
        with contextlib.suppress(OSError):
            status, mapped = os.fstat(descriptor), self._parked and self._parked.mapped
            if not mapped and self._outlives_path and len(_mappings) < MAX_MAPPINGS:
                with contextlib.suppress(RuntimeError):
                    _mappings.add(mapped := Mapped(descriptor, status.st_size))
            self._parked = _Parked(os.readlink(f"/proc/self/fd/{descriptor}"), status, mapped or None)
            self._opened = None

    def close(self) -> None:
        _recent.forget(self)
        self._opened = self._parked = None


class _Recent:
    """The open files, with the least recently used first."""

    def __init__(self) -> None:
        self._files: weakref.WeakKeyDictionary[File, None] = weakref.WeakKeyDictionary()
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        # The garbage collector can close an abandoned iterator's files while its thread holds the lock.
        self._lock = threading.RLock()

    def use(self, file: File) -> None:
        with self._lock:
            self._files.pop(file, None)
            self._files[file] = None
            if len(self._files) <= MAX_OPEN_FILES:
                return
            oldest = next(iter(self._files), file)
            self._files.pop(oldest, None)
        oldest.park()

    def forget(self, file: File) -> None:
        with self._lock:
            self._files.pop(file, None)


_recent = _Recent()
_mappings: weakref.WeakSet[Mapped] = weakref.WeakSet()
