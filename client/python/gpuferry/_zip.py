"""Reads the directory of a zip as PyTorch writes it: uncompressed, with a zip64 end and no comments.

Anything else raises ValueError or struct.error, so that PyTorch's own reader judges every unusual or damaged
zip.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

# This many bytes at each end of a zip with one tensor hold all but the tensor's data, as a rule.
_END_BYTES = 1024
_ENDS = struct.Struct("<4sQ4x2I4Q4sIQI4s4H2IH")
_ENTRY = struct.Struct("<4s4x2H4x3I4H2x2I")
HEADER = struct.Struct("<4s22x2H")
# A size or an offset from this on is in an extra field.
IN_EXTRA = 0xFFFF_FFFF
# The only flags allowed.
SIZES_FOLLOW, NAME_IS_UTF8 = 0x8, 0x800


class Entry(NamedTuple):
    """What the directory says of a record. `header` is the offset of the record's own header."""

    name: bytes
    header: int
    size: int
    checksum: int
    flags: int

    def data_start(self, header: bytes | bytearray) -> int:
        magic, name_length, padding = HEADER.unpack_from(header)
        require(magic == b"PK\3\4" and name_length == len(self.name))
        return int(self.header + HEADER.size + name_length + padding)


class Record(NamedTuple):
    start: int
    size: int
    checksum: int


def require(condition: object) -> None:
    if not condition:
        raise ValueError("it is not as PyTorch writes it")


class Zip:
    """The zip in `length` bytes at `offset` of a file."""

    def __init__(self, descriptor: int, offset: int, length: int) -> None:
        self._descriptor, self._offset, self._length = descriptor, offset, length
        self._tail_start = max(0, length - _END_BYTES)
        self._head = os.pread(descriptor, min(length, _END_BYTES), offset)
        self._tail = os.pread(descriptor, length - self._tail_start, offset + self._tail_start)

    def read(self, start: int, count: int) -> bytes:
        require(0 <= start <= self._length - count)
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
        short_count = min(count, 0xFFFF)
        require(found == (*zip64, b"PK\5\6", 0, 0, short_count, short_count, size, min(start, IN_EXTRA), 0))
        require(start + size == end)
        return self.read(start, size), count

    def entries(self) -> Iterator[Entry]:
        (directory, count), at = self._directory(), 0
        for _ in range(count):
            magic, flags, method, checksum, packed, size, name_length, extra_length, *zeros, header = (
                _ENTRY.unpack_from(directory, at)
            )
            at += _ENTRY.size + name_length
            name = directory[at - name_length : at]
            if extra_length:
                kind, length, *wide = struct.unpack_from(f"<2H{extra_length // 8}Q", directory, at)
                require((kind, length) == (1, extra_length - 4))
                require((size, packed, header).count(IN_EXTRA) <= len(wide))
                size, packed, header = (
                    wide.pop(0) if it == IN_EXTRA else it for it in (size, packed, header)
                )
                at += extra_length
            require(magic == b"PK\1\2" and packed == size)
            require(not (flags & ~(SIZES_FOLLOW | NAME_IS_UTF8) or method or any(zeros)))
            yield Entry(name, header, size, checksum, flags)
        require(at == len(directory))

    def records(self) -> Iterator[tuple[bytes, Record]]:
        """Unlike `entries`, this reads each record's header."""
        for entry in self.entries():
            start = entry.data_start(self.read(entry.header, HEADER.size))
            require(start + entry.size <= self._length)
            yield entry.name, Record(start, entry.size, entry.checksum)
