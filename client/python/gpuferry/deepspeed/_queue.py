"""The operations that a DeepSpeed handle has submitted since its last wait.

DeepSpeed's threads run operations in submission order, but the daemon does not. So an operation that
conflicts with an earlier one, in a file or in memory, first waits for all earlier operations.
"""

from __future__ import annotations

import errno
import os
import sys
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from .. import _native
from .._client import READ, Client, Tuning, default_client, tensor_in
from .._memory import Range, describe
from .._pool import Pool
from .._report import Call
from .._storages import check_allocated

# Reads up to this size are batched: a separate transfer for each would cost more than the I/O.
MAX_BATCHED_BYTES = 64 << 10
READS_PER_BATCH = 32

_WRITE = ("write", "in_place", "normal", "auto")
_SNAPSHOTS = Pool(8 << 20, max_idle=16)
_announced_pid = 0
# Each operation checks for a fork, and a system call would be a large part of a small read's cost.
_pid = os.getpid()


class TransferError(RuntimeError, OSError):
    """DeepSpeed's callers expect a RuntimeError, and gpuferry's an OSError."""


def _after_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_after_fork)


def client() -> Client:
    """Returns the process's client. The first call in each process prints which daemon it uses."""
    global _announced_pid
    ferry = default_client()
    if _announced_pid != _pid:
        _announced_pid = _pid
        daemon = "a private daemon" if ferry.is_private else f"the daemon at {ferry.socket!r}"
        sys.stderr.write(f"gpuferry: process {_announced_pid} runs DeepSpeed's I/O through {daemon}\n")
    return ferry


def _copy_back(tensor: torch.Tensor, source: torch.Tensor) -> None:
    try:
        check_allocated(tensor)
    except ValueError as error:
        raise OSError(errno.ESTALE, f"{error}, and keep it until wait() returns") from None
    tensor.detach().copy_(source)


class _IntervalSet:
    """A set of half-open ranges, stored as a sorted list of their boundaries."""

    def __init__(self) -> None:
        self.edges: list[int] = []

    def overlaps(self, start: int, end: int) -> bool:
        before = bisect_right(self.edges, start)
        return before % 2 == 1 or bisect_left(self.edges, end) > before

    def add(self, start: int, end: int) -> None:
        first, last = bisect_left(self.edges, start), bisect_right(self.edges, end)
        self.edges[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)


@dataclass
class _FileUse:
    """The pending reads and writes of one file."""

    is_read: bool = False
    written: _IntervalSet = field(default_factory=_IntervalSet)


