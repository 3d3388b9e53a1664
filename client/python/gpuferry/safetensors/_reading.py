"""Reads tensors in groups. A group is one transfer if it can be, and several are in flight at once."""

from __future__ import annotations

import errno
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar

import torch

from .. import _native
from .._boxes import Box
from .._cache import has_sibling_ranks
from .._client import Caching, Client, tensor_in
from .._memory import Span, Stream, describe
from .._pool import SCRATCH
from .._routing import MIN_GDS_BYTES, Routing, cancel_and_wait
from .._threads import Threads
from ._errors import SafetensorError
from ._files import MAX_OPEN_FILES, Mapped, Opened
from ._format import Entry
from ._model import Shard

# Small enough that allocating one group overlaps reading another, and that dropped tensors free memory.
GROUP_BYTES = 64 << 20
FIRST_GROUP_BYTES = 16 << 20
MAX_GROUPS_IN_FLIGHT = 8
# Each group in host memory is a mapping of its own, so large models get larger groups.
MAX_GROUPS = 128
# For smaller tensors, the padding that aligns one for direct I/O would cost more than copying it.
MIN_ALIGNED_BYTES = 64 << 10
# For a group this small, allocating a shared buffer costs far more than copying from a pooled one.
MAX_SMALL_GROUP_BYTES = SCRATCH.nbytes // 4

_AT_ONCE = Threads(0)

T = TypeVar("T")
# Held while a group's memory is allocated.
AllocationGuard = AbstractContextManager[object]


class Part(NamedTuple):
    """All or some of a tensor, and where it goes: into `target`, or else into a new tensor."""

    shard: Shard
    entry: Entry
    box: Box
    target: torch.Tensor | None = None


def whole(shard: Shard, entry: Entry) -> Part:
    return Part(shard, entry, Box(entry.offset, entry.dtype.itemsize, entry.shape, (), entry.shape))


def _is_read_in_place(part: Part) -> bool:
    target = part.target
    if target is None or target.dtype != part.entry.dtype:
        return False
    return target.is_contiguous() and not (target.is_conj() or target.is_neg())


def _groups(parts: Sequence[Part], max_bytes: int) -> Iterator[tuple[list[Part], int]]:
    """The first groups are smaller, since the source is idle until one has been allocated."""
    group: list[Part] = []
    size, limit = 0, min(max_bytes, FIRST_GROUP_BYTES)
    for part in parts:
        nbytes = part.box.nbytes
        if group and (
            size + nbytes > limit
            or part.shard is not group[0].shard
            or _is_read_in_place(part) != _is_read_in_place(group[0])
        ):
            yield group, size
            group, size, limit = [], 0, min(max_bytes, 2 * limit)
        group.append(part)
        size += nbytes
    if group:
        yield group, size


def _place(group: Sequence[Part]) -> tuple[list[int], int]:
    """Lays a group out in one buffer. A tensor keeps its offset within a page if its dtype allows."""
    places, end = [], 0
    for part in group:
        box, first = part.box, part.box.first_byte
        gap, nbytes = (first - end) % 4096, box.nbytes
        if first % box.itemsize or (gap and nbytes < MIN_ALIGNED_BYTES):
            gap = -end % box.itemsize
        places.append(end + gap)
        end += gap + nbytes
    return places, end


class _Memory(NamedTuple):
    """Where a part is read to."""

    span: Span
    gpu: torch.device | None = None
    stream: Stream = None


class _Transfer(NamedTuple):
    parts: list[Part]
    future: _native.Future


