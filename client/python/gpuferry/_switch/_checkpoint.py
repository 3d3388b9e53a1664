"""torch.distributed.checkpoint. The stock classes stay, with their file names and their metadata.

Only the moving of data is replaced, so each rank can decide for itself whether to use the daemon.
"""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.futures import Future

from .._fallback import MIN_BYTES, WARM, Declined, check_worthwhile, either
from .._fetching import Source
from .._report import Call
from .._routing import Routing

Function = Callable[..., Any]

# `is_staging` is True during a call of `async_save`, and `is_async` on the thread that the call starts.
_thread = threading.local()


def _check_plain(storage: Any, stock: type, *methods: str) -> None:
    """A subclass may change how the stock code reaches or encodes its files."""
    overrides = (getattr(type(storage), name, None) is not getattr(stock, name, None) for name in methods)
    if type(storage.fs) is not filesystem.FileSystem or any(overrides):
        raise Declined("the storage class does its own I/O")


def write_data(stock: Function) -> Function:
    def write(writer: Any, plan: Any, planner: Any, is_async: bool, nbytes: int) -> Future[Any]:
        _check_plain(writer, FileSystemWriter, "_write_data")
        check_worthwhile(nbytes)
        from ..checkpoint import _files

        start, groups = (
            Path(writer.path).absolute() / plan.storage_data.prefix,
            _files.split(writer, plan.items),
        )
        files = [(Path(f"{start}{index}{filesystem.DEFAULT_SUFFIX}"), it) for index, it in enumerate(groups)]
        done: Future[Any] = Future()
        done.set_result(_files.write(writer, files, planner, is_async, None, Routing()))
        return done

    def replacement(self: Any, plan: Any, planner: Any) -> Any:
        tensors = [item.tensor_data for item in plan.items if item.tensor_data is not None]
        nbytes = sum(math.prod(it.chunk.sizes) * it.properties.dtype.itemsize for it in tensors)
        is_async = getattr(_thread, "is_async", False)
        with Call("dcp.async_save" if is_async else "dcp.save", nbytes, in_background=is_async) as call:
            return either(
                call, lambda: write(self, plan, planner, is_async, nbytes), lambda: stock(self, plan, planner)
            )

    return replacement


def stage(stock: Function) -> Function:
    """An async save takes gpuferry's snapshot, which costs one copy of the state."""

    def take(writer: Any, state: Any) -> Any:
        _check_plain(writer, FileSystemWriter, "write_data")
        from ..checkpoint import _snapshot, _stock

        if not _stock.has_plain_format(writer):
            raise Declined("the format is not that of torch.save")
        if _stock.stops_copying_ahead_when_staged():
            writer.per_thread_copy_ahead = 0
        return _snapshot.take(state, lambda: setattr(_thread, "is_async", True))

    def replacement(self: Any, state_dict: Any) -> Any:
        # Later saves would wait for a snapshot that the job takes itself and never saves.
        if not getattr(_thread, "is_staging", False):
            return stock(self, state_dict)
        with Call("dcp.async_save", count=0) as call:
            return either(call, lambda: take(self, state_dict), lambda: stock(self, state_dict))

    return replacement


def async_save(stock: Function) -> Function:
    """Given only a path, PyTorch would take a snapshot of its own before it made the default writer."""

    def replacement(*arguments: Any, **keywords: Any) -> Any:
        path = keywords.get("checkpoint_id")
        is_bare = keywords.get("storage_writer") is None and keywords.get("async_stager") is None
        if (
            is_bare
            and isinstance(path, (str, os.PathLike))
            and path
            and FileSystemWriter.validate_checkpoint_id(path)
        ):
            keywords["storage_writer"] = FileSystemWriter(path)
        _thread.is_staging = True
        try:
            return stock(*arguments, **keywords)
        finally:
            _thread.is_staging = False

    return replacement


def prepare_global_plan(stock: Function) -> Function:
    """Tells each rank which items others read too. The stock reader ignores that."""

    def replacement(self: Any, plans: Any) -> Any:
        plans = stock(self, plans)
        if type(self) is not FileSystemReader or len(plans) < 2:
            return plans
        from ..checkpoint._reader import mark_shared_items

        return mark_shared_items(plans)

    return replacement


def read_data(stock: Function) -> Function:
    def read(reader: Any, plan: Any, planner: Any, call: Call) -> Any:
        _check_plain(reader, FileSystemReader, "_slice_file", "_load_item", "_resolve_item")
        places = [reader.storage_data[index] for index in {item.storage_index for item in plan.items}]
        call.nbytes = sum(place.length for place in places)
        check_worthwhile(call.nbytes)
        folder, cold_bytes = Path(reader.path).absolute(), 0
        for name in {place.relative_path for place in places}:
            source = Source(str(folder / name), (folder / name).stat())
            if cold_bytes < MIN_BYTES and not source.is_resident():
                cold_bytes += source.size
        if cold_bytes < MIN_BYTES:
            raise Declined(WARM)
        from ..checkpoint import Reader

        ours = Reader(folder)
        ours.__dict__.update(vars(reader), path=folder)
        return ours.read_data(plan, planner)

    def replacement(self: Any, plan: Any, planner: Any) -> Any:
        # gpuferry's own reader has the stock code decode some items.
        if type(self).__module__.startswith("gpuferry."):
            return stock(self, plan, planner)
        with Call("dcp.load") as call:
            return either(call, lambda: read(self, plan, planner, call), lambda: stock(self, plan, planner))

    return replacement
