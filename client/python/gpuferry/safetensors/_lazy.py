"""Reads ahead of a job that asks the safetensors library's own `safe_open` for one tensor at a time.

The library's handle stays open beneath, checks the file, and answers whatever is not read here. A tensor for
a GPU is read straight into that GPU. For a tensor on the host, the daemon brings the bytes into the page
cache and the library maps them. So its memory behaves as without gpuferry: the kernel can reclaim it, ranks
share it, and the next run finds it warm. Where the page cache would defeat the daemon's cache or its shared
reads, the tensor gets memory of its own instead.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from typing_extensions import Self

from .._boxes import Box
from .._bytes import check_no_dispatch_mode, span_of_new, tensor_on
from .._cache import has_sibling_ranks
from .._fallback import WARM, Declined, check_not_scattered, either
from .._fetching import Fetch, FileChanged, Source
from .._read_ahead import ReadAhead
from .._report import Call
from .._routing import MIN_GDS_BYTES
from ._format import Entry, header_length, parse
from ._indexing import bounds, without_clamping


@functools.lru_cache(16)
def _entries(path: str, version: tuple[int, ...], size: int) -> dict[str, Entry]:
    """The tensors that the library does not unpack. Some jobs open a file again for each tensor."""
    with open(path, "rb") as file:
        # Every rank reads the header from the source, so the kernel should not read on into the tensors.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        entries = parse(path, file.read(header_length(path, file.read(8), size)), size).entries
    is_packed = re.compile("F4|F6|F8_E8M0").match
    return {
        name: entry for name, entry in entries.items() if entry.nbytes and not is_packed(entry.stored_dtype)
    }


def _naturally(name: str) -> list[list[Any]]:
    """The sort key that puts "layers.2" before "layers.10", as transformers does."""
    parts = (re.split("([0-9]{1,18})", part) for part in name.split("."))
    return [[int(text) if index % 2 else text for index, text in enumerate(part)] for part in parts]


def _gpu_or_host(device: object) -> torch.device:
    """To the library, a number is a GPU, and "cuda" alone is GPU 0."""
    name = f"cuda:{device}" if type(device) is int else str(device)
    name = {"None": "cpu", "cuda": "cuda:0"}.get(name, name)
    if not re.fullmatch("cpu|cuda:[0-9]+", name):
        raise Declined("the device is neither the host nor a CUDA GPU")
    return torch.device(name)


class LazyFile:
    """Wraps an open handle of the library. `source` is the file that the handle has open."""

    def __init__(self, stock: Any, source: Source, device: object) -> None:
        self._stock, self._source, self._device = stock, source, _gpu_or_host(device)
        try:
            self._entries = _entries(source.path, source.version, source.size)
        except ValueError:
            raise Declined("the header is not one that gpuferry reads") from None
        source.check_unchanged()
        sizes = {name: entry.nbytes for name, entry in self._entries.items()}
        check_not_scattered(sum(sizes.values()), len(sizes))
        orders = list(sizes), sorted(sizes), sorted(sizes, key=_naturally)
        self._ahead: ReadAhead[torch.UntypedStorage | None] = ReadAhead(sizes, orders)
        self._is_shared, self._is_closed = has_sibling_ranks(), False
        self._failure = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def __enter__(self) -> Self:
        self._stock.__enter__()
        return self

    def __exit__(self, *error: object) -> Any:
        self._is_closed = True
        self._ahead.forget()
        self._source.close()
        return self._stock.__exit__(*error)

    def get_tensor(self, name: str) -> Any:
        return self._get_tensor(name, wants_all=False)

    def _get_tensor(self, name: str, wants_all: bool) -> Any:
        by_stock = functools.partial(self._stock.get_tensor, name)
        if self._is_closed or not isinstance(name, str) or (entry := self._entries.get(name)) is None:
            return by_stock()
        return self._serve(entry.nbytes, lambda: self._take(entry, wants_all), by_stock)

    def get_tensors(self) -> Any:
        if self._is_closed:
            return self._stock.get_tensors()
        return {name: self._get_tensor(name, wants_all=True) for name in self._stock.offset_keys()}

    def get_slice(self, name: str) -> Any:
        stock = self._stock.get_slice(name)
        return LazySlice(self, stock, self._entries[name]) if name in self._entries else stock

    def _serve(
        self, nbytes: int, read: Callable[[], torch.Tensor | None], by_stock: Callable[[], Any]
    ) -> Any:
        """`read` returns None if it has left the bytes in the page cache."""

        def ours() -> Any:
            if self._failure:
                raise Declined(self._failure)
            check_no_dispatch_mode()
            try:
                tensor = read()
            except (OSError, FileChanged) as error:
                self._failure = str(error)
                self._ahead.forget()
                raise
            return by_stock() if tensor is None else tensor

        with Call("safetensors.load", nbytes) as call:
            return either(call, ours, by_stock)

    def _take(self, entry: Entry, wants_all: bool = False) -> torch.Tensor | None:
        if self._source.read_count(entry.offset) > 1 and self._source.is_resident(entry.offset, entry.nbytes):
            raise Declined(WARM)
        storage = self._ahead.take(entry.name, self._start_tensors, wants_all)
        self._source.count_read(entry.offset)
        return None if storage is None else tensor_on(storage, entry.dtype, entry.shape)

    def _start_tensors(self, names: list[str]) -> tuple[Fetch, list[torch.UntypedStorage | None]]:
        extents = [(self._entries[name].offset, self._entries[name].nbytes) for name in names]
        return self._start(extents, self._is_shared)

    def _start(
        self, extents: list[tuple[int, int]], is_shared: bool
    ) -> tuple[Fetch, list[torch.UntypedStorage | None]]:
        source = self._source
        if self._device.type == "cpu" and source.suits_mapping:
            return source.cache(extents), [None] * len(extents)
        try:
            storages = [torch.UntypedStorage(nbytes, device=self._device) for _, nbytes in extents]
        except RuntimeError:
            raise Declined("memory for reading ahead could not be allocated") from None
        spans = [span_of_new(storage) for storage in storages]
        ranges = [(offset, span) for (offset, _), (span, _) in zip(extents, spans)]
        may_be_read_again = source.is_slow() or source.read_count(extents[0][0]) == 1
        return source.read(ranges, "shared" if is_shared else may_be_read_again, spans[0][1]), list(storages)

    def _read_part(self, entry: Entry, box: Box, rest: Any) -> torch.Tensor | None:
        """Reads a rank's part of a tensor. Nothing is read ahead, since its next part is not known."""
        # To map even a few columns, the library reads all their rows from the source.
        rows = entry.nbytes // entry.shape[0] * box.lengths[0]
        if (box.nbytes if box.is_contiguous or self._source.suits_mapping else rows) < MIN_GDS_BYTES:
            raise Declined(f"the slice is smaller than {MIN_GDS_BYTES >> 10} KiB")
        if not box.is_contiguous:
            return self._read_columns(entry, box, rest)
        fetch, [storage] = self._start([(box.first_byte, box.nbytes)], is_shared=False)
        fetch.wait()
        self._source.count_read(box.first_byte)
        return None if storage is None else tensor_on(storage, entry.dtype, box.lengths)[rest]

    def _read_columns(self, entry: Entry, box: Box, rest: Any) -> torch.Tensor | None:
        """Columns share their pages with other ranks' columns, so their whole rows are read."""
        row = entry.nbytes // entry.shape[0]
        rows = [(entry.offset + box.starts[0] * row, box.lengths[0] * row)]
        fetch, [storage] = (
            (self._source.cache(rows), [None]) if self._source.suits_mapping else self._start(rows, True)
        )
        fetch.wait()
        if storage is None:
            return None
        tensor = tensor_on(storage, entry.dtype, (box.lengths[0], *entry.shape[1:]))
        for dimension in range(1, len(entry.shape)):
            tensor = tensor.narrow(dimension, box.starts[dimension], box.lengths[dimension])
        return tensor.contiguous()[rest]