class Reader:
    """`cached` forces or forbids the page cache. `has_other_ranks` says that others load the model too.

    With `may_map`, host tensors of a file in the page cache are mappings of it.
    """

    def __init__(
        self,
        ferry: Client,
        device: torch.device,
        routing: Routing,
        cached: bool | None,
        has_other_ranks: bool,
        may_map: bool = False,
    ) -> None:
        self._ferry, self._device, self._routing, self._cached = ferry, device, routing, cached
        self._has_other_ranks = has_other_ranks
        self.may_map = may_map and cached is not False and device.type == "cpu"
        self._uses_gds: weakref.WeakKeyDictionary[Shard, dict[torch.device, bool]] = (
            weakref.WeakKeyDictionary()
        )

    def _caching(self, file: Opened, group: Sequence[Part]) -> Caching:
        if self._cached is not None:
            return self._cached
        # Columns share their pages with the columns that other ranks want.
        has_columns = not all(part.box.is_contiguous for part in group)
        return file.cache.caching(has_columns or self._has_other_ranks or has_sibling_ranks())

    def _takes_gds(self, file: Opened, part: Part, gpu: torch.device | None) -> bool:
        """Whether the part is read directly even if the rest of its group goes through host memory."""
        shard, is_long = part.shard, part.box.is_contiguous and part.box.nbytes >= MIN_GDS_BYTES
        if gpu is None or not is_long or self._cached or file.cache.was_resident:
            return False
        known = self._uses_gds.setdefault(shard, {})
        if gpu not in known:
            known[gpu] = self._routing.takes_gds(self._ferry, file.handle, gpu)
        return known[gpu]

    def _submit(self, file: Opened, group: Sequence[Part], memories: Sequence[_Memory]) -> list[_Transfer]:
        caching = self._caching(file, group)
        by_kind: dict[tuple[Caching, torch.device | None, Stream], list[tuple[Part, Span]]] = {}
        for part, (span, gpu, stream) in zip(group, memories):
            cached = False if caching and self._takes_gds(file, part, gpu) else caching
            by_kind.setdefault((cached, gpu, stream), []).append((part, span))
        transfers = []
        for (cached, _, stream), pairs in by_kind.items():
            ranges = [it for part, span in pairs for it in part.box.ranges(span)]
            future = self._routing.submit(self._ferry, file.handle, ranges, "read", "normal", stream, cached)
            transfers.append(_Transfer([part for part, _ in pairs], future))
        return transfers

    def _into_new_memory(self, group: Sequence[Part], guard: AllocationGuard) -> list[torch.Tensor]:
        if isinstance(file := group[0].shard.file.source(), Mapped):
            return [_copy_from(file, part) for part in group]
        places, size = _place(group)
        is_small = size <= MAX_SMALL_GROUP_BYTES
        with guard:
            buffer = SCRATCH.borrow() if is_small else self._ferry.alloc(size)
        memories = [
            _Memory((buffer.address + at, part.box.nbytes, False, buffer)) for part, at in zip(group, places)
        ]
        transfers = self._submit(file, group, memories)
        memory = _native.alloc_private(size) if is_small else buffer
        tensors = [tensor_in(memory, at, it.box.lengths, it.entry.dtype) for it, at in zip(group, places)]
        _finish(transfers, tensors)
        if is_small:
            memoryview(memory)[:] = memoryview(buffer)[:size]
        else:
            # Like the library's tensors, these must not be shared with a forked child or hold a descriptor.
            buffer._make_private()
        return tensors

    def _map(self, group: Sequence[Part]) -> list[torch.Tensor] | None:
        """The group as views of the page cache, if it can be and is not too small to be worth a mapping."""
        if not (self.may_map and group[0].target is None):
            return None
        file = group[0].shard.file.source()
        if not (isinstance(file, Opened) and file.cache.was_resident):
            return None
        starts, sizes = [part.box.first_byte for part in group], [part.box.nbytes for part in group]
        if not all(it.box.is_contiguous and at % it.box.itemsize == 0 for it, at in zip(group, starts)):
            return None
        start, end = starts[0], max(map(operator.add, starts, sizes))
        # A writer makes this process copy the whole mapping, so most of that must be wanted.
        is_worthwhile = sum(sizes) > max(MAX_SMALL_GROUP_BYTES, (end - start) // 2)
        if not is_worthwhile or (buffer := file.cache.map(start, end - start)) is None:
            return None
        return [
            tensor_in(buffer, at - start, it.box.lengths, it.entry.dtype) for it, at in zip(group, starts)
        ]

    def _start(self, group: Sequence[Part], guard: AllocationGuard) -> Callable[[], list[torch.Tensor]]:
        """Does the steps that need the caller's CUDA stream, and returns a function that does the rest."""
        in_place = _is_read_in_place(group[0])
        file = group[0].shard.file.source() if in_place or self._device.type == "cuda" else None
        if not isinstance(file, Opened):
            read = partial(self._into_new_memory, group, guard)
            # Inference mode belongs to a thread, and the function runs on another.
            return torch.inference_mode()(read) if torch.is_inference_mode_enabled() else read
        if in_place:
            tensors = [part.target for part in group if part.target is not None]
        else:
            tensors = [torch.empty(it.box.lengths, dtype=it.entry.dtype, device=self._device) for it in group]
        # A read raises a tensor's autograd version. `data` has its own, so a new tensor's stays at 0.
        transfers = self._submit(file, group, [_memory_of(it if in_place else it.data) for it in tensors])
        return lambda: _finish(transfers, tensors)

    def _deliver(
        self, group: Sequence[Part], tensors: list[torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        # Pop each tensor as it is yielded, so that only the caller keeps it alive.
        tensors.reverse()
        for part in group:
            if part.target is None:
                yield part.entry.name, tensors.pop().to(self._device)
            else:
                source = tensors.pop()
                yield part.entry.name, source if source is part.target else part.target.detach().copy_(source)

    def read_one(self, part: Part) -> torch.Tensor:
        def read() -> torch.Tensor:
            return next(self._deliver([part], self._map([part]) or self._start([part], nullcontext())()))[1]

        return despite_replacement([part], read)

    def read_to_host(self, part: Part) -> torch.Tensor:
        return self._into_new_memory([part], nullcontext())[0]

    def read(
        self, parts: Sequence[Part], memory_limit: int | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields tensors in order, holding at most `memory_limit` bytes, or two tensors if that is more."""
        # Without a limit, one mapping serves a whole file.
        for _, of_one_file in groupby(parts if memory_limit is None else (), lambda part: part.shard):
            if not (mapped := self._map(group := list(of_one_file))):
                break
            yield from zip((part.entry.name for part in group), mapped)
            parts = parts[len(group) :]
        max_bytes = max(GROUP_BYTES, sum(part.box.nbytes for part in parts) // MAX_GROUPS)
        max_bytes = max_bytes if memory_limit is None else min(max_bytes, memory_limit // 4)
        pending: deque[tuple[list[Part], int, Future[list[torch.Tensor]]]] = deque()
        # The size of the last group yielded, which the caller's loop variable still keeps alive.
        held = 0
        # Limit concurrent allocations. If they shared cores, all would finish late while the drive idles.
        guard = threading.Semaphore(len(os.sched_getaffinity(0)))

        def is_full(size: int) -> bool:
            if memory_limit is None:
                return len(pending) >= MAX_GROUPS_IN_FLIGHT
            # Each pending group may keep a different file open.
            return (
                len(pending) >= MAX_OPEN_FILES
                or held + sum(waiting[1] for waiting in pending) + size > memory_limit
            )

        with Threads(MAX_GROUPS_IN_FLIGHT) as threads:
            for group, size in _groups(parts, max_bytes):
                while pending and is_full(size):
                    held = pending[0][1]
                    yield from self._deliver(pending[0][0], pending.popleft()[2].result())
                if mapped := self._map(group):
                    pending.append((group, size, _AT_ONCE.submit(mapped.copy)))
                    del mapped
                else:
                    pending.append((group, size, threads.submit(self._start(group, guard))))
            while pending:
                yield from self._deliver(pending[0][0], pending.popleft()[2].result())


def despite_replacement(parts: Sequence[Part], read: Callable[[], T]) -> T:
    """After a restart or a fork, a handle cannot reopen a replaced file. This reads its mapping instead."""
    try:
        return read()
    except OSError as error:
        if error.errno != errno.ESTALE:
            raise
    for shard in {part.shard for part in parts}:
        shard.file.park()
    return read()


def _copy_from(file: Mapped, part: Part) -> torch.Tensor:
    box, dtype = part.box, part.entry.dtype
    if not box.nbytes:
        return torch.empty(box.lengths, dtype=dtype, device="cpu")
    strides = torch.empty(box.shape, device="meta").stride()
    count = 1 + sum((length - 1) * stride for length, stride in zip(box.lengths, strides))
    try:
        data = file.read(box.first_byte, count * box.itemsize)
    except OSError as error:
        raise SafetensorError(
            f"{part.shard.path!r} was replaced, and its tensor {part.entry.name!r} is lost; open it again"
        ) from error
    return torch.frombuffer(data, dtype=dtype).as_strided(box.lengths, strides).contiguous()


def _memory_of(tensor: torch.Tensor) -> _Memory:
    span, stream = describe(tensor, fills=True)
    return _Memory(span, tensor.device if tensor.is_cuda else None, stream)


def _finish(transfers: Sequence[_Transfer], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    try:
        for transfer in transfers:
            _wait_for(transfer)
    except BaseException:
        # After a failure, no transfer may keep writing to the caller's tensors.
        cancel_and_wait(transfer.future for transfer in transfers)
        raise
    return tensors


def _wait_for(transfer: _Transfer) -> None:
    try:
        transfer.future.result()
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        parts, done = transfer.parts, getattr(error, "bytes_done", 0)
        name = next(
            (it.entry.name for it in parts if (done := done - it.box.nbytes) < 0), parts[-1].entry.name
        )
        raise SafetensorError(
            f"{parts[0].shard.path!r} was cut short while tensor {name!r} was read; fetch or save it again"
        ) from error
