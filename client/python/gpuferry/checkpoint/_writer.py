"""The storage writer for torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import pickle
import threading
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .._appender import new_file
from .._client import Copy, Priority, Route, local_path
from .._rewriting import retry_after_restart
from .._routing import Routing
from . import _files, _folder, _leftovers, _snapshot, _stock
from ._claims import Claim
from ._stock import SerializationFormat

if TYPE_CHECKING:
    from torch.distributed.checkpoint._extension import StreamTransformExtension


class CheckpointExistsError(FileExistsError, RuntimeError):
    """A checkpoint is in a save's way. The stock writer raises RuntimeError for that."""


class _Destination(NamedTuple):
    """The writer's path and the working directory when an async save was requested. Both may change later."""

    path: str | os.PathLike[str]
    directory: str


@dataclasses.dataclass
class _Save:
    folder: Path
    rank: int
    is_collective: bool
    claim: Claim | None = None

    @property
    def metadata(self) -> Path:
        return self.folder / (".metadata" if self.is_collective else f"__{self.rank}.metadata")

    def new_claim(self) -> Claim:
        return Claim(self.folder, "__" if self.is_collective else f"__{self.rank}_")

    def hidden_by(self) -> list[Path]:
        """The collective checkpoint's metadata, if a load would prefer that to this save's."""
        collective = self.folder / ".metadata"
        return [collective] if not self.is_collective and collective.exists() else []


class Writer(FileSystemWriter, AsyncStager):
    """For `dcp.save` and `dcp.async_save`. It takes the stock FileSystemWriter's arguments.

    The metadata is committed last, so a save that fails or is killed leaves an earlier checkpoint at the
    same path intact. An async save copies the state into reused shared buffers and returns. `priority`
    defaults to "bulk" for async saves and "normal" for others. `route` and `copy` are those of
    `Client.write`, for tensors written from a GPU. An async save writes only from host memory.
    """

    _synchronize_after_execute = False

    def __init__(
        self,
        path: str | os.PathLike[str] = "",
        single_file_per_rank: bool = True,
        sync_files: bool = True,
        thread_count: int = 1,
        per_thread_copy_ahead: int = 10_000_000,
        cache_staged_state_dict: bool = False,
        overwrite: bool = True,
        _extensions: Sequence[StreamTransformExtension] | None = None,
        serialization_format: SerializationFormat = SerializationFormat.TORCH_SAVE,
        *,
        priority: Priority | None = None,
        route: Route = "auto",
        copy: Copy = "auto",
    ) -> None:
        super().__init__(
            path,
            single_file_per_rank,
            sync_files,
            thread_count,
            per_thread_copy_ahead,
            cache_staged_state_dict,
            overwrite,
            **_stock.newer_arguments(
                FileSystemWriter, _extensions=_extensions, serialization_format=serialization_format
            ),
        )
        self.fs = _folder.Paths()
        self.path = self.fs.init_path(path)
        self.priority, self._routing = priority, Routing(route, copy)
        # Overlapping saves may share a writer, and each has a thread.
        self._thread = threading.local()
        self._sent: _Destination | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_thread"}
        return state | {"_sent": getattr(self._thread, "destination", None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _thread=threading.local())

    def _destination(self) -> _Destination | None:
        """None unless this thread, or this process, runs an async save."""
        return getattr(self._thread, "destination", self._sent)

    @property
    def checkpoint_id(self) -> str | os.PathLike[str]:
        destination = self._destination()
        return self.path if destination is None else destination.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return _folder.Paths.validate_checkpoint_id(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        super().reset(checkpoint_id)
        if checkpoint_id:
            self._thread.reset_to = path = self.fs.init_path(checkpoint_id)
            self._sent = self._sent and self._sent._replace(path=path)

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.checkpoint_id, save_id=self.save_id)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if _stock.stops_copying_ahead_when_staged():
            self.per_thread_copy_ahead = 0
        now = _Destination(self.path, os.getcwd())

        def begin() -> None:
            self._thread.destination = now._replace(path=getattr(self._thread, "reset_to", now.path))

        return _snapshot.take(state_dict, begin)

    def synchronize_staging(self) -> None:
        """`stage` has finished its copies when it returns."""

    def close(self) -> None:
        """The buffers belong to the process: see `release_buffers`."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_writer(is_coordinator, *args, **kwargs)
        if "://" in os.fspath(self.checkpoint_id):
            raise ValueError(
                f"cannot save to the URL {self.checkpoint_id!r}; give a directory, or use FsspecWriter"
            )
        _snapshot.wait_for_earlier_saves()
        destination = self._destination()
        folder = Path(destination.directory if destination else "", local_path(self.checkpoint_id))
        self._thread.save = _Save(
            folder.absolute(), kwargs.get("rank") or 0, kwargs.get("use_collectives", True)
        )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        save: _Save = self._thread.save
        if not self.overwrite and save.metadata.exists():
            why = "a checkpoint exists, and overwrite is off"
            raise CheckpointExistsError(errno.EEXIST, why, str(save.folder))
        # No rank can tell when the others have committed, and so when the collective checkpoint may go.
        if save.hidden_by() and (not self.overwrite or (dist.is_initialized() and dist.get_world_size() > 1)):
            why = "a collective checkpoint exists and would hide this one; remove it, or save elsewhere"
            raise CheckpointExistsError(errno.EEXIST, why, str(save.folder))
        _folder.make(save.folder)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        save: _Save = self._thread.save
        claim = save.claim = save.new_claim()
        return [
            dataclasses.replace(plan, storage_data=filesystem._StoragePrefix(f"__{rank}_{claim.tag}_"))
            for rank, plan in enumerate(plans, 0 if save.is_collective else save.rank)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        save: _Save = self._thread.save
        # A planner may return the plan of an earlier save, which a parent process may have made.
        sent = getattr(plan.storage_data, "prefix", f"__{save.rank}_")
        prefix = f"__{save.rank}_{save.claim.tag}_" if save.claim else sent
        groups = filter(None, _files.split(self, plan.items))
        files = [(save.folder / f"{prefix}{uuid.uuid4().hex}.distcp", items) for items in groups]
        is_async = self._destination() is not None
        done: Future[list[WriteResult]] = Future()
        try:
            done.set_result(_files.write(self, files, planner, is_async, self.priority, self._routing))
        except BaseException:
            _remove(path for path, _ in files)
            if save.claim is not None:
                save.claim.end()
            raise
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        save: _Save = self._thread.save
        claim = save.claim or save.new_claim()
        _stock.stamp_version(metadata)
        metadata.storage_data = {result.index: result.storage_data for rank in results for result in rank}
        metadata.storage_meta = self.storage_meta()
        data, hiding = pickle.dumps(metadata), save.hidden_by()

        def commit() -> None:
            with new_file(save.metadata, len(data), "normal", self._routing) as file:
                file.copy(data)

        own = {place.relative_path for place in metadata.storage_data.values()}
        leftovers = _leftovers.find(claim, [save.metadata, *hiding], own)
        claim.begin_commit()
        retry_after_restart(commit)
        for path in hiding:
            path.unlink(missing_ok=True)
            _folder.sync(save.folder)
        claim.end()
        save.claim = None
        _remove(leftovers)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
