"""`gpuferry.checkpoint.Writer`."""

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
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from .. import _native
from .._client import Priority, default_client
from .._memory import describe, is_dense
from . import _archive, _folder, _snapshot
from ._appender import Appender

# A file that was being written when the daemon restarted is lost, and is written again.
ATTEMPTS = 4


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

    A save that fails or is killed leaves an earlier checkpoint at the same path whole. An async save
    copies the state into reused shared buffers and returns. `priority` is "bulk" for those, and else
    "normal". Without `overwrite`, an existing checkpoint is an error.
    """

    _synchronize_after_execute = False

    def __init__(
        self, path: str | os.PathLike[str] = "", *, overwrite: bool = True, priority: Priority | None = None
    ) -> None:
        self.path, self.overwrite, self.priority = path, overwrite, priority
        self.save_id = str(uuid.uuid4())
        self._stager: tuple[int, int] | None = None
        self._directory = os.getcwd()
        # Overlapping saves may share a writer, and each has a thread.
        self._thread = threading.local()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread=threading.local())

    @property
    def checkpoint_id(self) -> str | os.PathLike[str]:
        path: str | os.PathLike[str] = getattr(self._thread, "path", self.path)
        return path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._thread.path = self.path = checkpoint_id
        self.save_id = str(uuid.uuid4())

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self.save_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        self._stager, self._directory = (os.getpid(), threading.get_ident()), os.getcwd()
        return _snapshot.take(state_dict)

    def synchronize_staging(self) -> None:
        """`stage` has finished its copies when it returns."""

    def close(self) -> None:
        """The buffers belong to the process: see `release_buffers`."""

    def _is_async(self) -> bool:
        return self._stager not in (None, (os.getpid(), threading.get_ident()))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not self.checkpoint_id or not self.validate_checkpoint_id(self.checkpoint_id):
            raise ValueError(
                f"cannot save to {self.checkpoint_id!r}; give a directory as the path or checkpoint_id"
            )
        _snapshot.wait_for_earlier_saves()
        # Training may have changed its directory since it asked for the save.
        folder = Path(
            self._directory if self._is_async() else os.getcwd(),
            default_client().local_path(self.checkpoint_id),
        )
        self._thread.save = _Save(folder, kwargs.get("rank") or 0, kwargs.get("use_collectives", True))

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        save: _Save = self._thread.save
        if not self.overwrite and save.metadata.exists():
            raise FileExistsError(
                errno.EEXIST, "a checkpoint is there, and overwrite is off", str(save.folder)
            )
        _folder.make(save.folder)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        save: _Save = self._thread.save
        save.claim = claim = _folder.Claim(save.folder)
        ranks = range(len(plans)) if save.is_collective else [save.rank]
        return [
            dataclasses.replace(plan, storage_data=claim.data_file(rank))
            for rank, plan in zip(ranks, plans, strict=True)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        done: Future[list[WriteResult]] = Future()
        for attempt in range(1, ATTEMPTS + 1):
            try:
                done.set_result(self._write_file(plan, planner) if plan.items else [])
                break
            except OSError as error:
                if error.errno != errno.ESTALE or attempt == ATTEMPTS:
                    raise
        return done

    def _priority(self) -> Priority:
        return self.priority or ("bulk" if self._is_async() else "normal")

    def _write_file(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        ferry, name, results = default_client(), plan.storage_data, []
        with ferry.open(
            self._thread.save.folder / name, "atomic", expected_size=sum(map(_room, plan.items))
        ) as handle:
            file = Appender(ferry, handle, self._priority())
            for item in plan.items:
                start = file.offset
                _append(file, planner.resolve_data(item))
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
        leftovers = save.claim.leftovers("__" if save.is_collective else f"__{save.rank}_")
        ferry.write(save.metadata, buffer, mode="atomic").result()
        save.claim.end()
        for path in leftovers:
            with contextlib.suppress(OSError):
                path.unlink()


def _room(item: WriteItem) -> int:
    """At least the bytes that a tensor takes in a file."""
    if item.tensor_data is None:
        return 0
    nbytes = math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize
    return nbytes + (6144 if nbytes >= _snapshot.PAGE_ALIGNED else 2048)


def _append(file: Appender, data: torch.Tensor | io.BytesIO) -> None:
    if isinstance(data, io.BytesIO):
        return file.copy(data.getbuffer())
    if not is_dense(data) or not (data.is_cpu or data.is_cuda):
        pickled = io.BytesIO()
        torch.save(data.detach().cpu(), pickled)
        return file.copy(pickled.getbuffer())
    span, stream = describe(data, fills=False)
    # GPU bytes never pass through here. PyTorch checks no checksum, and can itself be told to write 0.
    checksum = 0 if span[2] else _native.crc32(span[0], span[1])
    is_large = span[1] >= _snapshot.PAGE_ALIGNED
    head, tail = _archive.wrapping(data, checksum, file.offset, 4096 if is_large else 64)
    file.copy(head)
    if is_large or span[2]:
        file.refer(span, stream)
    else:
        file.copy(ctypes.string_at(span[0], span[1]))
    file.copy(tail)
