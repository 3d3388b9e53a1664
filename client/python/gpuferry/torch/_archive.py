"""Writes the zip of `torch.save`, byte for byte as PyTorch's own writer does.

PyTorch computes the offsets of storages from its writer's padding and order, so nothing here is a free
choice.
"""

from __future__ import annotations

import io
import struct
import zipfile
import zlib

import torch

from .._appender import Appender
from .._zip import IN_EXTRA, NAME_IS_UTF8, SIZES_FOLLOW

_ID = ".data/serialization_id"
_ID_DIGITS = 20
_ZIP64 = 45
# More than the bytes that a record's two headers and its descriptor take, without their names and padding.
FRAMING_BYTES = 256


def _wide_fields(size: int, offset: int, stored_size: int) -> bytes:
    fields = [size, stored_size] * (size >= IN_EXTRA) + [offset] * (offset >= IN_EXTRA)
    return struct.pack(f"<2H{len(fields)}Q", 1, 8 * len(fields), *fields) if fields else b""


def _flags(size: int) -> int:
    return NAME_IS_UTF8 | (SIZES_FOLLOW if size else 0)


def closing_records(names: list[str]) -> dict[str, bytes]:
    """The records that PyTorch's writer adds to these, such as the format's version.

    They are taken from that writer, by giving it the same names with no content.
    """
    writer = torch._C.PyTorchFileWriter(empty := io.BytesIO())
    for name in names:
        writer.write_record(name, b"", 0)
    writer.write_end_of_file()
    with zipfile.ZipFile(empty) as archive:
        return {it.filename.partition("/")[2]: archive.read(it) for it in archive.infolist()[len(names) :]}


class Archive:
    """A zip that starts at the file's current offset. A record's data goes between `begin` and `end`."""

    def __init__(self, file: Appender, stem: str, alignment: int, has_checksums: bool) -> None:
        self._file, self._start, self._stem = file, file.offset, stem
        self._alignment, self._has_checksums = alignment, has_checksums
        self._directory: list[bytes] = []
        self._digest = 0

    def begin(self, name: str, size: int) -> None:
        path, offset = f"{self._stem}/{name}".encode(), self._file.offset - self._start
        self._record, wide = (path, offset, size), _wide_fields(size, offset, 0)
        padding = -(offset + 30 + len(path) + len(wide) + 4) % self._alignment
        extra = wide + b"FB" + struct.pack("<H", padding) + b"Z" * padding
        self._file.copy(
            struct.pack("<4s2xH18x2H", b"PK\3\4", _flags(size), len(path), len(extra)) + path + extra
        )

    def end(self, checksum: int) -> None:
        path, offset, size = self._record
        wide = _wide_fields(size, offset, size)
        if size:
            self._file.copy(struct.pack("<4sI2Q" if wide else "<4s3I", b"PK\7\x08", checksum, size, size))
            # The second half of the file's id combines its checksums, as boost's `hash_combine` does.
            self._digest ^= (checksum + 0x9E37_79B9 + (self._digest << 6) + (self._digest >> 2)) % (1 << 64)
        short = min(size, IN_EXTRA)
        fields = _flags(size), checksum, short, short, len(path), len(wide), min(offset, IN_EXTRA)
        self._directory.append(struct.pack("<4s4xH6x3I2H10xI", b"PK\1\2", *fields) + path + wide)

    def add(self, name: str, data: bytes) -> None:
        self.begin(name, len(data))
        self._file.copy(data)
        self.end(zlib.crc32(data) if self._has_checksums else 0)

    def finish(self, closing: dict[str, bytes]) -> None:
        for name, data in closing.items():
            self.add(name, data[:_ID_DIGITS] + b"%020d" % self._digest if name == _ID else data)
        start, directory = self._file.offset - self._start, b"".join(self._directory)
        count, size = len(self._directory), len(directory)
        short = min(count, 0xFFFF), min(count, 0xFFFF), min(size, IN_EXTRA), min(start, IN_EXTRA)
        self._file.copy(directory)
        # 0x31E says that a Unix program with version 3.0 of the format made the zip.
        self._file.copy(struct.pack("<4sQ2H8x4Q", b"PK\6\6", 44, 0x31E, _ZIP64, count, count, size, start))
        self._file.copy(struct.pack("<4s4xQI", b"PK\6\7", start + size, 1))
        self._file.copy(struct.pack("<4s4x2H2I2x", b"PK\5\6", *short))
