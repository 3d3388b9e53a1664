"""The storage writer for torch.distributed.checkpoint."""

import contextlib
import ctypes
import dataclasses
import errno
import io
import math
import os
import pickle
import threading
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .._client import Copy, Priority, Route, default_client
from .._memory import describe, is_dense
from .._rewriting import retry_after_restart
from .._routing import Routing
from . import _archive, _folder, _snapshot
from ._appender import Appender
from ._checksums import Checksums


class _Destination(NamedTuple):
    """The writer's path and the working directory when an async save was requested. Both may change later."""

    path: str | os.PathLike[str]
    directory: str


@dataclasses.dataclass
class _Save:
    folder: Path
    rank: int
    is_collective: bool
    claim: _folder.Claim | None = None

    @property
    def metadata(self) -> Path:
        return self.folder / (".metadata" if self.is_collective else f"__{self.rank}.metadata")


class Writer(StorageWriter, AsyncStager):
    """For `dcp.save` and `dcp.async_save`. Each rank writes one file, and the metadata is committed last.

    A save that fails or is killed leaves an earlier checkpoint at the same path intact. An async save
    copies the state into reused shared buffers and returns. `priority` defaults to "bulk" for async saves
    and "normal" for others. Without `overwrite`, an existing checkpoint is an error. `route` and `copy` are
    those of `Client.write`, for tensors written from a GPU. An async save writes only from host memory.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        path: str | os.PathLike[str] = "",
        *,
        overwrite: bool = True,
        priority: Priority | None = None,
        route: Route = "auto",
        copy: Copy = "auto",
    ) -> None:
        self.path, self.overwrite, self.priority = path, overwrite, priority
        self._routing = Routing(route, copy)
        self.save_id = str(uuid.uuid4())
        # Overlapping saves may share a writer, and each has a thread.
        self._thread = threading.local()
        self._sent: _Destination | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_thread"}
        return state | {"_sent": getattr(self._thread, "destination", None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=threading.local())

    def _destination(self) -> _Destination | None:
        """None unless this thread, or this process, runs an async save."""
        return getattr(self._thread, "destination", self._sent)

    @property
    def checkpoint_id(self) -> str | os.PathLike[str]:
        destination = self._destination()
        return self.path if destination is None else destination.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._thread.reset_to = self.path = checkpoint_id
            self._sent = self._sent and self._sent._replace(path=checkpoint_id)
        self.save_id = str(uuid.uuid4())

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self.save_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        now = _Destination(self.path, os.getcwd())

        def begin() -> None:
            self._thread.destination = now._replace(path=getattr(self._thread, "reset_to", now.path))

        return _snapshot.take(state_dict, begin)

    def synchronize_staging(self) -> None:
        """`stage` has finished its copies when it returns."""

    def close(self) -> None:
        """The buffers belong to the process: see `release_buffers`."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not self.checkpoint_id or not self.validate_checkpoint_id(self.checkpoint_id):
            raise ValueError(
                f"cannot save to {self.checkpoint_id!r}; give a directory as the path or checkpoint_id"
            )
        _snapshot.wait_for_earlier_saves()
        destination = self._destination()
        folder = Path(
            destination.directory if destination else os.getcwd(),
            default_client().local_path(self.checkpoint_id),
        )
        self._thread.save = _Save(folder, kwargs.get("rank") or 0, kwargs.get("use_collectives", True))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        save: _Save = self._thread.save
        if not self.overwrite and save.metadata.exists():
            raise FileExistsError(errno.EEXIST, "a checkpoint exists, and overwrite is off", str(save.folder))
        if not save.is_collective and (save.folder / ".metadata").exists():
            why = "a collective checkpoint exists and would hide this one; remove it, or save elsewhere"
            raise FileExistsError(errno.EEXIST, why, str(save.folder))
        _folder.make(save.folder)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        save: _Save = self._thread.save
        save.claim = _folder.Claim(save.folder, "__" if save.is_collective else f"__{save.rank}_")
        # Store nothing in the plans: a planner may reuse the plans of an earlier save.
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        done: Future[list[WriteResult]] = Future()
        done.set_result(retry_after_restart(lambda: self._write_file(plan, planner)) if plan.items else [])
        return done

    def _write_file(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        ferry, name, results = default_client(), _folder.new_data_file(self._thread.save.rank), []
        path, size = self._thread.save.folder / name, sum(map(_max_stored_bytes, plan.items))
        # An async save's snapshot is in host memory.
        device = "cuda" if not self._destination() and torch.cuda.is_initialized() else None
        with ferry.open(path, "atomic", expected_size=size, device=device) as handle:
            priority = self.priority or ("bulk" if self._destination() else "normal")
            file, checksums = Appender(ferry, handle, priority, self._routing), Checksums()
            for item in plan.items:
                start = file.offset
                _append(file, planner.resolve_data(item), checksums)
                place = filesystem._StorageInfo(name, start, file.offset - start)
                results.append(WriteResult(index=item.index, size_in_bytes=place.length, storage_data=place))
            file.finish()
        return results

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        save: _Save = self._thread.save
        assert save.claim is not None
        metadata.version = getattr(filesystem, "CURRENT_DCP_VERSION", None)
        metadata.storage_data = {result.index: result.storage_data for rank in results for result in rank}
        metadata.storage_meta = self.storage_meta()
        ferry, data = default_client(), pickle.dumps(metadata)
        buffer = ferry.alloc(len(data))
        buffer[:] = data
        leftovers = save.claim.leftovers({place.relative_path for place in metadata.storage_data.values()})
        ferry.write(save.metadata, buffer, mode="atomic").result()
        save.claim.end()
        for path in leftovers:
            with contextlib.suppress(OSError):
                path.unlink()


def _max_stored_bytes(item: WriteItem) -> int:
    """An upper bound on the bytes that a tensor takes in the file, for preallocation."""
    if item.tensor_data is None:
        return 0
    nbytes = math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize
    return nbytes + (6144 if nbytes >= _snapshot.PAGE_ALIGNED else 2048)


def _append(file: Appender, data: torch.Tensor | io.BytesIO, checksums: Checksums) -> None:
    if isinstance(data, io.BytesIO):
        return file.copy(data.getbuffer())
    if not is_dense(data) or not (data.is_cpu or data.is_cuda):
        pickled = io.BytesIO()
        torch.save(data.detach().cpu(), pickled)
        return file.copy(pickled.getbuffer())
    span, stream = describe(data, fills=False)
    is_large = span[1] >= _snapshot.PAGE_ALIGNED
    head = _archive.head(data, file.offset, 4096 if is_large else 64)
    file.copy(head)
    if is_large or span[2]:
        file.refer(span, data.device, stream)
    else:
        file.copy(ctypes.string_at(span[0], span[1]))
    # Compute the checksum last, so that a large tensor's write is in flight meanwhile.
    file.copy(_archive.tail(data, head, checksums.of(span)))
