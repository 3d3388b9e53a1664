"""Writes a file sequentially in a few large transfers. Large pieces are written from their own memory,
and the small pieces between them are copied into a shared buffer."""

from __future__ import annotations

import contextlib
import ctypes
import io
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _native
from ._client import Client, Path, Priority, default_client
from ._memory import Range, Span, Stream
from ._pool import SCRATCH
from ._routing import Routing

if TYPE_CHECKING:
    import torch

BATCH_BYTES = 64 << 20
MAX_BATCHES_IN_FLIGHT = 4
# `add_host_memory` copies less than this, which is cheaper than a transfer of its own.
MIN_REFERRED_BYTES = 4 << 20

_ADDRESS_SPACE = ctypes.c_ubyte * (1 << 56)


class Appender:
    def __init__(self, ferry: Client, handle: _native.Handle, priority: Priority, routing: Routing) -> None:
        self._ferry, self._handle, self._priority, self._routing = ferry, handle, priority, routing
        self.offset = 0
        self._pending: deque[list[_native.Future]] = deque()
        self._begin_batch()

    def _begin_batch(self) -> None:
        self._scratch, self._used, self._batch_start = SCRATCH.borrow(), 0, self.offset
        # Shared host memory, ordinary host memory and each GPU stream's memory get separate transfers.
        self._batch: dict[tuple[bool, torch.device | None, Stream], list[Range]] = {}

    def copy(self, data: bytes | memoryview) -> None:
        """Appends a copy of `data`, which the caller may then change or free."""
        rest = memoryview(data)
        while rest:
            at = self._used + (self.offset - self._used) % 4096
            count = min(len(rest), len(self._scratch) - at)
            if count <= 0:
                self._send()
                continue
            memoryview(self._scratch)[at : at + count] = rest[:count]
            self._used, rest = at + count, rest[count:]
            self._add((self._scratch.address + at, count, False, self._scratch), True, None, None)

    def add_host_memory(self, span: Span) -> None:
        """Appends memory that must not change until `wait` returns.

        Partial pages would go through the page cache, so those at the ends are copied to join their
        neighbours.
        """
        address, nbytes, _, owner = span
        data = memoryview(_ADDRESS_SPACE.from_address(address)).cast("B")[:nbytes]
        if nbytes < MIN_REFERRED_BYTES:
            return self.copy(data)
        start, end = -self.offset % 4096, nbytes - (self.offset + nbytes) % 4096
        self.copy(data[:start])
        for at in range(start, end, BATCH_BYTES):
            self.refer((address + at, min(BATCH_BYTES, end - at), False, owner), None, None)
        self.copy(data[end:])

    def refer(self, span: Span, device: torch.device | None, stream: Stream) -> None:
        """Appends memory without copying it. The memory must not change until `wait` returns."""
        self._add(span, not span[2] and _native.shared_start(span[0], span[1]) is not None, device, stream)
        if self.offset - self._batch_start >= BATCH_BYTES:
            self._send()

    def _add(self, span: Span, is_shared: bool, device: torch.device | None, stream: Stream) -> None:
        ranges = self._batch.setdefault((is_shared, device if span[2] else None, stream), [])
        offset, self.offset = self.offset, self.offset + span[1]
        # Copies that follow each other in the file do so in the scratch buffer too.
        if ranges and span[3] is self._scratch is ranges[-1][1][3]:
            start, (address, nbytes, *_) = ranges[-1][:2]
            if start + nbytes == offset:
                ranges[-1] = start, (address, nbytes + span[1], False, self._scratch)
                return
        ranges.append((offset, span))

    def _send(self) -> None:
        futures = [
            self._routing.submit(self._ferry, self._handle, ranges, "write", self._priority, kind[2])
            for kind, ranges in self._batch.items()
        ]
        self._pending.append(futures)
        self._wait(MAX_BATCHES_IN_FLIGHT - 1)
        self._begin_batch()

    def _wait(self, keep: int) -> None:
        while len(self._pending) > keep:
            for future in self._pending.popleft():
                future.result()

    def wait(self) -> None:
        """Waits until all that was appended has been written."""
        self._send()
        self._wait(0)

    def move_to(self, offset: int) -> None:
        """Continues at another offset. Earlier writes end first, since overlapping ones are unordered."""
        if self._batch or self._pending:
            self.wait()
        self.offset = self._batch_start = offset


class AppenderStream(io.RawIOBase):
    """An `Appender` as the file object that PyTorch's own code writes to. Closing it closes nothing."""

    def __init__(self, file: Appender) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.offset

    def write(self, data: Any) -> int:
        with memoryview(data) as view:
            if view.nbytes:
                self._file.copy(view.cast("B"))
            return view.nbytes


@contextlib.contextmanager
def new_file(
    path: Path,
    size: int,
    priority: Priority,
    routing: Routing,
    device: str | None = None,
    replace_name: bool = True,
) -> Iterator[Appender]:
    """Writes a file of about `size` bytes. It appears at the end of the block, whole and durable."""
    ferry = default_client()
    with ferry.open(path, "atomic", expected_size=size, device=device, replace_name=replace_name) as handle:
        file = Appender(ferry, handle, priority, routing)
        yield file
        file.wait()
