"""Stands in for the zip reader that `torch.load` opens, for the bytes of storages alone.

PyTorch's own reader still supplies the pickle, and PyTorch's own code interprets it. So `weights_only` and
`map_location` mean exactly what they mean there.
"""

from __future__ import annotations

import contextlib
import os
import re
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._bytes import check_no_dispatch_mode, span_of_new, tensor_on
from .._cache import CacheAdvice
from .._fallback import WARM, Declined, check_not_scattered, check_worthwhile, either
from .._fetching import Fetch, Source
from .._memory import Span, describe
from .._read_ahead import ReadAhead
from .._report import Call
from .._routing import MIN_GDS_BYTES
from .._zip import HEADER, IN_EXTRA, SIZES_FOLLOW, Entry, Zip, require
from ._files import descriptor_of

# The variable of `torch.load` that holds the open file.
_FILE = "opened_file"
_STORAGE_NAME = re.compile(rb"[^/]+/(data/(0|[1-9][0-9]{0,17}))")
# A record's header has a name and extra fields of up to 64 KiB each.
_MAX_HEADER_BYTES = HEADER.size + (128 << 10)
_HOST = torch.device("cpu")


def is_known(stock: object) -> bool:
    """Whether this `torch.serialization._load` takes what `replace_load` gives it."""
    code = getattr(stock, "__code__", None)
    return code is not None and code.co_varnames[:2] == ("zip_file", "map_location")


class _Place(NamedTuple):
    """A storage's record. Its data is expected at `start`, and the next record starts at `end`."""

    entry: Entry
    start: int
    end: int


def _locate(descriptor: int, size: int) -> dict[str, _Place]:
    """Finds the storages, in the order in which a pickle names them.

    Only a record's own header says where its data starts, and reading all of those first would be slow. So
    the start is worked out from the next record, and is checked when the header arrives with the data.
    """
    entries, places = list(Zip(descriptor, 0, size).entries()), {}
    require(len({entry.name.lower() for entry in entries}) == len(entries))
    require(len({entry.name.partition(b"/")[0] for entry in entries}) == 1)
    for entry, following in zip(entries, entries[1:]):
        if name := _STORAGE_NAME.fullmatch(entry.name):
            descriptor_bytes = 24 if max(entry.size, entry.header) >= IN_EXTRA else 16
            start = following.header - entry.size - descriptor_bytes * bool(entry.flags & SIZES_FOLLOW)
            require(HEADER.size <= start - entry.header <= _MAX_HEADER_BYTES and following.header <= size)
            places[int(name[2]), name[1].decode()] = _Place(entry, start, following.header)
    return {name: place for (_, name), place in sorted(places.items())}


