"""One tensor as `torch.save` stores it: an uncompressed zip of a pickle and the storage's bytes.

This module writes the zip itself, so that the bytes can move directly between tensor and drive.
"""

import functools
import io
import pickle
import struct
import zlib
from collections import OrderedDict
from typing import Any, NamedTuple

import torch

_DATA = b"archive/data/0"
# The checksum and sizes follow the data. Readers take them from the directory at the end.
_FLAGS = 0x08
_ZIP64, _IN_EXTRA = 45, 0xFFFF_FFFF


class _Storage(NamedTuple):
    nbytes: int


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return (
            ("storage", torch.UntypedStorage, "0", "cpu", value.nbytes) if type(value) is _Storage else None
        )


class _Tensor(NamedTuple):
    dtype: torch.dtype
    size: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        model = torch.empty(self.size, dtype=self.dtype, device="meta")
        arguments: tuple[Any, ...] = (
            _Storage(model.nbytes),
            0,
            self.size,
            model.stride(),
            False,
            OrderedDict(),
        )
        return torch._utils._rebuild_tensor_v3, (*arguments, self.dtype)


def _local_header(name: bytes, padding: int = 0) -> bytes:
    # PyTorch pads with an extra field of this name too.
    extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return (
        struct.pack("<4s5H3I2H", b"PK\3\4", _ZIP64, _FLAGS, 0, 0, 33, 0, 0, 0, len(name), len(extra))
        + name
        + extra
    )


def _descriptor(checksum: int, size: int) -> bytes:
    return struct.pack("<4sI2Q", b"PK\7\x08", checksum, size, size)


def _directory_entry(name: bytes, offset: int, checksum: int, size: int) -> bytes:
    fields = (
        _ZIP64,
        _ZIP64,
        _FLAGS,
        0,
        0,
        33,
        checksum,
        _IN_EXTRA,
        _IN_EXTRA,
        len(name),
        28,
        0,
        0,
        0,
        0,
        _IN_EXTRA,
    )
    return (
        struct.pack("<4s6H3I5H2I", b"PK\1\2", *fields)
        + name
        + struct.pack("<2H3Q", 1, 24, size, size, offset)
    )


@functools.lru_cache(4096)
def _small_records(dtype: torch.dtype, shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """The records before the data, and their entries in the directory."""
    description = io.BytesIO()
    _Pickler(description, protocol=2).dump(_Tensor(dtype, shape))
    records, directory = b"", b""
    for name, data in (b"data.pkl", description.getvalue()), (b"byteorder", b"little"), (b"version", b"3\n"):
        directory += _directory_entry(b"archive/" + name, len(records), zlib.crc32(data), len(data))
        records += _local_header(b"archive/" + name) + data + _descriptor(zlib.crc32(data), len(data))
    return records, directory


def head(tensor: torch.Tensor, offset: int, alignment: int) -> bytes:
    """The zip's bytes before the tensor data, padded to align that data if the zip starts at `offset`."""
    records, _ = _small_records(tensor.dtype, tuple(tensor.shape))
    return records + _local_header(_DATA, -(offset + len(records) + len(_local_header(_DATA))) % alignment)


def tail(tensor: torch.Tensor, head: bytes, checksum: int) -> bytes:
    """The zip's bytes after the tensor data."""
    records, directory = _small_records(tensor.dtype, tuple(tensor.shape))
    directory += _directory_entry(_DATA, len(records), checksum, tensor.nbytes)
    descriptor = _descriptor(checksum, tensor.nbytes)
    start = len(head) + tensor.nbytes + len(descriptor)
    ends = (
        struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, 4, 4, len(directory), start),
        struct.pack("<4sIQI", b"PK\6\7", 0, start + len(directory), 1),
        struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 4, 4, len(directory), min(start, _IN_EXTRA), 0),
    )
    return descriptor + directory + b"".join(ends)
