"""Appends a save's items to a data file: plain tensors directly, and the rest by the stock writer's code."""

import contextlib
import ctypes
import io
import math
import queue
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlanner, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from .._appender import Appender, AppenderStream
from .._checksums import Checksums
from .._memory import describe, is_dense
from . import _archive, _stock
from ._plain import check_allocated, inherits, is_plain
from ._snapshot import PAGE_ALIGNED

# A tensor that its planner may reuse is copied if it is smaller than this, and otherwise waited for.
_MAX_CLONED_BYTES = 16 << 20


def max_stored_bytes(item: WriteItem) -> int:
    """An upper bound on the bytes that a plain tensor takes in the file, for preallocation."""
    if item.tensor_data is None:
        return 0
    nbytes = math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize
    return nbytes + (6144 if nbytes >= PAGE_ALIGNED else 2048)


def _own_copy(data: Any) -> Any:
    return data.clone() if type(data) is torch.Tensor else data


class DataFile:
    """One data file, in the format that `settings` asks for."""

    def __init__(self, file: Appender, name: str, planner: SavePlanner, settings: FileSystemWriter) -> None:
        self._file, self._name, self._planner, self._settings = file, name, planner, settings
        self._checksums = Checksums()
        # Another planner may return one scratch tensor for every item, or free each at its next call.
        hooks = "resolve_data", "lookup_object", "transform_object"
        self._tensors_last = inherits(planner, DefaultSavePlanner, *hooks)

    def write(self, items: list[WriteItem], is_snapshot: bool) -> list[WriteResult]:
        if is_snapshot and _stock.writes_safetensors(self._settings):
            # That format refuses tied tensors. The stock stager unties them, and a snapshot does not.
            return self._write_by_stock(items, lambda item: _own_copy(self._planner.resolve_data(item)))
        if not _stock.has_plain_format(self._settings):
            return self._write_by_stock(items, self._planner.resolve_data)
        return [self._write_item(item, self._planner.resolve_data(item)) for item in items]

    def _write_item(self, item: WriteItem, data: Any) -> WriteResult:
        start, is_object = self._file.offset, item.type == WriteItemType.BYTE_IO
        tensor = data.detach() if isinstance(data, torch.Tensor) and not is_object else None
        if is_object and isinstance(data, io.BytesIO):
            self._file.copy(data.getbuffer())
        elif tensor is not None and is_plain(tensor) and _stock.can_store(tensor.dtype):
            self._write_plain(tensor)
        else:
            return self._write_by_stock([item], lambda _: data)[0]
        place = filesystem._StorageInfo(self._name, start, self._file.offset - start)
        return WriteResult(index=item.index, size_in_bytes=place.length, storage_data=place)

    def _write_plain(self, tensor: torch.Tensor) -> None:
        file, is_large = self._file, tensor.nbytes >= PAGE_ALIGNED
        is_referred_to = is_large or tensor.is_cuda
        may_change = is_referred_to and not self._tensors_last
        if may_change and tensor.nbytes < _MAX_CLONED_BYTES:
            check_allocated(tensor)
            tensor, may_change = tensor.clone(memory_format=torch.contiguous_format), False
        span, stream = describe(tensor, fills=False)
        head = _archive.head(tensor, file.offset, 4096 if is_large else 64)
        file.copy(head)
        if is_referred_to:
            file.refer(span, tensor.device, stream)
        else:
            file.copy(ctypes.string_at(span[0], span[1]))
        # Compute the checksum last, so that a large tensor's write is in flight meanwhile.
        file.copy(_archive.tail(tensor, head, self._checksums.of(span)))
        if may_change:
            file.wait()

    def _write_by_stock(self, items: list[WriteItem], resolve: Any) -> list[WriteResult]:
        def on_host(item: WriteItem) -> Any:
            if isinstance(data := resolve(item), torch.Tensor):
                check_allocated(data)
                # The stock code would not wait for its copy from any GPU but the current one.
                return data.detach().cpu() if data.is_cuda and is_dense(data) else data
            return data

        files: queue.Queue[Any] = queue.Queue()
        results: queue.Queue[list[WriteResult]] = queue.Queue()
        files.put((self._name, self._name, items))
        planner: Any = SimpleNamespace(resolve_data=on_host)
        _stock.write_files(
            self._settings,
            create_stream=lambda *_: contextlib.nullcontext(AppenderStream(self._file)),
            file_queue=files,
            result_queue=results,
            planner=planner,
            inflight_threshhold=self._settings.per_thread_copy_ahead,
            use_fsync=False,
            thread_count=self._settings.thread_count,
        )
        return results.get_nowait()
