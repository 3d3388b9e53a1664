"""`gpuferry.open`: binary file objects whose I/O runs ahead of a reader and behind a writer."""

from __future__ import annotations

import contextlib
import errno
import gc
import io
import logging
import operator
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from ._appender import Appender
from ._cache import CacheAdvice
from ._client import BEFORE_EXIT, Caching, Path, Priority, default_client
from ._native import Buffer, Future
from ._pool import SCRATCH
from ._routing import Routing

if TYPE_CHECKING:
    from typing_extensions import Self

# Python's own buffer, in front of the daemon's, keeps small reads and writes cheap.
_BUFFER_BYTES = 64 << 10
_MAX_AHEAD_BYTES = 6 * SCRATCH.nbytes


class _Block(NamedTuple):
    start: int
    end: int
    buffer: Buffer
    future: Future


class _Raw(io.RawIOBase):
    def __init__(self, name: Path, size: int) -> None:
        self.name, self.size, self._position, self._process = name, size, 0, os.getpid()

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        bases = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        if whence not in bases or not 0 <= (position := bases[whence] + operator.index(offset)) < 1 << 63:
            raise OSError(
                errno.EINVAL, "a position must be from the start, here or the end, and not negative"
            )
        self._position = position
        return position


class _RawReader(_Raw):
    """Reads ahead by as much as has been read since the last seek, so that random reads waste little."""

    mode = "rb"

    def __init__(self, path: Path, priority: Priority, cached: bool | None) -> None:
        self._ferry, self._priority = default_client(), priority
        self._blocks: deque[_Block] = deque()
        self._handle = self._ferry.open(path)
        super().__init__(path, self._handle.size)
        self._cached: Caching = bool(cached)
        if cached is None and not self._handle.uses_cache:
            advice = CacheAdvice(self._ferry, path)
            self._cached = advice.probe() or advice.caching()
        self._run_start = self._requested = 0

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        position = self._position
        with memoryview(into) as whole, whole.cast("B") as view:
            if position >= self.size or not view:
                return 0
            block = self._block_at(position, len(view))
            try:
                block.future.result()
            except OSError:
                self._blocks.clear()
                raise
            count = min(len(view), block.end - position)
            view[:count] = memoryview(block.buffer)[position - block.start :][:count]
        self._position += count
        return count

    def _block_at(self, position: int, wanted: int) -> _Block:
        blocks = self._blocks
        # A forked child shares its parent's buffers, and cannot wait for its parent's transfers.
        if self._process != os.getpid() or not (blocks and blocks[0].start <= position <= self._requested):
            blocks.clear()
            self._run_start = self._requested = position - position % 4096
            self._process = os.getpid()
        while blocks and blocks[0].end <= position:
            blocks.popleft()
        run = position - self._run_start
        end = min(self.size, position + min(max(wanted, run), _MAX_AHEAD_BYTES))
        while (start := self._requested) < end:
            count = max(end - start, run)
            count = min(count + -count % 4096, SCRATCH.nbytes, self.size - start)
            buffer, names = SCRATCH.borrow(), ("read", "in_place", self._priority, "auto")
            span = buffer.address, count, False, buffer
            future = self._ferry._submit(self._handle, [(start, span)], names, cached=self._cached)
            blocks.append(_Block(start, start + count, buffer, future))
            self._requested += count
        return blocks[0]

    def close(self) -> None:
        super().close()
        self._blocks.clear()
        try:
            if hasattr(self, "_handle"):
                self._handle.close()
        except OSError as error:
            # At exit the connection closes first, which has already freed the handle.
            if error.errno != errno.ENOTCONN:
                raise


