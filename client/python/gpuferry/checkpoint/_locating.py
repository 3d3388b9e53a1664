"""Finds a tensor's bytes in the zip that holds it.

Only the zips that `torch.save` and `Writer` make are recognised, so that `torch.load` judges every
unusual or damaged one.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

# This many bytes at each end of a zip hold all but the tensor's data, as a rule.
_END_BYTES = 1024
_ENDS = struct.Struct("<4sQ4x2I4Q4sIQI4s4H2IH")
_ENTRY = struct.Struct("<4s4x2H4x3I4H2x2I")
_HEADER = struct.Struct("<4s22x2H")
_IN_EXTRA = 0xFFFF_FFFF
# The only flags allowed: the sizes follow the data, and the name is UTF-8.
_FLAGS = 0x808
_PICKLE, _DATA, _VERSION = b"archive/data.pkl", b"archive/data/0", b"archive/version"
_CONTENTS = {
    _VERSION: re.compile(rb"3\n"),
    b"archive/byteorder": re.compile(rb"little"),
    b"archive/.format_version": re.compile(rb"1"),
    b"archive/.storage_alignment": re.compile(rb"\d+"),
    b"archive/.data/serialization_id": re.compile(rb"\d+"),
}


class Stored(NamedTuple):
    """A row-major tensor in a file."""

    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class _Record(NamedTuple):
    start: int
    size: int
    checksum: int


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("not a plain tensor")


class _Zip:
    def __init__(self, descriptor: int, offset: int, length: int) -> None:
        self._descriptor, self._offset, self._length = descriptor, offset, length
        self._tail_start = max(0, length - _END_BYTES)
        self._head = os.pread(descriptor, min(length, _END_BYTES), offset)
        self._tail = os.pread(descriptor, length - self._tail_start, offset + self._tail_start)

    def read(self, start: int, count: int) -> bytes:
        _require(0 <= start <= self._length - count)
        if start + count <= len(self._head):
            return self._head[start : start + count]
        if start >= self._tail_start:
            return self._tail[start - self._tail_start :][:count]
        return os.pread(self._descriptor, count, self._offset + start)

    def _directory(self) -> tuple[bytes, int]:
        """The central directory, and its number of entries."""
        end = self._length - _ENDS.size
        found = _ENDS.unpack(self.read(end, _ENDS.size))
        count, size, start = found[5:8]
        zip64 = b"PK\6\6", 44, 0, 0, count, count, size, start, b"PK\6\7", 0, end, 1
        _require(found == (*zip64, b"PK\5\6", 0, 0, count, count, size, min(start, _IN_EXTRA), 0))
        _require(start + size == end)
        return self.read(start, size), count

    def records(self) -> Iterator[tuple[bytes, _Record]]:
        (directory, count), at = self._directory(), 0
        for _ in range(count):
            magic, flags, method, checksum, packed, size, name_length, extra_length, *zeros, header = (
                _ENTRY.unpack_from(directory, at)
            )
            at += _ENTRY.size + name_length
            name = directory[at - name_length : at]
            if extra_length:
                kind, length, *wide = struct.unpack_from(f"<2H{extra_length // 8}Q", directory, at)
                size, packed, header = (
                    wide.pop(0) if it == _IN_EXTRA else it for it in (size, packed, header)
                )
                _require((kind, length) == (1, extra_length - 4))
                at += extra_length
            _require(magic == b"PK\1\2" and packed == size and not (flags & ~_FLAGS or method or any(zeros)))
            magic, local_name_length, padding = _HEADER.unpack(self.read(header, _HEADER.size))
            start = header + _HEADER.size + name_length + padding
            _require(magic == b"PK\3\4" and local_name_length == name_length and start + size <= self._length)
            yield name, _Record(start, size, checksum)
        _require(at == len(directory))


class _Unpickler(pickle.Unpickler):
    """Accepts only plain tensors. Instead of building one, it returns the arguments that would."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda *arguments: (name, *arguments)
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if module in ("torch", "torch.storage") and name.endswith("Storage"):
            return torch.uint8 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise pickle.UnpicklingError(name)

    def persistent_load(self, reference: Any) -> Any:
        return reference


@functools.lru_cache(4096)
def _described(pickled: bytes, storage_bytes: int) -> Stored:
    """The tensor that a pickle describes, with its offset in its storage."""
    _require(pickled.startswith(b"\x80\x02"))
    function, storage, skipped, shape, strides, needs_grad, _, *more = _Unpickler(io.BytesIO(pickled)).load()
    tag, unit, key, _, count = storage
    dtype = more.pop(0) if function == "_rebuild_tensor_v3" else unit
    model = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    # What is left in `more` would mark the values as conjugated or negated.
    _require((tag, key, needs_grad) == ("storage", "0", False) and not any(more) and model.is_contiguous())
    _require(count * unit.itemsize == storage_bytes)
    _require(0 <= skipped * dtype.itemsize <= storage_bytes - model.nbytes)
    return Stored(skipped * dtype.itemsize, dtype, tuple(shape))


def locate(descriptor: int, offset: int, length: int) -> Stored | None:
    """Finds the bytes of a plain, row-major tensor. Returns None for anything that needs `torch.load`."""
    try:
        archive = _Zip(descriptor, offset, length)
        records = dict(archive.records())
        description, data = records.pop(_PICKLE), records.pop(_DATA)
        _require(_VERSION in records)
        for name, record in records.items():
            _require(_CONTENTS[name].fullmatch(archive.read(record.start, record.size)))
        pickled = archive.read(description.start, description.size)
        # PyTorch writes 0 when checksums are off.
        _require(description.checksum in (0, zlib.crc32(pickled)))
        skipped, dtype, shape = _described(pickled, data.size)
        return Stored(offset + data.start + skipped, dtype, shape)
    except Exception:
        return None