class LazySlice:
    """Wraps a slice of the library."""

    def __init__(self, file: LazyFile, stock: Any, entry: Entry) -> None:
        self._file, self._stock, self._entry = file, stock, entry

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)

    def __getitem__(self, index: Any) -> Any:
        file, entry = self._file, self._entry
        if (found := _box(entry, index)) is None:
            return file._serve(0, _decline_index, lambda: self._stock[index])
        box, rest = found

        def read() -> torch.Tensor | None:
            if box.nbytes < entry.nbytes:
                return file._read_part(entry, box, rest)
            return None if (tensor := file._take(entry)) is None else tensor[rest]

        return file._serve(box.nbytes, read, lambda: self._stock[index])


def _decline_index() -> None:
    raise Declined("the index is not made of numbers and ranges within the tensor")


def _box(entry: Entry, index: Any) -> tuple[Box, Any] | None:
    """The part that an index selects and the index into that, if the library's releases all agree."""
    items = index if isinstance(index, tuple) else (index,)
    ranges = [(it.start, it.stop, it.step) for it in items if type(it) is slice]
    if not all(it is ... or type(it) in (int, slice) for it in items) or items.count(...) > 1:
        return None
    numbers = [it for it in (*items, *(end for ends in ranges for end in ends)) if isinstance(it, int)]
    if min(numbers, default=0) < 0 or any(step not in (None, 1) for _, _, step in ranges):
        return None
    try:
        starts, lengths, rest = bounds(entry, without_clamping(entry, index))
    except (IndexError, TypeError, ValueError):
        return None
    if not entry.shape and index is not ...:
        return None
    return Box(entry.offset, entry.dtype.itemsize, entry.shape, starts, lengths), rest
