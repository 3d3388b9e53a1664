"""Reads tensors in groups. Each group is one transfer, and several are under way at once."""

import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from .. import _native
from .._boxes import Box
from .._cache import has_sibling_ranks
from .._client import READ, Client, tensor_in
from .._memory import Range, Stream, describe
from .._pool import SCRATCH
from ._format import Entry, SafetensorError
from ._model import Shard
from ._threads import Threads

# Small enough that allocating one group overlaps reading another, and that dropped tensors free memory.
GROUP_BYTES = 64 << 20
GROUPS_AT_ONCE = 8
# Each group in host memory holds a descriptor.
MOST_GROUPS = 128
# Below this, placing a tensor for direct I/O would waste more than its copy costs.
WORTH_A_PAGE = 64 << 10

# Held while a group's memory is allocated.
Turn = AbstractContextManager[object]


class Part(NamedTuple):
    """All or some of a tensor, and where it goes: into `target`, or else into a new tensor."""

    shard: Shard
    entry: Entry
    box: Box
    target: torch.Tensor | None = None


def whole(shard: Shard, entry: Entry) -> Part:
    return Part(shard, entry, Box(entry.offset, entry.dtype.itemsize, entry.shape, (), entry.shape))


def _goes_direct(part: Part) -> bool:
    target = part.target
    return target is not None and target.dtype == part.entry.dtype and target.is_contiguous()


def _groups(parts: Sequence[Part], most_bytes: int) -> Iterator[tuple[list[Part], int]]:
    group: list[Part] = []
    size = 0
    for part in parts:
        nbytes = part.box.nbytes
        if group and (
            size + nbytes > most_bytes
            or part.shard is not group[0].shard
            or _goes_direct(part) != _goes_direct(group[0])
        ):
            yield group, size
            group, size = [], 0
        group.append(part)
        size += nbytes
    if group:
        yield group, size


def _place(group: Sequence[Part]) -> tuple[list[int], int]:
    """Offsets in one buffer. A tensor lies as it does in the file's pages, if that suits its dtype."""
    places, end = [], 0
    for part in group:
        box, first = part.box, part.box.first_byte
        gap, nbytes = (first - end) % 4096, box.nbytes
        if first % box.itemsize or (gap and nbytes < WORTH_A_PAGE):
            gap = -end % box.itemsize
        places.append(end + gap)
        end += gap + nbytes
    return places, end


class Reader:
    """`cached` forces or forbids the page cache."""

    def __init__(self, ferry: Client, device: torch.device, cached: bool | None) -> None:
        self._ferry, self._device, self._cached = ferry, device, cached

    def _submit(self, group: Sequence[Part], ranges: Sequence[Range], stream: Stream) -> _native.Future:
        shard, cached = group[0].shard, self._cached
        if cached is None:
            # Columns share their pages with the columns that other ranks want.
            has_columns = not all(part.box.is_unbroken for part in group)
            cached = has_columns or has_sibling_ranks() or shard.cache.prefers_cache()
        return self._ferry._submit(shard.handle, ranges, READ, stream, cached=cached)

    def _into_new_memory(self, group: Sequence[Part], turn: Turn) -> list[torch.Tensor]:
        places, size = _place(group)
        # A buffer of its own would cost a small group far more than a copy does.
        is_small = size <= SCRATCH.nbytes // 4
        with turn:
            buffer = SCRATCH.borrow() if is_small else self._ferry.alloc(size)
        ranges: list[Range] = []
        for part, at in zip(group, places, strict=True):
            ranges += part.box.ranges((buffer.address + at, part.box.nbytes, False, buffer))
        future = self._submit(group, ranges, None)
        tensors = [
            tensor_in(buffer, at, it.box.lengths, it.entry.dtype)
            for it, at in zip(group, places, strict=True)
        ]
        _finish(group, future, tensors)
        if is_small:
            return [tensor.clone() for tensor in tensors]
        self._ferry._connected().release(buffer)
        return tensors

    def _start(self, group: Sequence[Part], turn: Turn) -> Callable[[], list[torch.Tensor]]:
        """Does what must happen on the caller's thread, whose CUDA stream counts. Returns the rest."""
        if _goes_direct(group[0]):
            tensors = [part.target for part in group if part.target is not None]
        elif self._device.type == "cuda":
            tensors = [torch.empty(it.box.lengths, dtype=it.entry.dtype, device=self._device) for it in group]
        else:
            return lambda: self._into_new_memory(group, turn)
        described = [describe(tensor, fills=True) for tensor in tensors]
        ranges = [
            it for part, (span, _) in zip(group, described, strict=True) for it in part.box.ranges(span)
        ]
        streams = {stream for span, stream in described if span[2]}
        future = self._submit(group, ranges, streams.pop() if len(streams) == 1 else None)
        return lambda: _finish(group, future, tensors)

    def _deliver(
        self, group: Sequence[Part], tensors: list[torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        # Nothing here keeps a tensor once it has been handed over.
        tensors.reverse()
        for part in group:
            if part.target is None:
                yield part.entry.name, tensors.pop().to(self._device)
            else:
                source = tensors.pop()
                yield part.entry.name, source if source is part.target else part.target.detach().copy_(source)

    def read_one(self, part: Part) -> torch.Tensor:
        return next(self._deliver([part], self._start([part], nullcontext())()))[1]

    def read(
        self, parts: Sequence[Part], memory_limit: int | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields in order. What is allocated stays within the limit, or is two tensors."""
        most_bytes = max(GROUP_BYTES, sum(part.box.nbytes for part in parts) // MOST_GROUPS)
        most_bytes = most_bytes if memory_limit is None else min(most_bytes, memory_limit // 4)
        pending: deque[tuple[list[Part], int, Future[list[torch.Tensor]]]] = deque()
        # The caller's loop still holds the group that it got last.
        held = 0
        # Allocations that shared a core would all be ready late, with the drive idle until then.
        turn = threading.Semaphore(max(1, len(os.sched_getaffinity(0)) // 2))

        def is_full(size: int) -> bool:
            if memory_limit is None:
                return len(pending) >= GROUPS_AT_ONCE
            return held + sum(waiting[1] for waiting in pending) + size > memory_limit

        with Threads(GROUPS_AT_ONCE) as threads:
            for group, size in _groups(parts, most_bytes):
                while pending and is_full(size):
                    held = pending[0][1]
                    yield from self._deliver(pending[0][0], pending.popleft()[2].result())
                pending.append((group, size, threads.submit(self._start(group, turn))))
            while pending:
                yield from self._deliver(pending[0][0], pending.popleft()[2].result())


def _finish(group: Sequence[Part], future: _native.Future, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    try:
        future.result()
        return tensors
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        done = getattr(error, "bytes_done", 0)
        name = next(
            (it.entry.name for it in group if (done := done - it.box.nbytes) < 0), group[-1].entry.name
        )
        raise SafetensorError(
            f"{group[0].shard.path!r} was cut short while tensor {name!r} was read"
        ) from error
