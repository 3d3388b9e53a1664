"""The storage reader for torch.distributed.checkpoint."""

import dataclasses
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from .. import _native
from .._boxes import Box
from .._cache import is_resident
from .._client import Copy, Priority, Route, default_client
from .._memory import Range, Stream, describe, is_dense
from .._routing import MIN_GDS_BYTES, Routing, cancel_and_wait
from ._archive import Stored, locate

BATCH_BYTES = 128 << 20
MAX_BATCHES_IN_FLIGHT = 3


@dataclasses.dataclass
class _Batch:
    # Each item, the tensor being filled, and whether that is the planner's tensor or a temporary.
    items: list[tuple[ReadItem, torch.Tensor, bool]] = dataclasses.field(default_factory=list)
    futures: list[_native.Future] = dataclasses.field(default_factory=list)


class Reader(FileSystemReader):
    """For `dcp.load`. Reads checkpoints written by `Writer` or the stock FileSystemWriter.

    Plain tensors are read through the daemon, and only the part that this rank needs. The rest, such
    as objects and compressed items, is left to the stock reader. `route` and `copy` are those of
    `Client.read`, for tensors that are read straight into a GPU. `cached` forces or forbids the page cache.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "",
        *,
        priority: Priority = "normal",
        route: Route = "auto",
        copy: Copy = "auto",
        cached: bool | None = None,
    ) -> None:
        super().__init__(path)
        self.priority, self._routing, self._cached = priority, Routing(route, copy), cached

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self.path = Path(default_client().local_path(self.path))
        return super().read_metadata(*args, **kwargs)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Tells each rank which items others read too. Those may go through the page cache."""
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

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        by_file: dict[str, list[ReadItem]] = {}
        for item in plan.items:
            by_file.setdefault(self.storage_data[item.storage_index].relative_path, []).append(item)
        others: list[ReadItem] = []
        pending: deque[_Batch] = deque()
        try:
            for name, items in by_file.items():
                path = Path(self.path, name).absolute()
                takes_gds = functools.cache(functools.partial(self._takes_gds, path))
                for batch in self._batches(path, items, others):
                    pending.append(_Batch())
                    self._start(pending[-1], path, batch, planner, plan.storage_data or (), takes_gds)
                    while len(pending) > MAX_BATCHES_IN_FLIGHT:
                        _finish(pending[0], planner)
                        pending.popleft()
            while pending:
                _finish(pending[0], planner)
                pending.popleft()
        finally:
            # After a failure, no transfer may keep writing to the caller's tensors.
            cancel_and_wait(future for batch in pending for future in batch.futures)
        return super().read_data(dataclasses.replace(plan, items=others), planner)

    def _takes_gds(self, path: Path, gpu: torch.device) -> bool:
        if not self._routing.takes_gds(default_client(), path, gpu):
            return False
        with open(path, "rb", buffering=0) as file:
            return not is_resident(file.fileno())

    def _batches(
        self, path: Path, items: list[ReadItem], others: list[ReadItem]
    ) -> Iterator[list[tuple[ReadItem, Stored]]]:
        batch: list[tuple[ReadItem, Stored]] = []
        size = 0
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            file_size = os.fstat(file.fileno()).st_size
            for item in sorted(items, key=lambda item: self.storage_data[item.storage_index].offset):
                place = self.storage_data[item.storage_index]
                if place.offset + place.length > file_size:
                    name, end = item.storage_index.fqn, place.offset + place.length
                    raise EOFError(
                        f"{str(path)!r} has {file_size} bytes, and {name!r} ends at {end}; restore the file"
                    )
                is_tensor = item.type == LoadItemType.TENSOR and not getattr(
                    place, "transform_descriptors", None
                )
                stored = locate(file.fileno(), place.offset, place.length) if is_tensor else None
                if stored is None or not _is_inside(item, stored):
                    others.append(item)
                    continue
                batch.append((item, stored))
                size += item.lengths.numel() * stored.dtype.itemsize
                if size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch

    def _start(
        self,
        batch: _Batch,
        path: Path,
        items: list[tuple[ReadItem, Stored]],
        planner: LoadPlanner,
        shared: Any,
        takes_gds: Callable[[torch.device], bool],
    ) -> None:
        # A custom planner may return the same scratch tensor for every item, or change what it commits.
        is_default = all(
            getattr(type(planner), name) is getattr(DefaultLoadPlanner, name)
            for name in ("resolve_tensor", "transform_tensor", "commit_tensor")
        )
        transfers: dict[tuple[bool, torch.device, Stream], list[Range]] = {}
        for item, stored in items:
            tensor = planner.resolve_tensor(item).detach() if is_default else None
            is_direct = tensor is not None and _can_fill(tensor, item, stored)
            if tensor is None or not is_direct:
                tensor = torch.empty(item.lengths, dtype=stored.dtype, device="cpu")
            box = Box(stored.offset, stored.dtype.itemsize, stored.shape, item.storage_offsets, item.lengths)
            span, stream = describe(tensor, fills=True)
            cached = self._cached
            if cached is None:
                is_long = tensor.is_cuda and box.is_contiguous and box.nbytes >= MIN_GDS_BYTES
                cached = item.storage_index in shared and not (is_long and takes_gds(tensor.device))
            transfers.setdefault((cached, tensor.device, stream), []).extend(box.ranges(span))
            batch.items.append((item, tensor, is_direct))
        for (cached, _, stream), ranges in transfers.items():
            batch.futures.append(
                self._routing.submit(default_client(), path, ranges, "read", self.priority, stream, cached)
            )


def _is_inside(item: ReadItem, stored: Stored) -> bool:
    ends = map(sum, zip(item.storage_offsets, item.lengths, strict=True))
    return len(item.lengths) == len(stored.shape) and all(
        end <= size for end, size in zip(ends, stored.shape, strict=True)
    )


def _can_fill(tensor: torch.Tensor, item: ReadItem, stored: Stored) -> bool:
    is_plain = (
        is_dense(tensor) and (tensor.is_cpu or tensor.is_cuda) and not (tensor.is_conj() or tensor.is_neg())
    )
    return (
        is_plain and tensor.dtype == stored.dtype and tensor.shape == item.lengths and tensor.is_contiguous()
    )


def _finish(batch: _Batch, planner: LoadPlanner) -> None:
    for future in batch.futures:
        future.result()
    for item, tensor, is_direct in batch.items:
        if not is_direct:
            target = planner.resolve_tensor(item).detach()
            if target.shape != tensor.shape:
                raise ValueError(
                    f"{item.storage_index.fqn!r} is stored as {tensor.shape}, and wanted as {target.shape}"
                )
            tensor = target.copy_(tensor)
        planner.commit_tensor(item, tensor)