class _Reader:
    """Gives PyTorch the storages that have been read ahead, and leaves all else to its own reader."""

    def __init__(self, stock: Any, file: Any, map_location: Any, call: Call, is_optional: bool) -> None:
        self._stock, self._map_location, self._call, self._is_optional = (
            stock,
            map_location,
            call,
            is_optional,
        )
        descriptor = descriptor_of(file)
        status, own_path = os.fstat(descriptor), f"/proc/self/fd/{descriptor}"
        call.nbytes = status.st_size
        check_worthwhile(status.st_size)
        check_no_dispatch_mode()
        self._cache = CacheAdvice(None, own_path)
        if self._cache.probe():
            raise Declined(WARM)
        try:
            self._places = _locate(descriptor, status.st_size)
        except (ValueError, struct.error):
            raise Declined("the zip is not as torch.save writes it") from None
        sizes = {name: place.entry.size for name, place in self._places.items()}
        check_not_scattered(sum(sizes.values()), max(len(sizes), 1))
        self._source = Source(os.readlink(own_path), status)
        self._source.check_unchanged()
        self._is_second_read = self._source.count_read() == 1
        self._ahead: ReadAhead[tuple[torch.UntypedStorage, bytearray]] = ReadAhead(sizes, [list(sizes)])
        # PyTorch can swap bytes only on the host.
        self._may_use_gpu = stock.has_record("byteorder") and stock.get_record("byteorder") == b"little"
        self._device, self._has_served = _HOST, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def close(self) -> None:
        self._ahead.forget()
        self._source.close()
        self._cache.close()
        if not (self._has_served or self._call.reason):
            self._call.reason, self._call.nbytes = "no storage was wanted", 0

    def get_storage_from_record(self, name: str, nbytes: int, kind: Any) -> Any:
        place = self._places.get(name)

        def by_stock() -> Any:
            return self._stock.get_storage_from_record(name, nbytes, kind)

        if self._call.reason or place is None or place.entry.size != nbytes or not nbytes:
            return by_stock()
        if nbytes >= MIN_GDS_BYTES and self._may_use_gpu:
            self._device = self._destination(sys._getframe(1).f_locals.get("location"))
        if self._is_optional:
            return either(self._call, lambda: self._take(name), by_stock)
        try:
            return self._take(name)
        except Declined as why:
            self._call.reason = str(why)
        return by_stock()

    def _destination(self, location: object) -> torch.device:
        """The GPU to which PyTorch will move a storage that was saved from `location`, or else the host."""
        wanted = self._map_location
        if wanted is None or isinstance(wanted, dict):
            wanted = (wanted or {}).get(location, location)
        if isinstance(wanted, (str, torch.device)) and str(wanted).startswith("cuda"):
            # PyTorch raises its own error for a GPU that is missing.
            with contextlib.suppress(Exception):
                return torch.device(torch.serialization._validate_device(str(wanted), "cuda"))
        return _HOST

    def _take(self, name: str) -> torch.Tensor:
        storage, header = self._ahead.take(name, self._start, wants_all=True)
        entry, start, _ = self._places[name]
        try:
            require(entry.data_start(header) == start)
        except ValueError:
            raise Declined("the zip is not as torch.save writes it") from None
        self._has_served = True
        # It was read to wherever an earlier storage went, which may have been the wrong guess.
        return tensor_on(storage if storage.device == self._device else storage.cpu())

    def _start(self, names: list[str]) -> tuple[Fetch, list[tuple[torch.UntypedStorage, bytearray]]]:
        ranges: list[tuple[int, Span]] = []
        values, stream = [], None
        for name in names:
            entry, start, end = self._places[name]
            storage, before = self._allocate(entry.size), start - entry.header
            # The bytes around the data are read too, so that neighbouring records form one range of the file.
            framing = bytearray(end - entry.header - entry.size)
            address, nbytes, _, owner = describe(framing, fills=True)[0]
            span, own_stream = span_of_new(storage)
            ranges.append((entry.header, (address, before, False, owner)))
            ranges += [(start, span), (start + entry.size, (address + before, nbytes - before, False, owner))]
            values.append((storage, framing))
            stream = own_stream if span[2] else stream
        cached = self._cache.caching() or self._is_second_read
        return self._source.read(ranges, cached, stream), values

    def _allocate(self, nbytes: int) -> torch.UntypedStorage:
        if nbytes >= MIN_GDS_BYTES and self._device != _HOST:
            # Reading ahead must not be what fills a GPU.
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                return torch.UntypedStorage(nbytes, device=self._device)
        return torch.UntypedStorage(nbytes, device=_HOST)


def replace_load(stock: Callable[..., Any], is_optional: bool = True) -> Callable[..., Any]:
    """Replaces `torch.serialization._load`. With `is_optional`, it survives a failure of the daemon."""

    def _load(zip_file: Any, map_location: Any, *arguments: Any, **keywords: Any) -> Any:
        file = sys._getframe(1).f_locals.get(_FILE)
        with Call("torch.load") as call, contextlib.ExitStack() as at_end:
            try:
                if (mapped := keywords.get("overall_storage")) is not None:
                    call.nbytes = mapped.nbytes()
                    raise Declined("the caller asked for a mapping")
                reader = _Reader(zip_file, file, map_location, call, is_optional)
                zip_file = at_end.enter_context(contextlib.closing(reader))
            except (Declined, OSError) as why:
                call.reason = str(why)
            return stock(zip_file, map_location, *arguments, **keywords)

    return _load
