"""The storage reader for torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import io
import itertools
import operator
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from .. import _native
from .._boxes import Box
from .._cache import is_resident
from .._client import Caching, Copy, Priority, Route, default_client, local_path
from .._memory import Range, Stream, describe
from .._routing import MIN_GDS_BYTES, Routing, cancel_and_wait
from . import _folder, _stock
from ._locating import Stored, locate
from ._plain import check_allocated
from ._targets import Fill, Targets

if TYPE_CHECKING:
    from torch.distributed.checkpoint._extension import ExtensionRegistry

BATCH_BYTES = 128 << 20
MAX_BATCHES_IN_FLIGHT = 3
# An item up to this size is read as a tensor's headers are, since a range of a transfer would cost more.
SMALL_BYTES = 8 << 10


class _Found(NamedTuple):
    """An item in its file. Without `stored`, the stock reader decodes the `length` bytes at `offset`."""

    item: ReadItem
    stored: Stored | None
    offset: int
    length: int
    file_size: int
    # Those bytes, if they are few.
    data: bytes | None


@dataclasses.dataclass
class _Batch:
    path: Path
    futures: list[_native.Future] = dataclasses.field(default_factory=list)
    # The items that are not read in place, with the tensor or bytes that each is read into.
    temporaries: list[tuple[_Found, Any]] = dataclasses.field(default_factory=list)


class _ItemBytes(io.BytesIO):
    """An item's bytes. It fails as a file does when a damaged zip leads PyTorch beyond the item's end."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size < -1:
            raise ValueError("the item is damaged, and points beyond its own end; restore the file")
        return super().read(size)


def _add_note(error: Exception, note: str) -> None:
    if sys.version_info >= (3, 11):
        error.add_note(note)
    # An older Python would not print a note, so it joins the message.
    elif isinstance(error, OSError) and error.strerror:
        error.strerror += f"\n{note}"
    else:
        error.args = (f"{error}\n{note}",)


