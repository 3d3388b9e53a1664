"""Finds a tensor's bytes in the zip that holds it.

Only the zips that `torch.save` and `Writer` make are recognised, so that `torch.load` judges every
unusual or damaged one.
"""

from __future__ import annotations

import functools
import io
import pickle
import re
import zlib
from typing import Any, NamedTuple

import torch

from .._zip import Zip, require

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
    require(pickled.startswith(b"\x80\x02"))
    function, storage, skipped, shape, strides, needs_grad, _, *more = _Unpickler(io.BytesIO(pickled)).load()
    tag, unit, key, _, count = storage
    dtype = more.pop(0) if function == "_rebuild_tensor_v3" else unit
    model = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    # What is left in `more` would mark the values as conjugated or negated.
    require((tag, key, needs_grad) == ("storage", "0", False) and not any(more) and model.is_contiguous())
    require(count * unit.itemsize == storage_bytes)
    require(0 <= skipped * dtype.itemsize <= storage_bytes - model.nbytes)
    return Stored(skipped * dtype.itemsize, dtype, tuple(shape))


def locate(descriptor: int, offset: int, length: int) -> Stored | None:
    """Finds the bytes of a plain, row-major tensor. Returns None for anything that needs `torch.load`."""
    try:
        archive = Zip(descriptor, offset, length)
        records = dict(archive.records())
        description, data = records.pop(_PICKLE), records.pop(_DATA)
        require(_VERSION in records)
        for name, record in records.items():
            require(_CONTENTS[name].fullmatch(archive.read(record.start, record.size)))
        pickled = archive.read(description.start, description.size)
        # PyTorch writes 0 when checksums are off.
        require(description.checksum in (0, zlib.crc32(pickled)))
        skipped, dtype, shape = _described(pickled, data.size)
        return Stored(offset + data.start + skipped, dtype, shape)
    except Exception:
        return None
