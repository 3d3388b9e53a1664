"""Reads a file into new, ordinary memory or into the page cache, many pieces at once.

New memory costs more to fault in than to fill. So a pool's threads each fault in one piece and then have the
daemon fill it, and the faults of some pieces overlap the reads of others.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cached_property, partial

from . import _native
from ._cache import is_resident
from ._client import READ, Caching, Client, default_client
from ._fallback import Declined
from ._memory import Range, Span, Stream
from ._pool import Pool
from ._threads import Threads

PIECE_BYTES = 16 << 20
# The kernel fills the page cache fastest by long reads.
_CACHED_TUNING = PIECE_BYTES, 1, 1, None, None
# Below this many bytes a second, a filesystem is so slow that a later read should find the file cached.
_SLOW_RATE = 500e6
_MAX_REMEMBERED_READS = 1 << 16

# Bytes that are wanted only in the page cache are read into these.
_DISCARDED = Pool(PIECE_BYTES, max_idle=4)
# For each filesystem: the bytes read from it directly, and the best rate among those reads.
_direct_reads: dict[int, tuple[int, float]] = {}
_filesystems: dict[int, tuple[bool, bool]] = {}
_read_counts: dict[tuple[object, ...], int] = {}


def _start_threads() -> None:
    global _threads
    _threads = Threads(min(max(len(os.sched_getaffinity(0)), 4), 16))


_threads: Threads
_start_threads()
os.register_at_fork(after_in_child=_start_threads)


class FileChanged(Declined):
    """The path no longer leads to the file that the caller has open."""


def version_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _describe_filesystem(path: str, device: int) -> tuple[bool, bool]:
    """Whether it is a network filesystem, and whether it is FUSE. Asking costs a call to its server."""
    if device not in _filesystems:
        with contextlib.suppress(OSError):
            _filesystems[device] = _native.describe_filesystem(path)
    return _filesystems.get(device, (False, False))


def _pieces(ranges: Iterable[tuple[int, Span]]) -> Iterator[list[Range]]:
    piece: list[Range] = []
    room = PIECE_BYTES
    for offset, (address, nbytes, _, owner) in ranges:
        while nbytes:
            # A range is cut at a page of the file, so that no page is read twice.
            count = nbytes if nbytes <= room else min(nbytes, room + -(offset + room) % 4096)
            piece.append((offset, (address, count, False, owner)))
            offset, address, nbytes, room = offset + count, address + count, nbytes - count, room - count
            if room <= 0:
                yield piece
                piece, room = [], PIECE_BYTES
    if piece:
        yield piece


class Source:
    """One version of a file, which the caller keeps open or mapped.

    Most FUSE filesystems empty a file's page cache whenever a process opens the file. So there the daemon
    keeps it open until `close`, and elsewhere opens it for each transfer.
    """

    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path, self.size, self.version = path, status.st_size, version_of(status)
        self._is_remote, self._is_on_fuse = _describe_filesystem(path, status.st_dev)
        # Whether the next piece is likely to wait for a server for longer than its memory takes to fault in.
        self._waits_for_server = self._is_remote
        self._handles: dict[Client, _native.Handle] | None = {} if self._is_on_fuse else None

    def close(self) -> None:
        """Waits until the daemon has closed the file. Until then FUSE cannot remove the file's directory."""
        handles, self._handles = self._handles or {}, None
        for handle in list(handles.values()):
            with contextlib.suppress(OSError):
                handle.close()

    def _keep_open(self) -> _native.Handle | None:
        """The caller's thread does this, since the pool's threads would each open the file."""
        if (handles := self._handles) is None:
            return None
        if (ferry := default_client()) not in handles:
            try:
                handles.setdefault(ferry, ferry.open(self.path))
            except OSError:
                self.check_unchanged()
                raise
        return handles[ferry]

    def check_unchanged(self) -> None:
        """Only the caller's own descriptor or mapping can still read a file that has lost its path."""
        with contextlib.suppress(OSError):
            if version_of(os.stat(self.path)) == self.version:
                return
        raise FileChanged("the file was changed, replaced or deleted after it was opened")

    def is_resident(self, offset: int = 0, nbytes: int | None = None) -> bool:
        """A file that is being kept open counts as cold, since opening it to look would make it so."""
        if self._handles:
            return False
        with open(self.path, "rb", buffering=0) as file:
            return is_resident(file.fileno(), offset, nbytes)

    def read_count(self, offset: int = 0) -> int:
        """How often this process has read at this offset before.

        A second read should go through the page cache, since more are likely. If a third finds the bytes
        uncached, the cache cannot keep them.
        """
        return _read_counts.get((self.version, offset), 0)

    def count_read(self, offset: int = 0) -> int:
        """Adds one to `read_count`, and returns what it was."""
        if len(_read_counts) >= _MAX_REMEMBERED_READS:
            _read_counts.clear()
        _read_counts[self.version, offset] = (earlier := self.read_count(offset)) + 1
        return earlier

    def is_slow(self) -> bool:
        """Whether direct reads have shown that going through the page cache would cost nothing here."""
        nbytes, best_rate = _direct_reads.get(self.version[0], (0, 0.0))
        return nbytes >= 2 * PIECE_BYTES and best_rate < _SLOW_RATE and not self._shuns_page_cache

    @cached_property
    def _shuns_page_cache(self) -> bool:
        """On FUSE, each rank's open empties the page cache for the others. That matters if the daemon can
        share their reads instead."""
        return default_client()._connected().shares_reads and self._is_on_fuse

    @cached_property
    def uses_cache(self) -> bool:
        """Whether the daemon reads it through its cache."""
        if kept := self._keep_open():
            return kept.uses_cache
        with default_client().open(self.path) as handle:
            return handle.uses_cache

    @property
    def suits_mapping(self) -> bool:
        """Whether to fill the page cache and map the bytes. A mapping cannot use the daemon's cache."""
        return not (self._shuns_page_cache or self.uses_cache)

    def read(self, ranges: Iterable[tuple[int, Span]], cached: Caching, stream: Stream = None) -> Fetch:
        """Starts to fill memory that nothing else uses yet. Any GPU memory is on one GPU."""
        self._keep_open()
        ranges = sorted(ranges, key=lambda it: it[0])
        on_host = [it for it in ranges if not it[1][2]]
        on_gpu: list[Range] = [it for it in ranges if it[1][2]]
        for _, (address, nbytes, _, _) in on_host:
            _native.prefer_huge_pages(address, nbytes)
        work: list[Callable[[], object]] = [
            partial(self._read_to_host, piece, cached) for piece in _pieces(on_host)
        ]
        return Fetch(self, [partial(self._transfer, on_gpu, cached, stream), *work] if on_gpu else work)

    def cache(self, extents: Iterable[tuple[int, int]]) -> Fetch:
        """Starts to bring these offsets and lengths into the page cache."""
        self._keep_open()
        ranges = ((offset, (0, nbytes, False, None)) for offset, nbytes in sorted(extents))
        return Fetch(self, [partial(self._read_to_cache, piece) for piece in _pieces(ranges)])

    def _read_to_host(self, piece: list[Range], cached: Caching) -> None:
        populate = partial(_native.populate, [it[1][:2] for it in piece])
        # A server should not stand idle while the memory is faulted in. But a fast read would end first, and
        # its copy would then race with the faults.
        if not (is_overlapped := self._waits_for_server):
            populate()
        done = self._transfer(piece, cached or self.is_slow(), None, populate if is_overlapped else None)
        is_fast = (
            done.bytes_from_cache or not done.bytes_shared and done.bytes > done.timing.storage * _SLOW_RATE
        )
        self._waits_for_server = self._is_remote and not is_fast

    def _read_to_cache(self, piece: list[Range]) -> None:
        buffer, used = _DISCARDED.borrow(), 0
        ranges: list[Range] = []
        for offset, (_, nbytes, _, _), *_ in piece:
            # A piece may be longer than the buffer by part of a page, which the kernel reads whole.
            nbytes = min(nbytes, len(buffer) - used)
            ranges.append((offset, (buffer.address + used, nbytes, False, buffer)))
            used += nbytes
        self._transfer(ranges, True, None)

    def _transfer(
        self,
        ranges: list[Range],
        cached: Caching,
        stream: Stream,
        meanwhile: Callable[[], None] | None = None,
    ) -> _native.Completion:
        tuning = _CACHED_TUNING if cached and not ranges[0][1][2] else None
        ferry = default_client()
        file = (self._handles or {}).get(ferry, self.path)
        future = ferry._submit(file, ranges, READ, stream, tuning, cached)
        if meanwhile:
            meanwhile()
        done = future.result()
        if not cached and done.bytes >= 1 << 20 and done.timing.storage:
            nbytes, best_rate = _direct_reads.get(self.version[0], (0, 0.0))
            best_rate = max(best_rate, done.bytes / done.timing.storage)
            _direct_reads[self.version[0]] = nbytes + done.bytes, best_rate
        return done


class Fetch:
    """Reads that are under way. If it is dropped, those that have not started are not made."""

    def __init__(self, source: Source, work: Iterable[Callable[[], object]]) -> None:
        self._source, self._process, self._is_checked = source, os.getpid(), False
        self._futures: list[Future[object]] = []
        self._futures.extend(map(_threads.submit, work))

    def wait(self) -> None:
        if not self._is_checked:
            try:
                for future in self._futures:
                    future.result()
            except OSError:
                self._source.check_unchanged()
                raise
            self._source.check_unchanged()
            self._is_checked = True

    def __del__(self) -> None:
        # In a forked child, a future's lock may be held by a thread that is not there.
        if not self._is_checked and self._process == os.getpid():
            for future in self._futures:
                future.cancel()