class _RawWriter(_Raw):
    mode = "wb"
    is_discarded = True

    def __init__(self, path: Path, priority: Priority) -> None:
        super().__init__(path, 0)
        self._has_failed = False
        self._handle = default_client().open(path, "atomic")
        self._file = Appender(default_client(), self._handle, priority, Routing())
        self.is_discarded = False

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with memoryview(data) as view:
            if self.is_discarded or not view.nbytes:
                return view.nbytes
            if self._process != os.getpid():
                raise OSError(
                    errno.EBADF, "the file belongs to the parent process; write it there", self.name
                )
            try:
                if self._position != self._file.offset:
                    self._file.move_to(self._position)
                self._file.copy(view.cast("B"))
            except BaseException:
                self._has_failed = True
                raise
            self._position += view.nbytes
            self.size = max(self.size, self._position)
            return view.nbytes

    def close(self) -> None:
        if self.closed:
            return
        super().close()
        if not hasattr(self, "_handle"):
            return
        with contextlib.closing(self._handle):
            if self.is_discarded or self._process != os.getpid():
                return
            if self._has_failed:
                raise OSError(errno.EIO, "a write failed, so the file was left as it was", self.name)
            self._file.wait()
            self._handle.commit()


class _Reader(io.BufferedReader):
    raw: _RawReader

    def read(self, size: int | None = -1, /) -> bytes:
        # Python would read the rest in pieces of a few KiB.
        return super().read(max(0, self.raw.size - self.tell()) if size in (None, -1) else size)


class _Writer(io.BufferedWriter):
    raw: _RawWriter
    _is_in_block = False

    def __enter__(self) -> Self:
        self._is_in_block, self._handled = True, sys.exc_info()[1]
        return super().__enter__()

    def close(self) -> None:
        # A wrapper closes its file as an exception passes. Only the end of this file's own block can decide.
        if not (self._is_in_block and sys.exc_info()[1] is not self._handled):
            super().close()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_in_block, self._handled = False, None
        self.raw.is_discarded |= kind is not None
        self.close()

    def __del__(self, own_process: Callable[[], int] = os.getpid) -> None:
        # A forked child inherits the buffered bytes, which only the parent may write.
        self.raw.is_discarded |= self.raw._process != own_process()
        super().__del__()


_writers: weakref.WeakSet[_Writer] = weakref.WeakSet()


@overload
def open(
    file: Path, mode: Literal["rb"] = "rb", *, priority: Priority = "normal", cached: bool | None = None
) -> io.BufferedReader: ...
@overload
def open(file: Path, mode: Literal["wb"], *, priority: Priority = "normal") -> io.BufferedWriter: ...
def open(
    file: Path, mode: str = "rb", *, priority: Priority = "normal", cached: bool | None = None
) -> io.BufferedReader | io.BufferedWriter:
    """Opens a path or a "FOLDER:path" as a seekable binary file, with the mode "rb" or "wb".

    A reader sees the file at the size that it had when it was opened. `cached` forces or forbids the page
    cache, which is otherwise used if it holds the file.

    A writer replaces the file atomically and durably when it is closed, and nothing is visible before that.
    If its `with` block raises, or a write fails, the earlier file stays.
    """
    os.fspath(file)
    if mode in ("rb", "br"):
        return _Reader(_RawReader(file, priority, cached), _BUFFER_BYTES)
    if mode not in ("wb", "bw"):
        raise ValueError(f"the mode cannot be {mode!r}; give 'rb' or 'wb', and use io.TextIOWrapper for text")
    _writers.add(writer := _Writer(_RawWriter(file, priority), _BUFFER_BYTES))
    return writer


def _close_writers() -> None:
    """Python closes a forgotten file as it shuts down, which is after the daemon's connection has closed."""
    # Python sets `last_value` for an uncaught exception, which an interactive prompt survives.
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for writer in [it for it in _writers if not it.closed]:
        why = "an exception ended the program while the file was open" if has_crashed else None
        writer.raw.is_discarded |= has_crashed
        try:
            # A wrapper may hold text that it has not passed on.
            for wrapper in gc.get_referrers(writer):
                if isinstance(wrapper, io.TextIOWrapper):
                    wrapper.close()
            writer.close()
        except OSError as error:
            why = str(error)
        if why:
            logging.getLogger("gpuferry").error("gpuferry: %r was not saved: %r", writer.name, why)


BEFORE_EXIT.append(_close_writers)
os.register_at_fork(after_in_child=_writers.clear)