class Queue:
    """Not thread-safe: the caller holds a lock around every call."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._process = _pid
        # Transfers in flight, each with an optional callback to run when it succeeds.
        self._pending: deque[tuple[_native.Future, Callable[[], object] | None]] = deque()
        self._failure: OSError | None = None
        self._count = self._bytes = 0
        self._forget_uses()

    def _forget_uses(self) -> None:
        self._batches: dict[str, list[Range]] = {}
        self._opened: dict[tuple[str, bool], tuple[str, _FileUse]] = {}
        self._files: dict[tuple[int, int], _FileUse] = {}
        self._targets, self._sources = _IntervalSet(), _IntervalSet()

    def _use_of(self, descriptor: int) -> _FileUse:
        stat = os.fstat(descriptor)
        return self._files.setdefault((stat.st_dev, stat.st_ino), _FileUse())

    def _open(self, path: str, writes: bool) -> tuple[str, _FileUse]:
        """Opens as DeepSpeed does, so that a missing file fails at once and a new file gets mode 0600."""
        if (opened := self._opened.get((path, writes))) is None:
            access = os.O_WRONLY | os.O_CREAT if writes else os.O_RDONLY
            try:
                descriptor = os.open(path, access | os.O_NONBLOCK, 0o600)
            except BlockingIOError:
                # It is a regular file, and a process that has mapped it is giving up its lease.
                descriptor = os.open(path, access, 0o600)
            try:
                opened = self._opened[path, writes] = (
                    os.path.join(os.getcwd(), path),
                    self._use_of(descriptor),
                )
            finally:
                os.close(descriptor)
        return opened

    def read(self, tensor: torch.Tensor, path: str, offset: int) -> None:
        destination = tensor if tensor.is_contiguous() else torch.empty(tensor.shape, dtype=tensor.dtype)
        span, stream = describe(destination, fills=True)
        start, end = span[0], span[0] + span[1]
        file, use = self._open(path, False)
        if (
            self._targets.overlaps(start, end)
            or (self._sources.edges and self._sources.overlaps(start, end))
            or (use.written.edges and use.written.overlaps(offset, offset + span[1]))
        ):
            self.drain()
            file, use = self._open(path, False)
        use.is_read = True
        self._targets.add(start, end)
        if span[1] <= MAX_BATCHED_BYTES and destination is tensor and not span[2] and offset >= 0:
            batch = self._batches.setdefault(file, [])
            batch.append((offset, span))
            if len(batch) == READS_PER_BATCH:
                self._submit_batches()
        else:
            copy_back = None if destination is tensor else lambda: _copy_back(tensor, destination)
            future = client()._submit(file, [(offset, span)], READ, stream, self._tuning)
            self._pending.append((future, copy_back))
        self._count += 1
        self._bytes += span[1]

    def write(self, tensor: torch.Tensor, file: str | int, offset: int, snapshot: bool) -> None:
        """With `snapshot`, the caller may change the tensor as soon as this returns."""

        def open_file() -> tuple[str | int, _FileUse]:
            return (file, self._use_of(file)) if isinstance(file, int) else self._open(file, True)

        target, use = open_file()
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        may_be_filled = (
            self._targets.overlaps(start, end) if tensor.is_contiguous() else bool(self._targets.edges)
        )
        if may_be_filled or use.is_read or use.written.overlaps(offset, offset + tensor.nbytes):
            self.drain()
            target, use = open_file()
        use.written.add(offset, offset + tensor.nbytes)
        if snapshot:
            self._write_snapshot(tensor, target, offset)
        else:
            self._sources.add(start, end)
            self._submit_write(tensor, target, offset)
        self._count += 1
        self._bytes += end - start

    def _submit_write(self, memory: object, file: str | int, offset: int) -> None:
        span, stream = describe(memory, fills=False)
        self._pending.append((client()._submit(file, [(offset, span)], _WRITE, stream, self._tuning), None))

    def _write_snapshot(self, tensor: torch.Tensor, file: str | int, offset: int) -> None:
        """Writes a copy of the tensor in pieces. Each piece is in flight while the next is copied."""
        check_allocated(tensor)
        data = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
        if data.numel() <= _SNAPSHOTS.nbytes // 8:
            return self._submit_write(data.to("cpu", copy=True), file, offset)
        done = 0
        while done < data.numel():
            self._collect(lambda future: future.done())
            skew = (offset + done) % 4096
            count = min(data.numel() - done, _SNAPSHOTS.nbytes - skew)
            piece = tensor_in(_SNAPSHOTS.borrow(), skew, (count,), torch.uint8).copy_(
                data[done : done + count]
            )
            self._submit_write(piece, file, offset + done)
            done += count

    def _submit_batches(self) -> None:
        while self._batches:
            file, ranges = self._batches.popitem()
            self._pending.append((client()._submit(file, ranges, READ), None))

    def _collect(self, is_wanted: Callable[[_native.Future], bool]) -> None:
        while self._pending and is_wanted(self._pending[0][0]):
            future, copy_back = self._pending[0]
            try:
                future.result()
                if copy_back is not None:
                    copy_back()
            except OSError as error:
                self._failure = self._failure or error
            self._pending.popleft()

    def drain(self) -> None:
        """Waits for all operations. The count and any failure are kept for `wait`."""
        self._submit_batches()
        self._collect(lambda _: True)
        self._forget_uses()

    def wait(self) -> int:
        with Call("DeepSpeed aio", self._bytes, count=self._count):
            self.drain()
        count, failure = self._count, self._failure
        self._count, self._bytes, self._failure = 0, 0, None
        if failure is not None:
            raise TransferError(str(failure)) from failure
        return count

    def is_inherited(self) -> bool:
        return self._process != _pid

    def __del__(self) -> None:
        if (self._pending or self._batches) and not self.is_inherited() and not sys.is_finalizing():
            self.wait()