def _no_file(*_: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


class _Decoder(FileSystemReader):
    """The stock reader, over items whose bytes have been read from the file at `path`."""

    def __init__(self, reader: FileSystemReader, path: Path) -> None:
        self.__dict__.update(
            vars(reader), fs=SimpleNamespace(concat_path=os.path.join, create_stream=_no_file)
        )
        self._path = path

    def load(self, items: Iterable[tuple[_Found, Any]], planner: LoadPlanner) -> None:
        self._waiting = deque(items)
        self._current, everything = self._waiting[0][0], [found for found, _ in self._waiting]
        try:
            self.read_data(LoadPlan([found.item for found in everything]), planner).wait()
        except Exception as error:
            name = self._current.item.storage_index.fqn
            _add_note(
                error, self._shortfall(self._current) or f"The item is {name!r} in {str(self._path)!r}."
            )
            raise
        # A planner of the caller's may take any bytes for an object.
        for shortfall in filter(None, map(self._shortfall, everything)):
            raise EOFError(shortfall)

    def _slice_file(self, file: object, sinfo: Any) -> IO[bytes]:
        self._current, data = self._waiting.popleft()
        return super()._slice_file(data, _StorageInfo(sinfo.relative_path, 0, sinfo.length))

    def _shortfall(self, found: _Found) -> str | None:
        place, name = self.storage_data[found.item.storage_index], found.item.storage_index.fqn
        if (end := place.offset + place.length) <= found.file_size:
            return None
        return (
            f"{str(self._path)!r} has {found.file_size} bytes, and {name!r} ends at {end}; restore the file"
        )


class Reader(FileSystemReader):
    """For `dcp.load`. Reads checkpoints written by `Writer` or the stock FileSystemWriter.

    Of a plain tensor, only the part that this rank needs is read. Other items, such as objects and
    compressed tensors, are read whole and decoded by the stock reader. `route` and `copy` are those of
    `Client.read`, for tensors that are read straight into a GPU. `cached` forces or forbids the page cache.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "",
        _extension_registry: ExtensionRegistry | None = None,
        *,
        priority: Priority = "normal",
        route: Route = "auto",
        copy: Copy = "auto",
        cached: bool | None = None,
    ) -> None:
        super().__init__(
            path, **_stock.newer_arguments(FileSystemReader, _extension_registry=_extension_registry)
        )
        self.fs = _folder.Paths()
        self.path = self.fs.init_path(path)
        self.priority, self._routing, self._cached = priority, Routing(route, copy), cached

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self.path = self.fs.init_path(local_path(self.path))
        return super().read_metadata(*args, **kwargs)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return mark_shared_items(plans)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[str, list[ReadItem]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        targets = Targets([item for items in by_file.values() for item in items], planner)
        shared = plan.storage_data if isinstance(plan.storage_data, set) else set()
        folder = Path(local_path(self.path)).absolute()
        pending: deque[_Batch] = deque()
        try:
            for name, items in by_file.items():
                takes_gds = functools.cache(functools.partial(self._takes_gds, folder / name))
                for found in self._batches(folder / name, items):
                    pending.append(_Batch(folder / name))
                    self._start(pending[-1], found, targets, shared, takes_gds)
                    while len(pending) > MAX_BATCHES_IN_FLIGHT:
                        self._finish(pending[0], planner)
                        pending.popleft()
            while pending:
                self._finish(pending[0], planner)
                pending.popleft()
        finally:
            # After a failure, no transfer may keep writing to the caller's tensors.
            cancel_and_wait(future for batch in pending for future in batch.futures)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _takes_gds(self, path: Path, gpu: torch.device) -> bool:
        if not self._routing.takes_gds(default_client(), path, gpu):
            return False
        with open(path, "rb", buffering=0) as file:
            return not is_resident(file.fileno())

    def _batches(self, path: Path, items: list[ReadItem]) -> Iterator[list[_Found]]:
        batch: list[_Found] = []
        size = 0
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            file_size = os.fstat(file.fileno()).st_size
            for item in items:
                place = self.storage_data[item.storage_index]
                is_tensor = item.type == LoadItemType.TENSOR and not _stock.is_transformed(place)
                stored = locate(file.fileno(), place.offset, place.length) if is_tensor else None
                stored = stored if stored and _is_inside(item, stored) else None
                length = max(0, min(place.length, file_size - place.offset))
                is_small = stored is None and length <= SMALL_BYTES
                data = os.pread(file.fileno(), length, place.offset) if is_small else None
                batch.append(_Found(item, stored, place.offset, length, file_size, data))
                size += item.lengths.numel() * stored.dtype.itemsize if stored else length
                if size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    def _start(
        self,
        batch: _Batch,
        items: list[_Found],
        targets: Targets,
        shared: set[MetadataIndex],
        takes_gds: Callable[[torch.device], bool],
    ) -> None:
        transfers: dict[tuple[Caching, torch.device | None, Stream], list[Range]] = {}
        for found in items:
            item, stored, offset, length, _size, small = found
            fill, tensor = targets.take(item, stored)
            if fill is Fill.NOT_NEEDED:
                continue
            cached: Caching = (
                "shared" if self._cached is None and item.storage_index in shared else bool(self._cached)
            )
            if stored is None:
                batch.temporaries.append(
                    (found, data := _ItemBytes(bytes(length) if small is None else small))
                )
                if small is None:
                    span, _ = describe(data.getbuffer(), fills=True)
                    transfers.setdefault((cached, None, None), []).append((offset, span))
                continue
            if tensor is None:
                tensor = torch.empty(item.lengths, dtype=stored.dtype, device="cpu")
                batch.temporaries.append((found, tensor))
            box = Box(stored.offset, stored.dtype.itemsize, stored.shape, item.storage_offsets, item.lengths)
            span, stream = describe(tensor, fills=True)
            gpu = tensor.device if span[2] else None
            is_long = box.is_contiguous and box.nbytes >= MIN_GDS_BYTES
            if cached == "shared" and gpu is not None and is_long and takes_gds(gpu):
                cached = False
            transfers.setdefault((cached, gpu, stream), []).extend(box.ranges(span))
        for (cached, _, stream), ranges in transfers.items():
            ranges.sort(key=operator.itemgetter(0))
            batch.futures.append(
                self._routing.submit(
                    default_client(), batch.path, ranges, "read", self.priority, stream, cached
                )
            )

    def _finish(self, batch: _Batch, planner: LoadPlanner) -> None:
        for future in batch.futures:
            future.result()
        for is_tensor, run in itertools.groupby(batch.temporaries, lambda it: it[0].stored is not None):
            if is_tensor:
                for found, tensor in run:
                    _copy(found.item, tensor, planner)
            else:
                _Decoder(self, batch.path).load(run, planner)


def mark_shared_items(plans: list[LoadPlan]) -> list[LoadPlan]:
    """Tells each rank which items others read too. Those are read once for the host."""
    seen: set[MetadataIndex] = set()
    shared: set[MetadataIndex] = set()
    for plan in plans:
        own = {item.storage_index for item in plan.items}
        shared |= seen & own
        seen |= own
    return [
        dataclasses.replace(plan, storage_data={it.storage_index for it in plan.items} & shared)
        for plan in plans
    ]


def _copy(item: ReadItem, tensor: torch.Tensor, planner: LoadPlanner) -> None:
    target = planner.resolve_tensor(item).detach()
    if target.shape != tensor.shape:
        name = item.storage_index.fqn
        raise AssertionError(f"{name!r} is stored as {tensor.shape}, and wanted as {target.shape}")
    check_allocated(target)
    target.copy_(tensor)
    planner.commit_tensor(item, target)


def _is_inside(item: ReadItem, stored: Stored) -> bool:
    return len(item.storage_offsets) == len(item.lengths) == len(stored.shape) and all(
        0 <= start <= size - length
        for start, length, size in zip(item.storage_offsets, item.lengths, stored.shape)
    )
