"""The safetensors format: a length, a JSON header of that length, and the tensors' bytes with no gaps."""

import json
import math
import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000

_LibraryError = Exception
if not TYPE_CHECKING:
    try:
        from safetensors import SafetensorError as _LibraryError
    except ImportError:
        _LibraryError = Exception


class SafetensorError(ValueError, _LibraryError):
    """A file is damaged. If the safetensors library is installed, this subclasses its error of this name."""


# For each dtype of the format: its size in bits, and its name in torch.
_DTYPES = {
    "BOOL": (8, "bool"),
    "F4": (4, "float4_e2m1fn_x2"),
    "F6_E2M3": (6, ""),
    "F6_E3M2": (6, ""),
    "U8": (8, "uint8"),
    "I8": (8, "int8"),
    "F8_E5M2": (8, "float8_e5m2"),
    "F8_E4M3": (8, "float8_e4m3fn"),
    "F8_E8M0": (8, "float8_e8m0fnu"),
    "F8_E4M3FNUZ": (8, "float8_e4m3fnuz"),
    "F8_E5M2FNUZ": (8, "float8_e5m2fnuz"),
    "I16": (16, "int16"),
    "U16": (16, "uint16"),
    "F16": (16, "float16"),
    "BF16": (16, "bfloat16"),
    "I32": (32, "int32"),
    "U32": (32, "uint32"),
    "F32": (32, "float32"),
    "C64": (64, "complex64"),
    "F64": (64, "float64"),
    "I64": (64, "int64"),
    "U64": (64, "uint64"),
}
_TO_TORCH = {name: getattr(torch, known) for name, (_, known) in _DTYPES.items() if hasattr(torch, known)}
_FROM_TORCH = {dtype: name for name, dtype in _TO_TORCH.items()}


class Entry(NamedTuple):
    """A tensor in a file, as torch sees it. A dtype that torch lacks becomes a 1-D tensor of bytes."""

    name: str
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stored_dtype: str
    stored_shape: list[int]


class Header(NamedTuple):
    # In file order.
    entries: dict[str, Entry]
    metadata: dict[str, str] | None


def _damaged(file: str, why: str) -> SafetensorError:
    return SafetensorError(f"{file!r} is not a valid safetensors file: {why}; fetch or save it again")


def header_length(file: str, start: bytes, size: int) -> int:
    if start.startswith(b"version https://git-lfs"):
        raise SafetensorError(f"{file!r} is only a Git LFS pointer; run `git lfs pull`")
    if size < 8:
        raise _damaged(file, f"it has only {size} bytes")
    length: int = struct.unpack_from("<Q", start)[0]
    if length > MAX_HEADER_BYTES:
        raise _damaged(file, f"its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}")
    if 8 + length > size:
        raise _damaged(file, f"its header claims {length} bytes, and the file has {size}")
    return length


def _reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found


def _are_counts(values: Any) -> bool:
    return type(values) is list and all(type(value) is int and 0 <= value < 1 << 63 for value in values)


def _entry(name: str, info: Any, data_start: int) -> Entry:
    fields: Any = info if type(info) is dict else {}
    stored, shape, offsets = fields.get("dtype"), fields.get("shape"), fields.get("data_offsets")
    if not (type(stored) is str and _are_counts(shape) and _are_counts(offsets) and len(offsets) == 2):
        raise ValueError("needs a dtype, a shape and two data_offsets")
    if stored not in _DTYPES:
        raise ValueError(f"has the unknown dtype {stored!r}")
    if len(shape) > 64 or (0 in shape and math.prod(filter(None, shape)) >> 60):
        raise ValueError("has a shape that no tensor can have")
    nbytes, bits = offsets[1] - offsets[0], _DTYPES[stored][0] * math.prod(shape)
    if bits != 8 * nbytes:
        raise ValueError(f"is {stored} of shape {shape}, which takes {bits / 8:.0f} bytes, and has {nbytes}")
    dtype, seen = _TO_TORCH.get(stored), tuple(shape)
    if stored == "F4":
        dtype, seen = (None, ()) if shape[-1] % 2 else (dtype, (*shape[:-1], shape[-1] // 2))
    if dtype is None:
        dtype, seen = torch.uint8, (nbytes,)
    return Entry(name, data_start + offsets[0], nbytes, dtype, seen, stored, shape)


def parse(file: str, text: bytes, size: int) -> Header:
    try:
        header = json.loads(text.decode(), object_pairs_hook=_reject_duplicates)
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not valid JSON ({error})") from None
    if type(header) is not dict:
        raise _damaged(file, "its header is not a JSON object")
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not _is_text_map(metadata):
        raise _damaged(file, "its __metadata__ is not an object of strings")

    end, entries = 8 + len(text), []
    for name, info in header.items():
        try:
            entries.append(_entry(name, info, end))
        except ValueError as error:
            raise _damaged(file, f"tensor {name!r} {error}") from None
    entries.sort(key=lambda entry: entry[1:3])
    for index, entry in enumerate(entries):
        if entry.offset < end:
            raise _damaged(file, f"tensor {entry.name!r} overlaps {entries[index - 1].name!r}")
        if entry.offset > end:
            raise _damaged(file, f"{entry.offset - end} bytes before tensor {entry.name!r} are unused")
        end += entry.nbytes
        if end > size:
            raise _damaged(file, f"tensor {entry.name!r} ends at byte {end}, and the file has {size}")
    if end < size:
        last = f"tensor {entries[-1].name!r}" if entries else "the header"
        raise _damaged(file, f"{size - end} bytes follow {last}")
    return Header({entry.name: entry for entry in entries}, metadata)


def _is_text_map(value: Any) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(text, str) for pair in value.items() for text in pair
    )


def lay_out(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> list[tuple[int, Any]]:
    """A file's parts with their offsets. Wider dtypes go first, so that every tensor is aligned."""
    if not isinstance(tensors, Mapping):
        raise ValueError(f"expected a dict of names and tensors, not a {type(tensors).__name__}")
    if metadata is not None and not _is_text_map(metadata):
        raise ValueError("metadata must map strings to strings")
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise ValueError(f"{name!r} cannot name a tensor; choose another name")
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise ValueError(f"{name!r} is not a dense tensor; convert it, or put it in the metadata")
        if tensor.dtype not in _FROM_TORCH:
            raise ValueError(f"{name!r} is {tensor.dtype}, which the format lacks; convert it")

    header: dict[str, Any] = {} if metadata is None else {"__metadata__": dict(metadata)}
    end, parts = 0, []
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):
        stored, shape = _FROM_TORCH[tensor.dtype], list(tensor.shape)
        if stored == "F4":
            shape[-1:] = [2 * math.prod(shape[-1:])]
        header[name] = {"dtype": stored, "shape": shape, "data_offsets": [end, end + tensor.nbytes]}
        parts.append((end, tensor))
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    # The format allows trailing spaces. With them, the data of a large file starts on a page boundary.
    text += b" " * (-(8 + len(text)) % (4096 if end >> 20 else 8))
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"the header would be over {MAX_HEADER_BYTES} bytes; save the tensors in several files"
        )
    return [(0, struct.pack("<Q", len(text)) + text), *((8 + len(text) + at, tensor) for at, tensor in parts)]
