"""Stops two workers of a `DataLoader` from reading into the same shared bytes.

Workers share the `alloc` memory that their dataset made before the fork, and every tensor that was pickled
for them. Nothing orders their reads, so one worker would overwrite the sample that another is about to use.
Each worker therefore keeps a lock on the bytes that it last read into, until its next read there or its exit.
"""

from __future__ import annotations

import fcntl
import os
import struct
import sys
import zlib
from collections.abc import Sequence

from . import _native
from ._memory import Range

_OFD_GETLK, _OFD_SETLK = 36, 37
# Beyond every address, a worker also locks one byte that stands for the source of its read.
_SOURCES = 1 << 62

# This process's own descriptor of each shared memory file, by inode. Its locks belong to that descriptor.
_descriptors: dict[tuple[int, ...], int] = {}
# The start and length of the locks for each allocation, by its inode and its position.
_locks: dict[tuple[tuple[int, ...], int], tuple[tuple[int, int], ...]] = {}


def _after_fork() -> None:
    _locks.clear()
    while _descriptors:
        os.close(_descriptors.popitem()[1])


def _lock(descriptor: int, command: int, kind: int, start: int, length: int) -> int:
    request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
    return int(struct.unpack_from("h", fcntl.fcntl(descriptor, command, request))[0])


def _is_locked_by_another(descriptor: int, start: int, length: int) -> bool:
    return _lock(descriptor, _OFD_GETLK, fcntl.F_WRLCK, start, length) != fcntl.F_UNLCK


def _shared_memory(address: int, nbytes: int, owner: object) -> tuple[str, int, int] | None:
    """Its file's path, and the positions of its allocation and of the range, which all workers agree on."""
    if isinstance(owner, _native.TensorMemory) and owner.is_shared:
        position = address - owner.storage.data_ptr()
        try:
            descriptor = owner.storage._get_shared_fd()
        except RuntimeError:
            # With the sharing strategy "file_system", a storage has a name and no descriptor.
            return f"/dev/shm/{os.fsdecode(owner.storage._share_filename_cpu_()[1])}", 0, position
        return (f"/proc/self/fd/{descriptor}", 0, position) if descriptor >= 0 else None
    found = _native.inherited_memory(address, nbytes)
    return None if found is None else (f"/proc/self/fd/{found[0]}", found[1], address)


def in_data_loader() -> bool:
    """Whether this process is a worker of a `DataLoader`."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def claim(file: _native.Handle | int | str, ranges: Sequence[Range]) -> None:
    """In a worker, claims a read's first range in each shared allocation. Raises if another worker has it."""
    if not in_data_loader():
        return
    # Each worker numbers its own descriptors.
    name = os.fstat(file)[1:3] if isinstance(file, int) else file
    claimed = set()
    for offset, (address, nbytes, _, owner), *_ in ranges:
        if nbytes and (shared := _shared_memory(address, nbytes, owner)) and shared[:2] not in claimed:
            claimed.add(shared[:2])
            source = zlib.crc32(repr((name, offset - shared[2], shared[1])).encode())
            _claim_range(shared[0], shared[1], (shared[2], nbytes), (_SOURCES + source, 1))


def _claim_range(path: str, allocation: int, memory: tuple[int, int], source: tuple[int, int]) -> None:
    inode = os.stat(path)[1:3]
    if (descriptor := _descriptors.get(inode)) is None:
        descriptor = _descriptors[inode] = os.open(path, os.O_RDONLY)
    if (earlier := _locks.get((inode, allocation), ())) != (source, memory):
        for start, length in reversed(earlier):
            _lock(descriptor, _OFD_SETLK, fcntl.F_UNLCK, start, length)
        _locks[inode, allocation] = source, memory
        for start, length in source, memory:
            _lock(descriptor, _OFD_SETLK, fcntl.F_RDLCK, start, length)
    # Two workers that read the same bytes of a file into the same place do each other no harm.
    if _is_locked_by_another(descriptor, *memory) and not _is_locked_by_another(descriptor, *source):
        raise RuntimeError(
            "another DataLoader worker reads into this memory too, since it was allocated before the workers "
            "started and they share it; allocate it in the worker, for example on the first __getitem__"
        )


os.register_at_fork(after_in_child=_after_fork)
